"""Running a step again without its custom operators and collectives, which may have effects or wait for other ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.interception import Interception

_OF_PYTORCH = ("aten", "prim", "prims", "profiler")


def stand_ins() -> Interception:
    """A mode in which such an operator gives a blend of its operands, so that an error in those still shows."""
    return Interception(_run)


def _run(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(operation, HigherOrderOperator):
        if not any(_may_be_foreign(each) for each in tree_leaves((args, kwargs))):
            return operation(*args, **kwargs)
        with stand_ins():  # the dispatcher would run what it holds outside all modes
            return operation.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
    if not _may_be_foreign(operation):
        return operation(*args, **kwargs)
    schema = operation._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    names = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
    read = [each for each in tensors_in([given[name] for name in given if name not in names]) if each.numel()]
    with FakeTensorMode() as mode:
        fakes, keywords = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
        results = operation(*fakes, **keywords)
    for written in tensors_in([given.get(name) for name in names]) if read else ():
        written.copy_(_blend(read, written))
    return tree_map_only(torch.Tensor, lambda like: _blend(read, like), results)


def _may_be_foreign(value: object) -> bool:
    if isinstance(value, OpOverload):
        return value.namespace not in _OF_PYTORCH
    if isinstance(value, fx.GraphModule):
        graphs = (each.graph for each in value.modules() if isinstance(each, fx.GraphModule))
        return any(_may_be_foreign(node.target) for graph in graphs for node in graph.nodes)
    if isinstance(value, torch._ops.OpOverloadPacket):
        return value._qualified_op_name.partition("::")[0] not in _OF_PYTORCH
    return callable(value) and getattr(value, "__module__", "") not in ("_operator", "torch")


def _blend(operands: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """The sum of the floats among them, each repeated or folded to that size. Integers are zeros."""
    result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device).zero_()
    count = result.numel()
    for operand in operands if count and result.is_floating_point() else ():
        if operand.is_floating_point():
            size = -(-operand.numel() // count) * count
            values = operand.to(result).flatten().repeat(-(-size // operand.numel()))[:size]
            result += values.view(-1, *result.shape).mean(0)
    return result
