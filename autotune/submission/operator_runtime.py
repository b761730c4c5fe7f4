"""What a module export carries beside the runtime: its kernels as an operator, their gradients, and the way back.

Everything below this docstring is copied into the export. It may import only torch, the standard library and the
runtime, and all that `Operator.call` reaches must be traceable by torch.compile.
"""

import contextlib
import inspect
import itertools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from autotune.runtime import comparable

WARNED: list[str] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]  # so it runs while a graph is traced
def warn_once(need: str) -> bool:
    if not WARNED:
        WARNED.append(need)
        warnings.warn(f"ModelNew falls back to PyTorch, because its kernels need {need}.", stacklevel=3)
    return True


class Like:
    """A tensor's type and shape. A name in the shape stands for a size that is known only at run time."""

    def __init__(self, dtype: torch.dtype, *shape: Any) -> None:
        self.dtype, self.shape = dtype, shape

    def fits(self, tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
            return False
        if tensor.dtype != self.dtype or tensor.layout != torch.strided or tensor.dim() != len(self.shape):
            return False
        return all(isinstance(size, str) or tensor.shape[dim] == size for dim, size in enumerate(self.shape))

    def text(self) -> str:
        return f"a plain {self.dtype} tensor of shape ({', '.join([str(size) for size in self.shape])})"


class Mode:
    """What the kernels take and do in train(), or in eval(). The two functions get the run-time sizes by name."""

    def __init__(
        self,
        *,
        inputs: Mapping[str, Any],  # a Like, or the value that is compiled in
        outputs: Callable[..., Any],  # nested as forward returns them
        conditions: Callable[..., bool] = lambda **sizes: True,
        attributes: Mapping[str, Any] | None = None,  # of the model and its layers, compiled in
        written: Sequence[str] = (),  # the inputs and buffers that a call changes
        is_random: bool = False,
    ) -> None:
        self.inputs, self.outputs, self.conditions = inputs, outputs, conditions
        self.attributes, self.written, self.is_random = attributes or {}, written, is_random
        self.tensors = {name: like for name, like in inputs.items() if isinstance(like, Like)}

    def sizes(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        return {
            size: tensors[position].shape[dim]
            for position, like in enumerate(self.tensors.values())
            for dim, size in enumerate(like.shape)
            if isinstance(size, str)
        }


class Skeleton:
    """The tuned model without its tensors. An operator is given only tensors, and makes a model of them with this."""

    def __init__(self, model_class: Any, get_init_inputs: Callable[[], Sequence[Any]]) -> None:
        self._constructor = inspect.signature(model_class.__init__)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            try:
                with torch.device("meta"):
                    self._model = model_class(*(arguments := get_init_inputs()))
            except (RuntimeError, TypeError):  # its constructor looks at values
                self._model = model_class(*(arguments := get_init_inputs())).to("meta")
        self.arguments = self.named_arguments(*arguments)
        self.layers = {path: _outline(layer) for path, layer in self._model.named_modules() if path}
        self.state: list[str] = []  # every parameter, buffer and other tensor, once
        self._slots: dict[int, int] = {}  # from a tensor's id to its place among those
        self._places: list[tuple[dict[str, Any], str, torch.Tensor]] = []
        self._modes = [(layer, f"{path}.training".lstrip(".")) for path, layer in self._model.named_modules()]
        self._lock = threading.RLock()
        for path, layer in self._model.named_modules():
            for members in (layer._parameters, layer._buffers, vars(layer)):
                for name, tensor in members.items():
                    if isinstance(tensor, torch.Tensor) and tensor.grad_fn is None:
                        self._places.append((members, name, tensor))
                        if self._slots.setdefault(id(tensor), len(self.state)) == len(self.state):
                            self.state.append(f"{path}.{name}".lstrip("."))

    def named_arguments(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = self._constructor.bind(None, *args, **kwargs)
        bound.apply_defaults()
        return {name: comparable(value) for name, value in list(bound.arguments.items())[1:]}

    def slot(self, path: str) -> int:
        return self._slots[id(at_path(self._model, path))]

    @contextlib.contextmanager
    def holding(self, state: Sequence[torch.Tensor], training: bool, attributes: Mapping[str, Any]) -> Iterator[Any]:
        """As torch.func.functional_call does it, which takes longer than a small kernel runs."""
        with self._lock:
            for layer, path in self._modes:
                vars(layer)["training"] = attributes.get(path, training)
            try:
                for members, name, own in self._places:
                    members[name] = state[self._slots[id(own)]]
                yield self._model
            finally:
                for members, name, own in self._places:
                    members[name] = own


def at_path(model: Any, path: str) -> Any:
    for name in path.split("."):
        model = getattr(model, name, None)
    return model


def _outline(layer: Any) -> tuple[object, ...]:
    """Changes when a layer is replaced, wrapped, extended or hooked, none of which the kernels would notice."""
    if not isinstance(layer, torch.nn.Module):
        return ()
    hooks = len(layer._forward_hooks) + len(layer._forward_pre_hooks) + len(layer._backward_hooks)
    return type(layer).__module__, type(layer).__name__, len(layer._modules), hooks + len(layer._backward_pre_hooks)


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
        weights: Mapping[str, Like],
        training: Mode,
        evaluating: Mode,
    ) -> None:
        self.skeleton = Skeleton(model_class, get_init_inputs)
        self._run_kernels, self._run_pytorch = run_kernels, model_class.forward
        self._devices, self._weights, self._modes = devices, weights, {True: training, False: evaluating}
        parameters = list(inspect.signature(model_class.forward).parameters.values())[1:]
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        by_position = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        self._names = list(dict.fromkeys([*training.inputs, *by_position]))
        self._written = {
            key: [self._position(path, mode) for path in mode.written] for key, mode in self._modes.items()
        }

        # Each import of this file has an operator of its own, and so leaves the models of an earlier one alone.
        numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        self.name = next(each for each in numbered if not hasattr(torch.ops.autotune, each))
        self._definition = torch.library.custom_op(
            f"autotune::{self.name}",
            self._forward,
            mutates_args=(),
            schema="(Tensor[] inputs, Tensor[] state, bool training) -> Tensor[]",
            tags=[torch.Tag.nondeterministic_seeded] * (training.is_random or evaluating.is_random),
        )
        self._definition.register_fake(self._fake)
        self._definition.register_autograd(self._backward, setup_context=self._save)
        self.op = getattr(torch.ops.autotune, self.name).default

    def adopt(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """Notes whether a new model was constructed as the tuned one was. It may then warn once more."""
        given, tuned = self.skeleton.named_arguments(*args, **kwargs), self.skeleton.arguments
        model._needs = " and ".join(f"{name} = {tuned[name]!r}" for name in tuned if given[name] != tuned[name])
        WARNED.clear()

    def state_of(self, model: Any) -> list[Any]:
        return [at_path(model, path) for path in self.skeleton.state]

    def call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The model's forward: through the operator where its kernels take the call, and else through PyTorch."""
        mode, state = self._modes[model.training], self.state_of(model)
        given = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        inputs: list[Any] = [given.get(name) for name in mode.tensors]
        if len(args) > len(self._names) or any(name in kwargs for name in self._names[: len(args)]):
            need = f"the arguments {', '.join(mode.inputs)}"
        else:
            need = model._needs or self._input_need(given, mode) or self._model_need(model, state, mode)
        if need := need or self._setting_need(inputs, state, mode):
            warn_once(need)
            return self._run_pytorch(model, *args, **kwargs)
        results, written = self.op(inputs, state, model.training), self._written[model.training]
        for place, position in enumerate(written):
            with torch.set_grad_enabled(torch.is_grad_enabled() and position < len(inputs)):
                [*inputs, *state][position].copy_(results[place - 2 * len(written)])
        return _nested(mode.outputs(**mode.sizes(inputs)), iter(results))

    def _input_need(self, given: Mapping[str, Any], mode: Mode) -> str:
        wanted = {**self._defaults, **mode.inputs}
        for name in {**wanted, **given}:
            if name not in wanted or name not in given:
                return f"the arguments {', '.join(mode.inputs)}"
            if name in mode.tensors:
                if not wanted[name].fits(given[name]):
                    return f"{name} to be {wanted[name].text()}"
            elif isinstance(given[name], torch.Tensor) or given[name] != wanted[name]:
                return f"{name} to be as it was tuned"
        return ""

    def _model_need(self, model: Any, state: Sequence[Any], mode: Mode) -> str:
        for path, outline in self.skeleton.layers.items():
            if _outline(at_path(model, path)) != outline:
                return f"{path} to be the layer that was tuned, without hooks"
        for position, path in enumerate(self.skeleton.state):
            like = self._weights.get(path)
            if not (like.fits(state[position]) if like else isinstance(state[position], torch.Tensor)):
                return f"{path} to be {like.text() if like else 'a tensor'}"
        for path, value in mode.attributes.items():
            if at_path(model, path) != value:
                return f"{path} to be as it was tuned"
        return ""

    def _setting_need(self, inputs: Sequence[torch.Tensor], state: Sequence[torch.Tensor], mode: Mode) -> str:
        if not mode.conditions(**mode.sizes(inputs)):
            return "sizes that meet the conditions at the end of their file"
        weights = [state[position] for position, path in enumerate(self.skeleton.state) if path in self._weights]
        # PyTorch lets a 0-d CPU tensor meet any other.
        devices = [each.device for each in [*inputs, *weights] if each.dim() or not each.is_cpu] or [inputs[0].device]
        if devices[0].type not in self._devices or any(device != devices[0] for device in devices):
            return f"all tensors on one {' or '.join(self._devices)} device"
        if torch.is_autocast_enabled(devices[0].type):
            return "autocast to be off, as they have one type for each operation"
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return "plain autograd, without torch.func or forward mode"
        if mode.is_random and torch.is_grad_enabled() and any(each.requires_grad for each in [*inputs, *state]):
            return "gradients to be off, as the model draws random numbers that a backward could not draw again"
        return ""

    def _position(self, path: str, mode: Mode) -> int:
        names = list(mode.tensors)
        return names.index(path) if path in names else len(names) + self.skeleton.slot(path.removeprefix("self."))

    def _run(self, forward: Callable[..., Any], tensors: Sequence[torch.Tensor], training: bool) -> list[torch.Tensor]:
        """The outputs, and then what `forward` made of a copy of each tensor that it writes to."""
        mode, written = self._modes[training], self._written[training]
        tensors = [each.clone() if position in written else each for position, each in enumerate(tensors)]
        with self.skeleton.holding(tensors[len(mode.tensors) :], training, mode.attributes) as model:
            outputs = forward(model, *{**mode.inputs, **dict(zip(mode.tensors, tensors, strict=False))}.values())
        return [*(leaf for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)), *(tensors[at] for at in written)]

    def _forward(self, inputs: list[torch.Tensor], state: list[torch.Tensor], training: bool) -> list[torch.Tensor]:
        tensors = [*inputs, *state]
        try:
            results = self._run(self._run_kernels, tensors, training)
        except (ValueError, RuntimeError) as error:  # some limits, such as 2^31 along one side, show only at the launch
            if type(error) not in (ValueError, RuntimeError) or "Error building extension" in str(error):
                raise
            results = self._run(self._run_pytorch, tensors, training)
            warn_once(f"other input ({error})")
        # An operator's results are laid out as its fake ones are, and share no memory.
        taken, owned = {tensor.untyped_storage().data_ptr() for tensor in tensors}, []
        for result in (*results, *(tensors[position] for position in self._written[training])):
            if result.untyped_storage().data_ptr() in taken or result.storage_offset() or not result.is_contiguous():
                result = result.clone(memory_format=torch.contiguous_format)
            taken.add(result.untyped_storage().data_ptr())
            owned.append(result.data)  # which autograd does not know for a view, so the caller may write to it
        return owned

    def _fake(self, inputs: list[torch.Tensor], state: list[torch.Tensor], training: bool) -> list[torch.Tensor]:
        mode, written = self._modes[training], [[*inputs, *state][position] for position in self._written[training]]
        first = max(inputs, key=lambda tensor: bool(tensor.dim()))
        likes = [leaf for leaf in tree_leaves(mode.outputs(**mode.sizes(inputs))) if isinstance(leaf, Like)]
        outputs = [first.new_empty(like.shape, dtype=like.dtype) for like in likes]
        return outputs + [tensor.new_empty(tensor.shape) for tensor in written * 2]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        tensors, ctx.training = [*inputs[0], *inputs[1]], inputs[2]
        written = self._written[ctx.training]
        for place, position in enumerate(written):  # the caller is about to overwrite the tensor itself
            tensors[position] = output[place - len(written)]
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*output[len(output) - len(written) :])
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, gradients: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
        """Runs the original forward again, from the same state, and differentiates that."""
        if self._modes[ctx.training].is_random:
            raise RuntimeError("This operator draws random numbers, so it has no backward.")
        needed, is_higher_order = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[1]], torch.is_grad_enabled()
        tensors = [
            saved.view_as(saved) if is_higher_order and saved.requires_grad else saved.detach().requires_grad_(wanted)
            for saved, wanted in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad(), torch.autocast(max(tensors, key=torch.Tensor.dim).device.type, enabled=False):
            results = self._run(self._run_pytorch, tensors, ctx.training)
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


def _nested(outputs: Any, results: Iterator[torch.Tensor]) -> Any:
    """With each Like replaced by the next result."""
    if isinstance(outputs, dict):
        return {key: _nested(item, results) for key, item in outputs.items()}
    if isinstance(outputs, (list, tuple)):
        return type(outputs)([_nested(item, results) for item in outputs])
    return next(results) if isinstance(outputs, Like) else outputs


def make_importable(namespace: dict[str, Any], name: str) -> None:
    """torch.compile finds a file's globals by importing it, which fails for one that was only executed."""
    if vars(sys.modules.get(namespace.get("__name__", ""), sys)) is not namespace:
        namespace["__name__"], sys.modules[name] = name, types.ModuleType(name)
        vars(sys.modules[name]).update(namespace)
