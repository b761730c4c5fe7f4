"""Attention's scaled softmax under a causal mask."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("future", torch.ones(length, length, dtype=torch.bool).triu(1))

    def forward(self, scores):
        return (scores * 0.125).masked_fill(self.future, float("-inf")).softmax(-1)


batch_size, heads, length = 8, 12, 1024


def get_inputs():
    return [torch.randn(batch_size, heads, length, length)]


def get_init_inputs():
    return [length]
