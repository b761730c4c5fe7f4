"""`torch.compile(model, backend="autotune")`. An entry point leads torch here."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from autotune.backend.backward import Backward, tangents_like_outputs, without_zero_tangents
from autotune.backend.bundled import BundledSegment, open_bundle
from autotune.backend.rewrites import Rewrites, can_be_checked
from autotune.backend.segment import Segment
from autotune.backend.settings import budget_of
from autotune.errors import InputError, backend_line
from autotune.frontend.live.attention import hide_unfused_attention, restore_attention
from autotune.frontend.live.frozen import with_weights_folded
from autotune.frontend.live.group_norm import keep_layout_of_group_norms
from autotune.frontend.live.inputs import (
    mark_backward,
    mark_inputs,
    model_name,
    steady_floats_as_constants,
    unite_equal_sizes,
)
from autotune.frontend.live.joint import DECOMPOSITIONS, cut, partition
from autotune.frontend.live.resizing import resizing_kept_whole
from autotune.frontend.live.segments import Boxed, in_pytorch, with_segments


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str = ""
) -> Any:
    """Compiles one of Dynamo's graphs. Its forward and its backward are each tuned at their first call."""
    if mode:
        raise InputError(
            f'The backend "autotune" has no mode {mode!r}: it always tunes, and times a CUDA graph by itself. '
            f"Write {backend_line()}"
        )
    with steady_floats_as_constants(module):
        return _compiled_graph(module, examples, options)


def _compiled_graph(module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None) -> Any:
    budget, names = budget_of(options), [node.name for node in module.graph.find_nodes(op="placeholder")]
    model, marks, may_lack_tangents = model_name(), dict[str, Any](), list[object]()
    needs_backward = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in examples)
    bundle = open_bundle(budget.settings.bundle) if budget.settings.bundle else None
    templates = None
    if options and (budget.settings.templates or (bundle and bundle.templates)):
        from autotune.backend.templates import templates_of  # only this reaches so far into Dynamo

        templates = templates_of(module, options, bundle.templates if bundle else {})
    is_rewritten, verdicts = needs_backward and can_be_checked(module), bundle.steps if bundle else None
    rewrites = Rewrites(module, model, budget.settings, verdicts) if is_rewritten else None

    def compiled(lowered: fx.GraphModule, name: str) -> Boxed:
        if bundle:
            frozen = budget.settings.frozen
            segment = functools.partial(BundledSegment, name, bundle, frozen=frozen, trains=needs_backward)
            return with_segments(lowered, segment)
        return with_segments(lowered, functools.partial(Segment, name, budget))

    def forward(lowered: fx.GraphModule, fakes: Sequence[Any]) -> Any:
        restore_attention(lowered)
        marks.update(mark_inputs(lowered, names))
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        metadata.bw_donated_idxs = []  # or `retain_graph` would be refused. No kernel of ours overwrites what is saved
        results = [node.meta.get("val") for node in lowered.graph.output_node().all_input_nodes]
        if len(metadata.traced_tangents) > 1 and not has_free_symbols(list(filter(torch.is_tensor, results))):
            may_lack_tangents.append(metadata)
        whole = functools.partial(compiled, name=model)
        with unset_fake_temporarily():  # the graph's constants are real
            tuned = with_weights_folded(lowered, whole) if budget.settings.frozen else whole(lowered)
        if not rewrites:
            return _boxed(tuned)
        rewrites.note(lowered)
        return _boxed(rewrites.half(tuned, lambda: in_pytorch(lowered)))

    def backward(lowered: fx.GraphModule, fakes: Sequence[Any]) -> Any:
        mark_backward(lowered, marks)
        with unset_fake_temporarily():
            tuned = Backward(lowered, functools.partial(compiled, name=f"{model}.backward"))
        return _boxed(rewrites.half(tuned, lambda: Backward(lowered, in_pytorch)) if rewrites else tuned)

    def halves(*arguments: Any, **keywords: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        if not rewrites:
            return cut(*arguments, **keywords)
        rewrites.note(*(both := partition(*arguments, **keywords)))
        return both

    unite_equal_sizes(examples)
    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=halves,
        decompositions=DECOMPOSITIONS if rewrites else {},
        keep_inference_input_mutations=True,
    )
    if templates:
        templates.replace_layers(module, examples)
    if rewrites:
        keep_layout_of_group_norms(module)
    if not needs_backward:
        hide_unfused_attention(module)
    sizes_vary = any(isinstance(each, torch.SymInt) for each in examples)  # in a resizing's backward they could not
    resizing = contextlib.nullcontext() if needs_backward and (sizes_vary or not rewrites) else resizing_kept_whole()
    with resizing, tangents_like_outputs(module):
        call = compiler(module, examples)
    if not rewrites:
        return call
    return rewrites.checked(without_zero_tangents(call, may_lack_tangents[0]) if may_lack_tangents else call)


def _boxed(call: Boxed) -> Boxed:
    """AOTAutograd then hands over its list of arguments."""

    def function(arguments: list[Any]) -> Any:
        return call(arguments)

    function._boxed_call = True  # type: ignore[attr-defined]
    return function
