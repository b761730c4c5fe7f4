"""Questions about the nodes of a torch.fx graph of ATen: their arguments, and which share memory."""

import operator
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import fx

from autotune.ir.fakes import storage_of
from autotune.ir.graph import leaves_of

ORIGIN = ("nn_module_stack", "stack_trace")  # what a node's `meta` says of where it comes from
TORCH_FOLDER, OUR_FOLDER = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"


def is_models_file(path: str) -> bool:
    """Whether code in that file is the model's, or a library's that it is made of, and not PyTorch's or ours."""
    return not path.startswith((TORCH_FOLDER, OUR_FOLDER))


def name_of(node: fx.Node) -> str:
    """The node's operator, spelled as `Op.name` is."""
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def arguments_of(node: Any) -> dict[str, Any]:
    """Every argument of the schema, by name. Those of a Python function are numbered."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return {str(at): each for at, each in enumerate(node.args)}
    defaults = {parameter.name: parameter.default_value for parameter in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def origin_of(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in ORIGIN if key in node.meta}


def is_of_backward(node: fx.Node) -> bool:
    """Whether autograd made it, and not the model."""
    return node.meta.get("partitioner_tag") == "is_backward"


def shape_of(node: fx.Node) -> list[str]:
    """The result's sizes as text: comparing the sizes themselves would add conditions to the graph."""
    return list(map(str, node.meta["val"].shape))


def are_alike(first: fx.Node, second: fx.Node) -> bool:
    return first.meta["val"].dtype == second.meta["val"].dtype and shape_of(first) == shape_of(second)


def written_by(node: Any) -> list[fx.Node]:
    """The operands that its schema says it writes to."""
    if not (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable):
        return []
    given, schema = arguments_of(node), node.target._schema.arguments
    return _nodes_in([given[each.name] for each in schema if each.alias_info and each.alias_info.is_write])


def updated_by(node: fx.Node) -> list[fx.Node]:
    """The running statistics that a norm updates, on which its schema is silent."""
    given = arguments_of(node) if name_of(node).endswith("_norm") else {}
    updates = given.get("training") or given.get("use_input_stats")
    return _nodes_in([given.get("running_mean"), given.get("running_var")]) if updates else []


def changes_strides(node: Any) -> bool:
    """Whether it changes a tensor's sizes or strides, as `t_` does."""
    return torch.Tag.inplace_view in getattr(node.target, "tags", ())


def can_draw(node: Any) -> bool:
    """Whether it draws random numbers. In dropout, attention and recurrent layers an argument switches that off."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    switches = ("train", "training", "dropout", "dropout_p", "p" if "dropout" in name_of(node) else "")
    return all(arguments_of(node).get(name) not in (0, False) for name in switches)


def is_idle_dropout(node: fx.Node) -> bool:
    """Whether it is a dropout that is off, which returns its operand when the model runs, and a copy in a trace."""
    if not re.fullmatch(r"(feature_)?(alpha_)?dropout", name_of(node)):
        return False
    return not all(node.args[1:3])


def is_view(node: Any) -> bool:
    """Whether it moves no data. The answer is kept, since passes give a node other operands."""
    if "is_view" not in node.meta:
        if node.target is operator.getitem:
            node.meta["is_view"] = is_view(node.args[0])
        else:
            result, operands = storages_of([node]), storages_of(node.all_input_nodes)
            node.meta["is_view"] = not written_by(node) and (
                is_idle_dropout(node) or bool(result and result <= operands)
            )
    return bool(node.meta["is_view"]) and node.op != "placeholder"  # a saved view keeps its `meta`


def owners_in(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the one that made the memory in which its result lies."""
    owners: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        maker = node.args[0] if node.target is operator.getitem else node
        sources = written_by(maker) or (maker.all_input_nodes if is_view(node) and not _changes_device(node) else [])
        matching = [each for each in sources if storages_of([each]) & storages_of([node])] if len(sources) > 1 else []
        owners[node] = owners[(matching or sources)[0]] if sources else node
    return owners


def following(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that depend on them."""
    found = set(unvisited := list(nodes))
    while unvisited:
        unvisited += (new := unvisited.pop().users.keys() - found)
        found |= new
    return found


def after_tangents(joint: fx.Graph) -> set[fx.Node]:
    """The nodes of a joint graph that only its backward can compute."""
    return following(node for node in joint.find_nodes(op="placeholder") if "tangents" in node.name)


def written_in(owners: Mapping[fx.Node, fx.Node]) -> set[fx.Node]:
    """The owners of the memory that a graph changes."""
    return {owners[target] for node in owners for target in (*written_by(node), *updated_by(node))}


def _changes_device(node: Any) -> bool:
    """An export makes all its tensors on one device, so that this moves no data there. For the model it is a copy."""
    return name_of(node) in ("to", "type_as") and node.meta["val"].device != node.args[0].meta["val"].device


def storages_of(nodes: Iterable[fx.Node]) -> set[int]:
    leaves = leaves_of([node.meta.get("val") for node in nodes])
    return {storage_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided}


def _nodes_in(nested: Any) -> list[fx.Node]:
    return [leaf for leaf in leaves_of(nested) if isinstance(leaf, fx.Node)]


def is_tagged_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())
