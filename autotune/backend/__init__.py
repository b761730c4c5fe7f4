"""`torch.compile(model, backend="autotune")`. An entry point leads torch here."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses.fake_tensor import unset_fake_temporarily

from autotune.backend.segment import Segment
from autotune.backend.settings import budget_of
from autotune.errors import InputError
from autotune.frontend.live.attention import hide_unfused_attention, restore_attention
from autotune.frontend.live.frozen import with_weights_folded
from autotune.frontend.live.inputs import mark_inputs, model_name, unite_equal_sizes
from autotune.frontend.live.resizing import resizing_kept_whole
from autotune.frontend.live.segments import with_segments


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str = ""
) -> Any:
    """Compiles one of Dynamo's graphs. Its forward is tuned at its first call, and its backward runs in PyTorch."""
    if mode:
        raise InputError(f'The backend "autotune" has no mode {mode!r}. It times a CUDA graph by itself.')
    budget, names = budget_of(options), [node.name for node in module.graph.find_nodes(op="placeholder")]
    compile_segment = functools.partial(Segment, model_name(), budget)
    whole = functools.partial(with_segments, compile_segment=compile_segment)

    def forward(lowered: fx.GraphModule, fakes: Sequence[Any]) -> Any:
        restore_attention(lowered)
        mark_inputs(lowered, names)
        with unset_fake_temporarily():  # the graph's constants are real
            return make_boxed_func(with_weights_folded(lowered, whole) if budget.settings.frozen else whole(lowered))

    unite_equal_sizes(examples)
    compiler = aot_autograd(fw_compiler=forward, bw_compiler=boxed_nop, keep_inference_input_mutations=True)
    # A backward's sizes could not stay symbols.
    needs_backward = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in examples)
    if not needs_backward:
        hide_unfused_attention(module)
    with contextlib.nullcontext() if needs_backward else resizing_kept_whole():
        return compiler(module, examples)
