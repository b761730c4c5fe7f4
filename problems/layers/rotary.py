"""Rotary position embedding."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x, cos, sin):
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin


batch_size, heads, length, width = 8, 32, 2048, 128


def get_inputs():
    return [torch.randn(batch_size, heads, length, width), torch.randn(length, width), torch.randn(length, width)]


def get_init_inputs():
    return []
