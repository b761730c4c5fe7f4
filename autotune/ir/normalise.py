"""The way into the core: from a torch.fx graph of ATen, with its inputs and state, to a Graph."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import fx

from autotune.ir.aligned_rows import pad_shared_operands
from autotune.ir.by_row import split_losses
from autotune.ir.channels_last import choose_channels_last, convolve_lines_as_images, multiply_patches
from autotune.ir.channels_last_norms import keep_channels_last
from autotune.ir.contractions import split_contractions
from autotune.ir.convolution_gradients import drop_unwanted_gradients, split_convolution_gradients
from autotune.ir.epilogues import gather_epilogues
from autotune.ir.fakes import aten
from autotune.ir.gradients import drop_idle_restriding, sum_columns_early, sum_looked_up_rows, take_derivatives_apart
from autotune.ir.graph import AsTraced, Graph, attribute_path, values_in
from autotune.ir.group_norm_gradients import split_group_norm_backward
from autotune.ir.memory_order import into_memory_order
from autotune.ir.nodes import (
    are_alike,
    arguments_of,
    can_draw,
    is_idle_dropout,
    is_of_backward,
    is_view,
    name_of,
    owners_in,
    shape_of,
    written_in,
)
from autotune.ir.reader import Reader
from autotune.ir.recognise import recognise_operators
from autotune.ir.recurrences import drop_unused_heads, hoist_heads
from autotune.ir.sharing import gather_siblings, merge_repeats, split_gated_layers
from autotune.ir.small_sizes import with_small_sizes_refused
from autotune.ir.strides import depends_on_strides, is_contiguous, mark_strided, showing_strides
from autotune.ir.transformer_layers import write_out_encoder_layers
from autotune.ir.transposes import lay_out_biases, swap_factors, transpose_products, untranspose_residuals
from autotune.ir.writes import count_last, functionalise, mark_hidden_writes, write_in_place

_CONSTANTS = ("lift_fresh_copy", "zeros", "zeros_like", "new_zeros")
LONGEST_FUSED_LOOP = 64  # no stage has more loads and stores for an element


def graph_of(
    traced: fx.Graph,
    inputs: Mapping[str, Any],
    state: Mapping[str, fx.Node | None],
    *,
    training: bool,
    comparisons: Iterable[tuple[Any, str, Any]] = (),
    is_live: bool = False,
    reader_class: type[Reader] = Reader,
) -> Graph:
    """`traced` comes from torch.export, AOTAutograd or a Recorder, with a fake result on each node. It is changed.

    `inputs` holds forward's arguments by name, with a placeholder for each tensor, whose fake is the example. A
    placeholder's `meta["largest"]` may map dimensions to the largest size that they will have. One for a number
    makes that a run-time size of the argument's name. `state` holds the
    placeholders of the parameters and buffers, by their paths, with None for those that the graph leaves out.
    `comparisons` of sizes, such as `(size, ">", 1)`, become conditions, beside those that PyTorch noted.
    """
    reader = reader_class(inputs, state)
    as_traced, is_backward = AsTraced(*reader.read(traced)), any(map(is_of_backward, traced.nodes))
    for normalising_pass in PASSES:
        if is_live or normalising_pass not in LIVE_ONLY:
            normalising_pass(traced)
    ops, outputs = reader.read(traced)
    strided = [reader.values[node] for node in traced.nodes if node.meta.get("is_strided")]  # with their sizes
    graph = Graph(
        training=training,
        inputs=reader.inputs,
        state={attribute_path(path): path for path in state},
        ops=ops,
        outputs=outputs,
        sizes=reader.sizes,
        conditions=reader.conditions(comparisons),
        strided=frozenset(each.name for each in values_in(strided)),
        as_traced=as_traced,
        written=tuple(
            reader.values[node].name for node in traced.find_nodes(op="placeholder") if node in reader.written
        ),
        is_random=any(map(can_draw, traced.nodes)),
        is_live=is_live,
        is_backward=is_backward,
    )
    return with_small_sizes_refused(graph)


def drop_assertions(graph: fx.Graph) -> None:
    """Assertions on types go, as an export checks those of its inputs."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)


def give_zeros_memory(graph: fx.Graph) -> None:
    """Forward-mode derivatives make zeros that have none, and a stage could not read those."""
    for node in graph.find_nodes(op="call_function", target=aten._efficientzerotensor.default):
        node.target = aten.zeros.default


def respell_idle_dropouts(graph: fx.Graph) -> None:
    """Of any kind, in place or not, a dropout that is off returns its operand."""
    for node in filter(is_idle_dropout, graph.nodes):
        node.target, node.meta["is_view"] = aten.dropout.default, True


