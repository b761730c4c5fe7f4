"""What Dynamo knows of a graph's inputs, and AOTAutograd's graph would not say."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState

MANY_EQUAL = 4  # sizes, from which it is no coincidence


def unite_equal_sizes(examples: Sequence[Any]) -> None:
    """Each tensor of a growing cache comes with a size of its own, which would give each layer stages of its own.

    The equality becomes one of Dynamo's guards.
    """
    by_value = defaultdict(list)
    for size in examples:
        if isinstance(size, torch.SymInt) and size.node.hint is not None:
            by_value[size.node.hint].append(size)
    for first, *others in by_value.values():
        for other in others if len(others) + 1 >= MANY_EQUAL else ():
            bool(first == other)


@contextlib.contextmanager
def steady_floats_as_constants(module: fx.GraphModule) -> Iterator[None]:
    """Under `dynamic=True` each Python float, such as a norm's eps, is a tensor on the host, which cuts the graph.

    Dynamo traces again, with those that have not changed yet as guarded constants, as they are by default.
    """
    state: Any = InstructionTranslator.current_tx().output.frame_state
    firsts, asked = state.setdefault("autotune_floats", ({}, set()))
    for node in () if torch._dynamo.config.assume_static_by_default else module.graph.find_nodes(op="placeholder"):
        number, given = getattr(node.meta.get("example_value"), "item_memo", None), node.meta.get("grapharg")
        if given and given.pass_arg_as_tensor and isinstance(number, torch.SymFloat):
            is_steady = firsts.setdefault(given.source.name, number.node.hint) == number.node.hint
            asked |= {str(number.node._expr)} if is_steady else set()
    if not asked <= TensorifyState.force_specializations:
        TensorifyState.force_specializations |= asked
        raise TensorifyScalarRestartAnalysis
    yield
    TensorifyState.force_specializations -= asked  # or each new value would be another graph
    asked.clear()


def mark_inputs(module: fx.GraphModule, from_dynamo: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Notes on each placeholder its `label`, if it `is_weight`, and if it `is_static`: always at one address.

    Returns those marks, by the placeholders' names.
    """
    metadata: Any = torch._guards.TracingContext.get().fw_metadata
    static, marks, names = set(metadata.static_input_indices), {}, dict(enumerate(from_dynamo))
    for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
        name = names.get(getattr(node.meta.get("desc"), "idx", -1), "")  # compiled autograd's come as one list
        marks[node.name] = {
            "is_static": at in static,
            "is_weight": at in static and bool(re.search("_(parameters|buffers)_", name)),
            "label": re.sub(r"^[lg]_(kwargs_)?|_$", "", name),
        }
        node.meta |= marks[node.name]
    return marks


def mark_backward(module: fx.GraphModule, of_forward: Mapping[str, Mapping[str, Any]]) -> None:
    """Notes if a node `is_gradient`, or else `is_saved`: by the forward, or recomputed from what that saved.

    An input that was saved keeps its name, and gets the marks that it has in the forward.
    """
    for node in module.graph.nodes:
        is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
        is_gradient = is_tangent or any(each.meta["is_gradient"] for each in node.all_input_nodes)
        marks = {**of_forward.get(node.name, {}), "is_gradient": is_gradient, "is_saved": not is_gradient}
        node.meta = node.meta | marks  # the two passes may share the old one


def model_name() -> str:
    """The class of the module whose method Dynamo is compiling, or else the function's name."""
    frame = InstructionTranslator.current_tx()
    # Dynamo wraps PyTorch's own modules in a function, and a decorator may take `self` among its `args`.
    given = frame.f_locals.get("args")
    owners = frame.f_locals.get("self"), frame.f_locals.get("fn"), *(given[:1] if type(given) is tuple else ())
    return next((type(it).__name__ for it in owners if isinstance(it, torch.nn.Module)), str(frame.f_code.co_name))
