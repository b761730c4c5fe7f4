"""The gate of a SwiGLU block, on one packed projection."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


batch_size, length, width = 4, 2048, 11008


def get_inputs():
    return [torch.randn(batch_size, length, 2 * width)]


def get_init_inputs():
    return []
