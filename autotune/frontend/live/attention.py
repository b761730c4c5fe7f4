"""Keeping attention whole where PyTorch has no fused kernel for its operands, as with T5's bias.

AOTAutograd would trace PyTorch's fallback, which computes in float32 and writes out every score.
"""

from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

_WHOLE = torch.ops.aten.scaled_dot_product_attention.default
_LIBRARY = torch.library.Library("autotune_tracing", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define("attention" + str(_WHOLE._schema).removeprefix(_WHOLE.name()))  # type: ignore[no-untyped-call]
_LIBRARY.impl("attention", F.scaled_dot_product_attention, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_OPAQUE = torch.ops.autotune_tracing.attention.default
torch.library.register_fake(_OPAQUE, F.scaled_dot_product_attention, lib=_LIBRARY)


def hide_unfused_attention(module: fx.GraphModule) -> None:
    """In Dynamo's graph, such calls become an operator that AOTAutograd cannot take apart, and that has no backward."""
    calls = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    if unfused := list(filter(_is_unfused, calls)):
        for node in unfused:
            node.target = _OPAQUE
        module.recompile()


def restore_attention(module: fx.GraphModule) -> None:
    if hidden := module.graph.find_nodes(op="call_function", target=_OPAQUE):
        for node in hidden:
            node.target, node.meta["widens"] = _WHOLE, True
        module.recompile()


class _Operators(TorchDispatchMode):
    """Notes which operators are called."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.called: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called.add(func)
        return func(*args, **(kwargs or {}))


def _is_unfused(node: fx.Node) -> bool:
    names = (each.name for each in _WHOLE._schema.arguments)
    given: Any = fx.map_arg(dict(zip(names, node.args, strict=False)) | node.kwargs, _example)
    tensors, result = [each for each in given.values() if isinstance(each, torch.Tensor)], _example(node)
    is_cast = any(each.dtype not in (result.dtype, torch.bool) for each in tensors)  # by autocast
    if is_cast or given.get("dropout_p") or result.requires_grad or any(type(it) is not FakeTensor for it in tensors):
        return False
    with result.fake_mode, enable_python_dispatcher(), torch._C._DisableAutocast(), _Operators() as seen:
        F.scaled_dot_product_attention(**given)
    return torch.ops.aten._safe_softmax.default in seen.called


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
