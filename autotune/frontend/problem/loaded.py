"""A problem file that has been run: its model and inputs, made as KernelBench makes them."""

import contextlib
import copy
import random
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.lost_arguments import keeping_arguments
from autotune.frontend.precision import allow_tf32_products, keep_host_exact
from autotune.frontend.problem.helpers import import_from_beside
from autotune.frontend.problem.source import WHAT_A_PROBLEM_IS, Problem, blaming
from autotune.ir.graph import leaves_of
from autotune.runtime import comparable

META = torch.device("meta")
PROBLEM_MODULE = "autotune_problem_"  # how its name starts
_LOADED: dict[str, torch.nn.Module] = {}  # the last model that had to be made on the CPU, now without its memory


class LoadedProblem:
    def __init__(self, problem: Problem, device: torch.device, *, weights_on_device: bool = False) -> None:
        self.path, self.device, self._mode = problem.path, device, problem.mode
        self._weights_on_device = weights_on_device
        self.dtype: torch.dtype | None = getattr(torch, problem.dtype) if problem.dtype else None
        # torch.compile remembers a module by its name, so each problem needs its own.
        for name in [name for name in sys.modules if name.startswith(PROBLEM_MODULE)]:
            del sys.modules[name]
        module = types.ModuleType(PROBLEM_MODULE + digest(problem))
        sys.modules[module.__name__] = module
        import_from_beside(problem.path.resolve(), problem.text)
        allow_tf32_products(problem.tf32)
        self._execute(problem, vars(module))

    def at(self, sizes: Mapping[str, int], device: torch.device | None = None) -> "LoadedProblem":
        """The file run again with those values for the constants that vary, so that all derived from them follows."""
        if not sizes and device is None:
            return self
        other = copy.copy(self)
        other.device = device or self.device
        other._execute(self.source.at(sizes), {"__name__": self.namespace["__name__"]})
        _provide_evaluator_globals({}, self.device)  # the module among them is shared
        return other

    def _execute(self, problem: Problem, namespace: dict[str, Any]) -> None:
        self.source, self.namespace = problem, namespace
        namespace["__file__"] = str(problem.path)
        _provide_evaluator_globals(namespace, self.device)
        seed_everything(0)
        with (
            blaming(self.path),
            keeping_arguments(),
            _CudaMeans(torch.device("cpu") if self.device == META else self.device),
        ):
            exec(compile(problem.tree(), str(problem.path), "exec"), self.namespace)
        keep_host_exact()
        namespace.setdefault("get_init_inputs", list)
        for name in ("Model", "get_inputs", "get_init_inputs"):
            if not callable(self.namespace.get(name)):
                as_submission = f"It is a submission, which comes second: `autotune eval PROBLEM {self.path}`."
                advice = as_submission if "ModelNew" in namespace else WHAT_A_PROBLEM_IS
                raise InputError(f"{self.path} defines no {name}. {advice}")

    def unload(self) -> None:
        """Lets go of the tensors in its globals, whoever still holds the module."""
        self.namespace.update({name: None for name in self.namespace if not name.startswith("__")})

    def init_inputs(self, seed: int = 0) -> list[Any]:
        seed_everything(seed)
        with blaming(self.path):
            return self._cast(self._listed("get_init_inputs"))

    def construct(self, model_class: Callable[..., Any], seed: int) -> Any:
        """A model of that class. By default it is built on the CPU and moved, to have the evaluator's weights."""

        def build() -> Any:
            arguments = self.init_inputs(seed)
            seed_everything(seed)
            return model_class(*arguments)

        model = (self._without_allocating(build) if self._weights_on_device else build()).to(self.device)
        keep_host_exact()
        if self.dtype:
            model = model.to(self.dtype)
        if self._mode == "eval":
            model.eval()
        return model

    def model(self, seed: int = 0) -> torch.nn.Module:
        model_class = self.namespace["Model"]
        if not (isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)):
            raise InputError(f"{self.path}: Model is not a subclass of torch.nn.Module. {WHAT_A_PROBLEM_IS}")
        with blaming(self.path), keeping_arguments(), _CudaMeans(self.device):
            if self.device == META:
                return self._model_without_memory(model_class, seed)
            return self.construct(model_class, seed)  # type: ignore[no-any-return]

    def _model_without_memory(self, model_class: Any, seed: int) -> torch.nn.Module:
        """A constructor that needs real tensors may load a checkpoint. Planning asks for many models: it loads once."""
        given = self.init_inputs(seed), [self.namespace.get(name) for name in self.source.names_in_model()]
        key = digest(self.path, self.source.text, self._mode, self.dtype, seed, comparable(given))
        if key in _LOADED:
            return copy.deepcopy(_LOADED[key])
        with contextlib.suppress(RuntimeError, TypeError), META:
            return self.construct(model_class, seed)  # type: ignore[no-any-return]
        _LOADED.clear()
        model: torch.nn.Module = self.construct(model_class, seed)
        # In a copy, a closure would still hold the layers of the original.
        if not any(getattr(each, "__closure__", None) for each in leaves_of(list(map(vars, model.modules())))):
            with contextlib.suppress(RuntimeError, TypeError):
                _LOADED[key] = copy.deepcopy(model)
        return model

    def inputs(self, seed: int = 0) -> list[Any]:
        def draw() -> list[Any]:
            seed_everything(seed)
            return self._cast(self._listed("get_inputs"))

        with blaming(self.path), keeping_arguments(), _CudaMeans(self.device):
            return list(
                tree_map_only(torch.Tensor, lambda t: t.detach().to(self.device), self._without_allocating(draw))
            )

    def _cast(self, values: list[Any]) -> list[Any]:
        """The values in --dtype, as the evaluator casts them, except that labels, indices and masks keep theirs."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        return list(tree_map_only(torch.Tensor, cast, values)) if self.dtype else values

    def _without_allocating(self, make: Callable[[], Any]) -> Any:
        """What `make` gives: straight on our device, or on the CPU if it needs real values there."""
        try:
            with self.device:
                return make()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            return make()

    def _listed(self, function: str) -> list[Any]:
        values = self.namespace[function]()
        if not isinstance(values, list | tuple):
            raise InputError(f"{self.path}: {function}() must return a list, not {type(values).__name__}.")
        return list(values)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def shapes_of(values: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(values)]


def with_batch(inputs: Sequence[Any], batch: int) -> list[Any]:
    """The inputs with their batch, the leading size of the first tensor, cut or repeated."""
    leading = next((shape[0] for shape in shapes_of(inputs) if shape), 0)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if not leading or tensor.shape[:1] != (leading,):
            return tensor
        if leading == 1 < batch and tensor.is_floating_point():  # equal rows would have no variance
            return torch.cat([tensor.roll(row) for row in range(batch)])
        return tensor[torch.arange(batch, device=tensor.device) % leading]

    return list(tree_map_only(torch.Tensor, resized, list(inputs)))


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


class _CudaMeans(TorchFunctionMode):
    """Sends what a problem puts on "cuda" to the device in use."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def redirected(value: Any) -> Any:
            return self.device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        if func is torch.Tensor.to:
            args = tuple(map(redirected, args))
        return func(*args, **{name: redirected(value) for name, value in (kwargs or {}).items()})


def _jitter_int(size: int, minimum: int = 1, align: int = 1) -> int:
    low = max(minimum, int(0.85 * size))
    drawn = int(torch.randint(low, max(low, int(1.15 * size)) + 1, (), device="cpu"))
    return max(align, drawn - drawn % align)


def _provide_evaluator_globals(namespace: dict[str, Any], device: torch.device) -> None:
    """What the evaluator of KernelBench's problems with changing shapes hands them."""
    namespace["popcorn_pri"] = types.SimpleNamespace(jitter_int=_jitter_int)
    collectives = types.ModuleType("kernelbench.distributed_collectives")
    vars(collectives)["default_device"] = lambda: device
    sys.modules[collectives.__name__] = collectives
