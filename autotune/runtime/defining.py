"""Defining an operator without importing Dynamo, which takes over a second and needs a folder to write to."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_under_compile(function: _Function) -> _Function:
    if "torch._dynamo" in sys.modules:
        return torch.compiler.assume_constant_result(function)  # type: ignore[no-any-return]
    vars(function)["_dynamo_marked_constant"] = True  # all that the public function does
    return function


def define_operator(
    name: str, schema: str, function: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
) -> Any:
    """As torch.library.custom_op does, whose first call would import Dynamo."""
    untraced: list[Callable[..., Any]] = []

    def kernel(*arguments: Any) -> Any:
        if not untraced and "torch._dynamo" in sys.modules:
            untraced.append(torch.compiler.disable(function))
        return (untraced[0] if untraced else function)(*arguments)

    torch.library.define(f"autotune::{name}", schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
    torch.library.impl(f"autotune::{name}", "default", kernel)
    torch.library.register_fake(f"autotune::{name}", fake)
    return getattr(torch.ops.autotune, name).default


class Undrawn(TorchFunctionMode):
    """Leaves out a constructor's draws on the meta device, where they give no values but import Dynamo or sympy."""

    _FILLS: tuple[Any, ...] = (torch.Tensor.normal_, torch.nn.init.normal_)
    _FILLS += (torch.Tensor.uniform_, torch.nn.init.uniform_, torch.nn.init.kaiming_uniform_)

    def __torch_function__(self, function: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self._FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return (torch.rand if function is torch.randn and "device" not in kwargs else function)(*args, **kwargs)