def drop_idle_contiguous(graph: fx.Graph) -> None:
    """A kernel's result is contiguous, and its operands are made so."""
    owners, shown = owners_in(graph), showing_strides(graph)
    written = written_in(owners)
    for node in graph.find_nodes(op="call_function", target=aten.contiguous.default):
        if is_view(node) and owners[node].op != "placeholder" and owners[node] not in written and node not in shown:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def drop_idle_copies(graph: fx.Graph) -> None:
    """AOTAutograd makes a copy of a dropout that is off, and restrides a pooled tensor along its sizes of 1."""
    owners = owners_in(graph)
    written = written_in(owners)
    seen = written | {owners[node] for node in graph.output_node().all_input_nodes}
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source = node.args[0]
        keeps_offset = arguments_of(node)["storage_offset"] is None
        if keeps_offset and are_alike(node, source) and all(is_contiguous(it.meta["val"]) for it in (node, source)):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    if depends_on_strides(graph):
        return
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.args[0]
        has_its_strides = str(node.meta["val"].stride()) == str(source.meta["val"].stride())
        if has_its_strides and node not in seen and owners[source] not in written:
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def stack_filled_rows(graph: fx.Graph) -> None:
    """A long loop that fills a tensor row by row would copy all of it in each of its stages."""
    chains: dict[fx.Node, list[Any]] = {}  # by their last scatter
    for node in graph.find_nodes(op="call_function", target=aten.select_scatter.default):
        before = node.args[0]
        continues = before in chains and len(before.users) == 1 and before.args[2] == node.args[2]
        chains[node] = chains.pop(before) if continues else []
        chains[node].append(node)
    for last, chain in chains.items():
        whole, dim, rows = last.meta["val"], chain[0].args[2], {each.args[3]: each.args[1] for each in chain}
        is_filled = type(whole.shape[dim]) is int and rows.keys() == {*range(whole.shape[dim])}
        if (
            is_filled
            and len(rows) > LONGEST_FUSED_LOOP
            and all(it.meta["val"].dtype == whole.dtype for it in rows.values())
        ):
            last.target, last.args = aten.stack.default, ([rows[at] for at in range(len(rows))], dim)
            for node in chain[-2::-1]:
                graph.erase_node(node)


def drop_empty_pieces(graph: fx.Graph) -> None:
    """`cat` skips a tensor of shape (0,), with which a cache that grows begins."""
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        pieces = [each for each in node.args[0] if shape_of(each) != ["0"]]
        if any(each.meta["val"].dtype == node.meta["val"].dtype for each in pieces):
            node.update_arg(0, pieces)


def drop_unused(graph: fx.Graph) -> None:
    """Of what nothing uses, views and constants go, and the mean that nn.MultiheadAttention takes of its weights."""
    for node in reversed(graph.nodes):
        if not node.users and (is_view(node) or name_of(node) in (*_CONSTANTS, "mean")):
            graph.erase_node(node)


def drop_copies_into_scatters(graph: fx.Graph) -> None:
    """`y[0] = x` first makes a copy of x that is shaped like y[0]. Most often x is so already."""
    written = written_in(owners := owners_in(graph))
    for node in graph.find_nodes(op="call_function", target=aten.copy.default):
        part, source = node.args[:2]
        is_scattered = all(name_of(user).endswith("_scatter") and user.args[0] is not node for user in node.users)
        if is_scattered and source in owners and owners[source] not in written and are_alike(part, source):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    drop_unused(graph)


_OF_LAYOUTS = (
    split_convolution_gradients,
    split_gated_layers,
    multiply_patches,
    convolve_lines_as_images,
    choose_channels_last,
    keep_channels_last,
    untranspose_residuals,
    transpose_products,
    lay_out_biases,
    into_memory_order,
    pad_shared_operands,
)
_OF_SHARING = (merge_repeats, count_last, gather_siblings, gather_epilogues)
PASSES: tuple[Callable[[fx.Graph], None], ...] = (
    drop_assertions,
    give_zeros_memory,
    respell_idle_dropouts,
    recognise_operators,
    write_out_encoder_layers,
    write_in_place,
    split_losses,
    take_derivatives_apart,
    split_group_norm_backward,
    sum_looked_up_rows,
    drop_idle_restriding,
    functionalise,
    drop_copies_into_scatters,
    drop_idle_contiguous,
    drop_idle_copies,
    drop_empty_pieces,
    stack_filled_rows,
    drop_unused_heads,
    hoist_heads,
    split_contractions,
    swap_factors,
    *_OF_LAYOUTS,
    drop_unwanted_gradients,
    drop_unused,
    *_OF_SHARING,
    sum_columns_early,
    mark_hidden_writes,
    mark_strided,
)
# They rely on the traced strides, or on inputs that share no memory, which only torch.compile guards.
LIVE_ONLY = (drop_idle_copies, *_OF_LAYOUTS, *_OF_SHARING)
