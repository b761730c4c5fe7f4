"""The operator that stands for one pass of a replaced layer, so that no rewrite or fusion takes it apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autotune.frontend.custom.template import Template


@dataclass(frozen=True)
class Names:
    """How a template names the operator's operands and results."""

    template: Template
    layer: str  # its class
    tensors: Mapping[str, int]  # positions among the operands
    sizes: Mapping[str, int]
    outputs: Sequence[str]
    numbers: Mapping[str, int | float]
    element: str


@dataclass(frozen=True)
class Pass:
    module: fx.GraphModule  # PyTorch's operations, which take the tensors and then the sizes
    names: Names


# By a digest of the pass. The operator takes that as an argument, so an edited template changes the graph's key.
PASSES: dict[str, Pass] = {}


def run_in_pytorch(key: str, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    with torch._C._DisableAutocast():  # its casts have been traced
        return list(PASSES[key].module(*tensors, *sizes))


_LIBRARY = torch.library.Library("autotune_layers", "DEF")
_LIBRARY.define("layer(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_LIBRARY.impl("layer", run_in_pytorch, "CompositeExplicitAutograd")
LAYER = torch.ops.autotune_layers.layer.default
torch.library.register_fake(LAYER, run_in_pytorch, lib=_LIBRARY)
