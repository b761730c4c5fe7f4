"""A residual addition and RMSNorm with both outputs, written out as Llama has it."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x, residual):
        total = x + residual
        return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight, total


batch_size, length, width = 8, 2048, 4096


def get_inputs():
    return [torch.randn(batch_size, length, width), torch.randn(batch_size, length, width)]


def get_init_inputs():
    return [width]
