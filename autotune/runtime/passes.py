"""A module export's tuned training step: a forward that saves, and the backward that reads what it saved.

Each is a live program, in the very text that was gated.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from autotune.runtime.building import ToolchainError, build_all, library_for
from autotune.runtime.defining import constant_under_compile, define_operator
from autotune.runtime.layouts import copy_with_strides, with_strides
from autotune.runtime.live.native import LAUNCHER_NAME
from autotune.runtime.live.program import LiveProgram
from autotune.runtime.operator import _SCHEMA, Operator, warn_of_toolchain


class TensorLayout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype


class Pass:
    """Its values are numbered: the operator's tensors, the forward's results, and then the tangents."""

    def __init__(self, text: str, *, operands: Sequence[int], kernels: Mapping[str, str]) -> None:
        self.text, self.operands, self.kernels = text, operands, kernels
        self.libraries: dict[torch.device, dict[str, str]] = {}
        self.programs: dict[torch.device, LiveProgram] = {}


class Passes:
    def __init__(
        self,
        preludes: Mapping[str, str],
        launcher: str,
        *,
        modes: Sequence[bool],  # the values of `training` in which the model does this
        suits: Callable[[torch.device], bool],  # the device, and PyTorch's flags
        sizes: Callable[[Sequence[torch.Tensor]], Sequence[Any]],  # the run-time sizes, given the operator's tensors
        conditions: Callable[..., bool],  # of those tensors and sizes
        layouts: Callable[..., Sequence[Any]],  # given those sizes: a TensorLayout for each value, or its number
        visible: int,  # the forward's first results: the model's outputs, and then the tensors that it writes to
        tangents: Sequence[int],  # the positions among those that have one
        gradients: Sequence[int],  # the operator's tensors for which the backward has a result
        differentiated: Sequence[int],  # those, and the ones that turned out to have no gradient
        forward: Pass,
        backward: Pass,
    ) -> None:
        self._preludes, self.launcher, self._modes, self._suits = preludes, launcher, modes, suits
        self._sizes, self._conditions, self._layouts = sizes, conditions, layouts
        self.visible, self.tangents, self.gradients = visible, tangents, gradients
        self._differentiated, self.forward, self.backward = differentiated, forward, backward
        self._are_built: Callable[[torch.device], bool] = constant_under_compile(lambda device: self._build(device))

    def take(self, tensors: Sequence[torch.Tensor], training: bool) -> bool:
        """torch.compile traces this."""
        wanted = [at for at, each in enumerate(tensors) if each.requires_grad]
        if not (torch.is_grad_enabled() and wanted and all(at in self._differentiated for at in wanted)):
            return False
        is_alike = training in self._modes and self._suits(_device_of(tensors))
        return is_alike and self._conditions(tensors, *self._sizes(tensors)) and self._are_built(_device_of(tensors))

    def _build(self, device: torch.device) -> bool:
        """Whether both have their libraries. Once the forward has run, it is too late to fall back."""
        try:
            for which in (self.forward, self.backward):
                self._libraries(which, device)
        except ToolchainError as error:
            warn_of_toolchain(error)
            return False
        return True

    def _libraries(self, which: Pass, device: torch.device) -> dict[str, str]:
        if device not in which.libraries:
            sources = {name: self._preludes[device.type] + body for name, body in which.kernels.items()}
            build_all(sources.values(), device)
            libraries = {name: library_for(source, device) for name, source in sources.items()}
            which.libraries[device] = libraries | {LAUNCHER_NAME: library_for(self.launcher, torch.device("cpu"))}
        return which.libraries[device]

    def run_forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The results that are tensors: first the visible ones, and then those that are only saved."""
        results = self._run(self.forward, tensors, self._layouts(*self._sizes(tensors)))
        return _unshared([each for each in results if torch.is_tensor(each)], tensors)

    def fake_forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = self._layouts(*self._sizes(tensors))[len(tensors) : -len(self.tangents)]
        return _allocated([each for each in results if isinstance(each, TensorLayout)], tensors)

    def are_read(self, tensors: Sequence[torch.Tensor]) -> list[bool]:
        """For each of those results, whether the backward needs it. The caller may write to the others."""
        results = list(enumerate(self._layouts(*self._sizes(tensors))))[len(tensors) : -len(self.tangents)]
        return [at in self.backward.operands for at, each in results if isinstance(each, TensorLayout)]

    def run_backward(
        self, tensors: list[torch.Tensor], results: list[torch.Tensor], tangents: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """`results` are those of the forward that it reads."""
        layouts, given = self._layouts(*self._sizes(tensors)), [*tensors, *results, *tangents]
        remaining, values = iter(given), list(layouts)
        for at, each in enumerate(layouts):
            if isinstance(each, TensorLayout) and (at < len(tensors) or at in self.backward.operands):
                values[at] = next(remaining)
        with torch._C._DisableAutocast():
            found = self._run(self.backward, values, layouts)
        return _unshared(list(map(with_strides, found, (layouts[at].strides for at in self.gradients))), given)

    def fake_backward(
        self, tensors: list[torch.Tensor], results: list[torch.Tensor], tangents: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        layouts = self._layouts(*self._sizes(tensors))
        return _allocated([layouts[at] for at in self.gradients], tensors)

    def _run(self, which: Pass, values: Sequence[Any], layouts: Sequence[Any]) -> Sequence[Any]:
        device = _device_of([each for each in values if torch.is_tensor(each)])
        if device not in which.programs:
            which.programs[device] = LiveProgram.load(
                which.text, self._libraries(which, device), device, replayed=False
            )
        operands = [
            with_strides(values[at], layouts[at].strides) if torch.is_tensor(values[at]) else values[at]
            for at in which.operands
        ]
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            return which.programs[device].boxed(operands)


def _device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """PyTorch lets a 0-d CPU tensor meet any other."""
    return [*[each for each in tensors if each.dim()], tensors[0]][0].device


def _allocated(layouts: Sequence[TensorLayout], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    device = _device_of(tensors)
    return [torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=device) for each in layouts]


def _unshared(results: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """An operator's results share no memory, with its arguments or each other."""
    taken, owned = {each.untyped_storage().data_ptr() for each in given}, []
    for result in results:
        if result.untyped_storage().data_ptr() in taken or result.storage_offset():
            result = with_strides(copy_with_strides(result), result.stride())
        taken.add(result.untyped_storage().data_ptr())
        owned.append(result.data)  # which autograd does not know for a view
    return owned


class TrainingOperator(Operator):
    """Two more operators, for calls with gradients. The forward's is like `op`, and returns what it saves too."""

    def __init__(self, *arguments: Any, passes: Passes, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._passes = passes
        run, fake = (functools.partial(self._saving, each) for each in (passes.run_forward, passes.fake_forward))
        self._forward_op = define_operator(f"{self.name}_forward", _SCHEMA, run, fake, self._tags)
        torch.library.register_autograd(self._forward_op, self._tuned_backward, setup_context=self._save_for_passes)
        schema = "(Tensor[] tensors, Tensor[] results, Tensor[] tangents) -> Tensor[]"
        self._backward_op = define_operator(f"{self.name}_backward", schema, passes.run_backward, passes.fake_backward)

    def _op_for(self, tensors: Sequence[torch.Tensor], training: bool) -> Any:
        return self._forward_op if self._passes.take(tensors, training) else super()._op_for(tensors, training)

    def _saving(
        self, run: Callable[..., Any], inputs: list[torch.Tensor], state: list[torch.Tensor], training: bool
    ) -> list[torch.Tensor]:
        tensors, visible = [*inputs, *state], self._passes.visible
        old = [tensors[position].clone() for position in self._written[training]]
        results, outputs = run(tensors), visible - len(old)
        return [*results[:outputs], *results[visible:], *results[outputs:visible], *old]

    def _in_order_of_passes(self, output: Sequence[Any], training: bool) -> list[Any]:
        """Undoes `_saving`."""
        written = len(self._written[training])
        outputs, saved = self._passes.visible - written, len(output) - 2 * written
        return [*output[:outputs], *output[saved : saved + written], *output[outputs:saved]]

    def _save_for_passes(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        results = self._in_order_of_passes(output, inputs[2])
        ctx.results = [(each.shape, each.dtype) for each in results]
        ctx.is_read = self._passes.are_read([*inputs[0], *inputs[1]])
        self._save(ctx, inputs, output, *itertools.compress(results, ctx.is_read))
        ends = {id(results[at]) for at in self._passes.tangents}
        ctx.mark_non_differentiable(*(each for each in output if id(each) not in ends))

    def _tuned_backward(self, ctx: Any, gradients: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
        given = self._in_order_of_passes(gradients, ctx.training)
        if torch.is_grad_enabled():  # for a second derivative
            return self._backward(ctx, given)
        count, saved = len(ctx.needs_input_grad[0]), ctx.saved_tensors
        total = count + len(ctx.needs_input_grad[1])
        tensors, device = list(saved[:total]), max(saved, key=torch.Tensor.dim).device
        tangents = [
            torch.zeros(ctx.results[at][0], dtype=ctx.results[at][1], device=device) if given[at] is None else given[at]
            for at in self._passes.tangents
        ]
        found = dict(
            zip(self._passes.gradients, self._backward_op(tensors, list(saved[total:]), tangents), strict=True)
        )
        every = [found.get(at) for at in range(total)]
        return every[:count], every[count:], None
