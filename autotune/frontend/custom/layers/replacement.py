"""What takes the place of a layer in Dynamo's graph: its operator, and a backward for autograd."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.functional_utils import from_fun, to_fun

from autotune.digest import digest
from autotune.frontend.custom.binding import element_of, output_names
from autotune.frontend.custom.layers.guards import fix_sizes_that_jinja_reads, has, has_config, mentions
from autotune.frontend.custom.layers.operator import LAYER, PASSES, Names, Pass
from autotune.frontend.custom.layers.tracing import Layer, Traced, UnfitError
from autotune.frontend.custom.template import Template

Describe = Callable[[fx.GraphModule], str]  # a digest of what a graph computes


@dataclass(frozen=True)
class _Gradients:
    wanted: Sequence[int]
    traced: Traced
    key: str | None  # of the pass that computes them. None where autograd's formula does


class Replacement:
    """It serves all calls in a graph that are alike."""

    def __init__(
        self,
        layer: Layer,
        kind: str,
        sizes: Mapping[str, int],
        needing: Sequence[int],
        differentiable: Sequence[bool],
        describe: Describe,
    ) -> None:
        """`needing` are the tensors that need gradients, and `differentiable` says which results pass them on."""
        self._layer, self._kind, self._sizes, self._describe = layer, kind, sizes, describe
        self.differentiable, template = differentiable, layer.template
        backward = _usable_backward(template, layer.positions) if needing else None
        saved = template.declared.get("saved", {}) if backward else {}
        forward = layer.forward(saved)
        results = [*output_names(len(differentiable)), *saved]
        self._element = element_of(str(it.dtype).removeprefix("torch.") for it in (forward.results[0], *layer.tensors))
        self.key = self._registered(template, forward, layer.positions, results)

        self.gradients: list[_Gradients] = []
        if backward:
            try:
                self.gradients.append(self._own_gradients(backward, forward, saved, results))
            except UnfitError as obstacle:
                _warn_of_backward(template, f"{kind} {obstacle}")
            else:
                needing = [at for at in needing if at not in self.gradients[0].wanted]
        if needing:
            self.gradients.append(_Gradients(needing, layer.backward(forward, saved, needing, None), None))

    def __call__(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Sequence[Tensor]:
        if self.gradients and torch.is_grad_enabled():
            return _WithBackward.apply(self, tuple(sizes), *tensors)  # type: ignore[no-any-return, no-untyped-call]
        with torch.no_grad():
            return LAYER(self.key, tensors, sizes)[: len(self.differentiable)]  # type: ignore[no-any-return]

    def _own_gradients(
        self, backward: Template, forward: Traced, saved: Mapping[str, str], results: Sequence[str]
    ) -> _Gradients:
        """Those that the template's backward writes."""
        layer, text = self._layer, mentions(backward)
        tangents = [f"{name}.grad" for name in results[: len(self.differentiable)]]
        offered = {**layer.positions, **{name: at for at, name in enumerate([*results, *tangents], len(layer.tensors))}}
        read = {at for name, at in offered.items() if has(text, rf"{re.escape(name)}(?!\.grad)")}
        made = {at: f"{it}.grad" for it, at in layer.positions.items() if has(text, re.escape(f"{it}.grad"))}
        floats = [f"{it}.grad" for it, at in layer.positions.items() if layer.tensors[at].is_floating_point()]
        if not made or not set(made.values()) <= set(floats):
            raise backward.mistake("arguments", f"a backward writes one or more of: {', '.join(floats)}.")
        traced = layer.backward(forward, saved, list(made), read)
        positions = {name: traced.taken.index(at) for name, at in offered.items() if at in traced.taken}
        return _Gradients(list(made), traced, self._registered(backward, traced, positions, list(made.values())))

    def _registered(self, template: Template, traced: Traced, tensors: Mapping[str, int], outputs: list[str]) -> str:
        numbers = self._layer.numbers
        names = Names(template, self._kind, tensors, self._sizes, outputs, numbers, self._element)
        fakes = {name: traced.operands[at] for name, at in tensors.items()}
        fakes |= zip(outputs, traced.results, strict=True)
        fix_sizes_that_jinja_reads(template, fakes)
        if not has_config(template, fakes, numbers):
            shape = " x ".join(str(it if isinstance(it, int) else it.node.hint) for it in traced.results[0].shape)
            raise UnfitError(f"has {outputs[0]} of {shape}, at which no configuration meets the constraints")
        used = {name: value for name, value in numbers.items() if has(mentions(template), re.escape(name))}
        of_template = template.sources, list(template.headers), template.declared, template.is_backward
        key = digest(self._describe(traced.module), of_template, tensors, self._sizes, outputs, used, self._element)
        PASSES[key] = Pass(traced.module, names)
        return key


class _WithBackward(torch.autograd.Function):
    """It only ever runs while AOTAutograd traces."""

    @staticmethod
    def forward(ctx: Any, replacement: Replacement, sizes: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        made = LAYER(replacement.key, tensors, sizes)
        # Their present values: the model may later write to a tensor that PyTorch's layer does not save.
        ctx.values = [to_fun(from_fun(each.detach())) for each in (*tensors, *made)]
        ctx.replacement, ctx.sizes = replacement, sizes
        results = tuple(zip(made, replacement.differentiable, strict=False))
        ctx.mark_non_differentiable(*(each for each, is_differentiable in results if not is_differentiable))
        return tuple(each for each, _ in results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        offered, found = [*ctx.values, *tangents], dict[int, Tensor]()
        for each in ctx.replacement.gradients:
            taken = [offered[at] for at in each.traced.taken]
            with torch._C._DisableAutocast():
                made = LAYER(each.key, taken, ctx.sizes) if each.key else each.traced.module(*taken, *ctx.sizes)
            found |= zip(each.wanted, made, strict=True)
        return None, None, *(found.get(at) if needs else None for at, needs in enumerate(ctx.needs_input_grad[2:]))


def _usable_backward(template: Template, positions: Mapping[str, int]) -> Template | None:
    """Autograd only has the sum of the gradients of two arguments that are one tensor, so neither could be gated."""
    for name, at in positions.items() if template.backward else ():
        alike = [each for each in positions if positions[each] == at]
        if alike[1:] and template.backward and has(mentions(template.backward), re.escape(f"{name}.grad")):
            _warn_of_backward(template, f"{' and '.join(alike)} are one tensor")
            return None
    return template.backward


def _warn_of_backward(template: Template, where: str) -> None:
    warnings.warn(f"autotune: the backward of {template.path} is not used where {where}.", stacklevel=1)
