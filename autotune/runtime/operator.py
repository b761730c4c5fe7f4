"""What a module export adds to the runtime: its kernels as an operator, their gradients, and the way back.

All that `Operator.call` reaches must be traceable by torch.compile.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import random
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autotune.runtime import comparable
from autotune.runtime.building import ToolchainError
from autotune.runtime.defining import Undrawn, constant_under_compile, define_operator
from autotune.runtime.guards import (
    TensorGuard,
    at_path,
    has_source,
    is_named,
    live_check,
    missed,
    name_of,
    origin,
    text_of,
)
from autotune.runtime.layouts import Layouts, copy_with_strides, dense_strides, in_order, overlap
from autotune.runtime.model_guard import ModelGuard

_SCHEMA = "(Tensor[] inputs, Tensor[] state, bool training) -> Tensor[]"
_NO_GRADIENTS = "gradients to be off, as the model draws random numbers that a backward could not draw again"
WARNED: list[str] = []
for _function in (has_source, is_named, live_check, name_of, origin, text_of):  # torch.compile cannot trace these
    constant_under_compile(_function)


@constant_under_compile  # so it runs while a graph is traced
def warn_once(need: str) -> bool:
    if not WARNED:
        WARNED.append(need)
        warnings.warn(f"ModelNew falls back to PyTorch, because its kernels need {need}.", stacklevel=3)
    return True


def warn_of_toolchain(error: ToolchainError) -> None:
    warn_once(f"to be built, and {str(error).partition(': ')[2].removesuffix('.')}")


class Mode:
    """What the kernels take and do in train(), or in eval()."""

    def __init__(
        self,
        *,
        guard: ModelGuard,
        inputs: Mapping[str, Any],  # a TensorGuard, the value that is compiled in, or a list or dict of those
        outputs: Callable[..., list[Any]],  # given the run-time sizes: the leaves of the result, then what is assigned
        join: Callable[[list[Any], torch.device], Any],  # from those leaves to the result
        split: Callable[[Any], list[torch.Tensor]],  # from the result to the tensors among them
        keeps_contiguous: bool,
        views: Callable[..., dict[int, Any]] = lambda *given, **sizes: {},  # the leaves that share memory, made again
        conditions: Callable[..., bool] = lambda **sizes: True,
        other_mode: Sequence[str] = (),  # the layers that are not in the model's mode
        assigned: Sequence[str] = (),  # the attributes that a call sets
        written: Sequence[str] = (),  # the inputs and buffers that a call changes
        is_random: bool = False,
    ) -> None:
        self.guard, self.inputs, self.outputs, self.join, self.split = guard, inputs, outputs, join, split
        self.keeps_contiguous, self.conditions, self.other_mode = keeps_contiguous, conditions, other_mode
        self.views, self.assigned, self.written, self.is_random = views, assigned, written, is_random
        self.paths = [path for path in _paths(inputs) if isinstance(_item(inputs, path), TensorGuard)]
        self.tensors = {path[0] + "".join(f"[{key!r}]" for key in path[1:]): _item(inputs, path) for path in self.paths}

    def arguments(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """forward's arguments, around those tensors."""
        remaining = iter(tensors)
        return list(tree_map_only(TensorGuard, lambda _: next(remaining), self.inputs).values())

    def sizes(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        return {
            size: tensors[position].shape[dim]
            for position, like in enumerate(self.tensors.values())
            for dim, size in enumerate(like.shape)
            if isinstance(size, str)
        }


class Skeleton:
    """The tuned model without its tensors. An operator is given only tensors, and makes a model of them with this."""

    def __init__(
        self, model_class: Any, get_init_inputs: Callable[[], Sequence[Any]], dtype: torch.dtype | None
    ) -> None:
        self._constructor = inspect.signature(model_class.__init__)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            torch.default_generator.manual_seed(0)
            random.seed(0)
            try:
                with torch.device("meta"), Undrawn():
                    self._model = model_class(*(arguments := get_init_inputs()))
            except (RuntimeError, TypeError, OSError):  # it looks at values, or Dynamo finds no folder to write to
                self._model = model_class(*(arguments := get_init_inputs())).to("meta")
            if dtype:
                self._model.to(dtype)
        self.arguments = self.named_arguments(*arguments)
        self.state: list[str] = []  # every parameter, buffer and other tensor, once
        self._slots: dict[int, int] = {}  # from a tensor's id to its position among those
        self._holders: list[tuple[dict[str, Any], str, torch.Tensor]] = []
        self._layers = list(self._model.named_modules())
        self._lock = threading.RLock()
        for path, layer in self._layers:
            for members in (layer._parameters, layer._buffers, vars(layer)):
                for name, tensor in members.items():
                    if isinstance(tensor, torch.Tensor) and tensor.grad_fn is None:
                        self._holders.append((members, name, tensor))
                        if self._slots.setdefault(id(tensor), len(self.state)) == len(self.state):
                            self.state.append(f"{path}.{name}".lstrip("."))

    def named_arguments(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = self._constructor.bind(None, *args, **kwargs)
        bound.apply_defaults()
        return {name: comparable(value) for name, value in list(bound.arguments.items())[1:]}

    def slot(self, path: str) -> int:
        return self._slots[id(at_path(self._model, path))]

    def miss(self, training: bool, mode: Mode) -> str:
        """What its guards miss: a constructor that draws a number may not have drawn the one that was traced."""
        with self.holding([at_path(self._model, path) for path in self.state], training, mode) as model:
            found = mode.guard.model.miss(model)
        return found and f"a Model(*get_init_inputs()) to differentiate, and so self{found}"

    @contextlib.contextmanager
    def holding(self, state: Sequence[torch.Tensor], training: bool, mode: Mode) -> Iterator[Any]:
        """The model with that state. torch.func.functional_call would take longer than a small kernel runs."""
        with self._lock:
            for path, layer in self._layers:
                vars(layer)["training"] = training != (path in mode.other_mode)
            try:
                for members, name, original in self._holders:
                    members[name] = state[self._slots[id(original)]]
                yield self._model
            finally:
                for members, name, original in self._holders:
                    members[name] = original


def _paths(nested: Any) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf."""
    if not isinstance(nested, list | tuple | dict):
        return [()]
    keys = nested if isinstance(nested, dict) else range(len(nested))
    return [(key, *path) for key in keys for path in _paths(nested[key])]


def _item(nested: Any, path: Sequence[Any]) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def assign(model: Any, path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(at_path(model, owner), name, value)


class Operator:
    """The kernels as `op(inputs, state, training)`, which changes none of its arguments.

    It returns the model's outputs, then the new value of each tensor that the model writes to, and then the old ones.
    """

    def __init__(
        self,
        name: str,
        model_class: Any,
        get_init_inputs: Callable[[], Sequence[Any]],
        run_kernels: Callable[..., Any],
        *,
        devices: Sequence[str],
        weights: Sequence[str],  # the tensors of the model that the kernels read
        training: Mode,
        evaluating: Mode,
        dtype: torch.dtype | None = None,  # to which the tuned model was cast
    ) -> None:
        self.skeleton = Skeleton(model_class, get_init_inputs, dtype)
        self._run_kernels, self._original = run_kernels, model_class.forward
        self._devices, self.modes = devices, {True: training, False: evaluating}
        self._weights = [self.skeleton.slot(path) for path in weights]
        self._unusable = self.skeleton.miss(True, training) or self.skeleton.miss(False, evaluating)
        self._layouts = {
            key: Layouts(functools.partial(self._in_pytorch, key), keeps_contiguous=mode.keeps_contiguous)
            for key, mode in self.modes.items()
        }
        parameters = list(inspect.signature(model_class.forward).parameters.values())[1:]
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        by_position = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        self._names = list(dict.fromkeys([*training.inputs, *by_position]))
        self._written = {key: [self._position(path, mode) for path in mode.written] for key, mode in self.modes.items()}

        # Each import of this file has an operator of its own, and so leaves the models of an earlier one alone.
        numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        self.name = next(each for each in numbered if not hasattr(torch.ops.autotune, each))
        self._tags = [torch.Tag.nondeterministic_seeded] * (training.is_random or evaluating.is_random)
        self.op = define_operator(self.name, _SCHEMA, self._forward, self._fake, self._tags)
        torch.library.register_autograd(self.op, self._backward, setup_context=self._save)

    def adopt(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """Notes whether a new model was constructed as the tuned one was. It may then warn once more."""
        given, tuned = self.skeleton.named_arguments(*args, **kwargs), self.skeleton.arguments
        model._needs = " and ".join(f"{name} = {tuned[name]!r}" for name in tuned if given[name] != tuned[name])
        WARNED.clear()

    def state_of(self, model: Any) -> list[Any]:
        return [at_path(model, path) for path in self.skeleton.state]

    def call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The model's forward: through the operator where its kernels take the call, and else through PyTorch."""
        mode, state = self.modes[model.training], self.state_of(model)
        given = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        if len(args) > len(self._names) or any(name in kwargs for name in self._names[: len(args)]):
            need = f"the arguments {', '.join(mode.inputs)}"
        else:
            need = model._needs or self._unusable or self._input_need(given, mode)
            need = need or mode.guard.need(model, *[given[name] for name in mode.inputs])
        inputs = [] if need else [_item(given, path) for path in mode.paths]
        need = need or self._state_need(state) or self._setting_need(inputs, state, mode)
        if (op := None if need else self._op_for([*inputs, *state], model.training)) is None:
            warn_once(need or _NO_GRADIENTS)
            return self._original(model, *args, **kwargs)
        results, written = op(inputs, state, model.training), self._written[model.training]
        for at, position in enumerate(written):
            with torch.set_grad_enabled(torch.is_grad_enabled() and position < len(inputs)):
                [*inputs, *state][position].copy_(results[at - 2 * len(written)])
        remaining, sizes, device = iter(results), mode.sizes(inputs), inputs[0].device
        leaves = [next(remaining) if isinstance(each, TensorGuard) else each for each in mode.outputs(**sizes)]
        for at, view in mode.views(model, leaves, device, *[given[name] for name in mode.inputs], **sizes).items():
            leaves[at] = view
        for at, path in enumerate(mode.assigned):
            assign(model, path, leaves[at - len(mode.assigned)])
        return mode.join(leaves, device)

    def _op_for(self, tensors: Sequence[torch.Tensor], training: bool) -> Any:
        needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        return None if needs_gradients and self.modes[training].is_random else self.op

    def _input_need(self, given: Mapping[str, Any], mode: Mode) -> str:
        wanted = {**self._defaults, **mode.inputs}
        for name in {**wanted, **given}:
            if name not in wanted or name not in given:
                return f"the arguments {', '.join(mode.inputs)}"
            is_default = not isinstance(wanted[name], (list, tuple, dict)) and given[name] is wanted[name]
            if not is_default and (found := missed(wanted[name], given[name])):
                return f"{name}{found}"
        return ""

    def _state_need(self, state: Sequence[Any]) -> str:
        for position, path in enumerate(self.skeleton.state):
            if not isinstance(state[position], torch.Tensor):
                return f"self.{path} to be a tensor"
        return ""

    def _setting_need(self, inputs: Sequence[torch.Tensor], state: Sequence[torch.Tensor], mode: Mode) -> str:
        if not mode.conditions(**mode.sizes(inputs)):
            return "sizes that meet the conditions at the end of their file"
        weights = [state[position] for position in self._weights]
        # PyTorch lets a 0-d CPU tensor meet any other.
        devices = [each.device for each in [*inputs, *weights] if each.dim() or not each.is_cpu] or [inputs[0].device]
        if devices[0].type not in self._devices or any(device != devices[0] for device in devices):
            return f"all tensors on one {' or '.join(self._devices)} device"
        if torch.is_autocast_enabled(devices[0].type):
            return "autocast to be off, as they have one type for each operation"
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return "plain autograd, without torch.func or forward mode"
        return ""

    def _position(self, path: str, mode: Mode) -> int:
        names = list(mode.tensors)
        return names.index(path) if path in names else len(names) + self.skeleton.slot(path.removeprefix("self."))

    def run(self, tensors: Sequence[torch.Tensor], training: bool, *, in_pytorch: bool) -> list[torch.Tensor]:
        """The outputs, and then what the call made of a copy of each tensor that it writes to."""
        mode, written = self.modes[training], self._written[training]
        copies = {id(tensors[position]): copy_with_strides(tensors[position]) for position in written}
        tensors = [copies.get(id(each), each) for each in tensors]  # those that are tied stay so
        arguments = mode.arguments(tensors)
        with self.skeleton.holding(tensors[len(mode.tensors) :], training, mode) as model:
            if in_pytorch:
                outputs = [
                    *mode.split(self._original(model, *arguments)),
                    *(at_path(model, at) for at in mode.assigned),
                ]
                for path in mode.assigned:
                    assign(model, path, None)
            else:
                outputs = self._run_kernels(model, *arguments)
        return [*outputs, *(tensors[position] for position in written)]

    def _in_pytorch(self, training: bool, *tensors: torch.Tensor) -> list[torch.Tensor]:
        results = self.run(tensors, training, in_pytorch=True)
        return results[: len(results) - len(self._written[training])]

    def _forward(self, inputs: list[torch.Tensor], state: list[torch.Tensor], training: bool) -> list[torch.Tensor]:
        tensors = [*inputs, *state]
        written = [tensors[position] for position in self._written[training]]
        taken = collections.Counter(each.untyped_storage().data_ptr() for each in tensors)
        for tensor in (each for each in written if taken[each.untyped_storage().data_ptr()] > 1):
            if any(other is not tensor and overlap(other, tensor) for other in tensors):
                raise ValueError("ModelNew writes to a copy of a tensor, so no other that it gets may overlap that.")
        try:
            results = self.run(tensors, training, in_pytorch=False)
        except ToolchainError as error:
            results = self.run(tensors, training, in_pytorch=True)
            warn_of_toolchain(error)
        except (ValueError, RuntimeError) as error:  # some limits, such as 2^31 along one side, show only at the launch
            if type(error) not in (ValueError, RuntimeError) or "Error building extension" in str(error):
                raise
            results = self.run(tensors, training, in_pytorch=True)
            warn_once(
                str(error).removeprefix("ModelNew needs ").partition(". Tune")[0]
                if type(error) is ValueError
                else f"to build and launch ({error})"
            )
        # An operator's results are laid out as its fake ones are, and share no memory.
        owned = []
        for result, order in itertools.zip_longest([*results, *written], self._layouts[training].orders(tensors)):
            order = order or tuple(range(result.dim()))
            result, strides = in_order(result, order), dense_strides(result.shape, order)
            if result.untyped_storage().data_ptr() in taken or result.storage_offset() or result.stride() != strides:
                result = result.new_empty_strided(result.shape, strides).copy_(result)
            taken[result.untyped_storage().data_ptr()] += 1
            owned.append(result.data)  # which autograd does not know for a view, so the caller may write to it
        return owned

    def _fake(self, inputs: list[torch.Tensor], state: list[torch.Tensor], training: bool) -> list[torch.Tensor]:
        mode, written = self.modes[training], [[*inputs, *state][position] for position in self._written[training]]
        first = max(inputs, key=lambda tensor: bool(tensor.dim()))
        likes = [each for each in mode.outputs(**mode.sizes(inputs)) if isinstance(each, TensorGuard)]
        outputs = [
            first.new_empty_strided(like.shape, dense_strides(like.shape, order), dtype=like.dtype)
            for like, order in itertools.zip_longest(
                likes, self._layouts[training].orders([*inputs, *state], are_fake=True)
            )
        ]
        return outputs + [tensor.new_empty(tensor.shape) for tensor in written * 2]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor], *more: torch.Tensor) -> None:
        tensors, ctx.training = [*inputs[0], *inputs[1]], inputs[2]
        written = self._written[ctx.training]
        for at, position in enumerate(written):  # the caller is about to overwrite the tensor itself
            tensors[position] = output[at - len(written)]
        ctx.save_for_backward(*tensors, *more)
        ctx.mark_non_differentiable(*output[len(output) - len(written) :])
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, gradients: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
        """Runs the original forward again, from the same state, and differentiates that."""
        if self.modes[ctx.training].is_random:
            raise RuntimeError("This operator draws random numbers, so it has no backward.")
        needed, is_higher_order = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[1]], torch.is_grad_enabled()
        tensors = [
            saved.view_as(saved) if is_higher_order and saved.requires_grad else saved.detach().requires_grad_(wanted)
            for saved, wanted in zip(ctx.saved_tensors, needed, strict=False)
        ]
        with torch.enable_grad(), torch.autocast(max(tensors, key=torch.Tensor.dim).device.type, enabled=False):
            results = self.run(tensors, ctx.training, in_pytorch=True)
            used = [at for at, result in enumerate(results) if result.requires_grad and gradients[at] is not None]
            found = iter(
                torch.autograd.grad(
                    [results[at] for at in used],
                    list(itertools.compress(tensors, needed)),
                    [gradients[at] for at in used],  # type: ignore[misc]
                    allow_unused=True,
                    create_graph=is_higher_order,
                )
            )
        every, count = [next(found) if wanted else None for wanted in needed], len(ctx.needs_input_grad[0])
        return every[:count], every[count:], None


def make_importable(namespace: dict[str, Any], name: str) -> None:
    """torch.compile finds a file's globals by importing it, which fails for one that was only executed."""
    if vars(sys.modules.get(namespace.get("__name__", ""), sys)) is not namespace:
        namespace["__name__"], sys.modules[name] = name, types.ModuleType(name)
        vars(sys.modules[name]).update(namespace)
