"""The joint graph of a training step, which holds both passes, and its cut into a forward and a backward."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from torch import fx
from torch._decomp import get_decompositions
from torch._functorch import compile_utils, config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from autotune.frontend.custom.layers.operator import LAYER
from autotune.frontend.live.compared import recomputed_for_comparisons
from autotune.frontend.live.joint_attention import keep_attention_whole
from autotune.frontend.live.joint_nodes import save
from autotune.frontend.live.overwritten import read_from_copy, stale_inputs
from autotune.ir.cross_entropy import CROSS_ENTROPY
from autotune.ir.epilogues import recompute_activations
from autotune.ir.fakes import aten
from autotune.ir.group_norm_gradients import group_norm_in_parts
from autotune.ir.logits import chunk_logits
from autotune.ir.nodes import can_draw
from autotune.ir.saving import SAVING_LESS

# What AOTAutograd traces in place of an operator, wherever a backward is needed. Autograd has already chosen its
# formula by then. The partitioner sees the parts, and so may recompute them in place of saving them.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **CROSS_ENTROPY,
    aten.native_group_norm.default: group_norm_in_parts,
    **get_decompositions([aten._prelu_kernel, aten._prelu_kernel_backward]),
}

# They run before the cut, and so decide what is saved. Each node needs a fake `meta["val"]`, and takes the
# `meta["partitioner_tag"]` of the one that it replaces. Each half then goes through ir/normalise.py.
JOINT_PASSES: tuple[Callable[[fx.Graph], None], ...] = (
    keep_attention_whole,
    chunk_logits,
    *SAVING_LESS,
    recompute_activations,
)


def partition(joint: fx.GraphModule, inputs: Sequence[Any], **given: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The halves, after our passes."""
    joint.graph.eliminate_dead_code()
    as_traced, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in joint.graph.nodes:
        copies[node] = as_traced.node_copy(node, copies.__getitem__)
    try:
        for joint_pass in JOINT_PASSES:
            joint_pass(joint.graph)
    except Exception as error:  # a training step that is slower is better than none
        warnings.warn(f"autotune: a training step is cut as PyTorch traced it, after {error!r}.", stacklevel=1)
        joint.graph = as_traced
    return cut(joint, inputs, **given)


def cut(joint: fx.GraphModule, inputs: Sequence[Any], **given: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's min-cut partitioner saves the fewest bytes from which the backward can cheaply recompute the rest."""
    joint.graph.eliminate_dead_code()
    joint.recompile()
    # It would merge two equal draws that its own list lacks, such as `randn_like` or attention with dropout.
    draws = [compile_utils.get_aten_target(node) for node in joint.graph.nodes if can_draw(node)]
    # And two equal calls of a user's layer, whose results would then share their memory.
    unmerged = mock.patch.object(compile_utils, "rand_ops", [*compile_utils.rand_ops, *draws, LAYER.overloadpacket])
    # A kernel reads through a view that it sees. A dropout in a checkpoint draws from torch's generator, as eager's.
    with unmerged, config.patch(recompute_views=True, graphsafe_rng_functionalization=False):  # type: ignore[attr-defined]
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **given)
        if stale := stale_inputs(joint.graph, backward.graph):
            for placeholder in stale:
                read_from_copy(placeholder)
            forward, backward = min_cut_rematerialization_partition(joint, inputs, **given)
        kept = set[str]()
        while compared := [it for it in recomputed_for_comparisons(joint.graph, backward.graph) if it.name not in kept]:
            kept |= {save(node).name for node in compared}
            forward, backward = min_cut_rematerialization_partition(joint, inputs, **given)
    return forward, backward
