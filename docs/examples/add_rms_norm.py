"""A residual addition and an RMSNorm as one layer, and a problem that is made of it."""

import torch
from torch import nn


class AddRMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x, residual):
        total = x + residual
        wide = total.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight.float()
        return normed.to(total.dtype), total


class Model(AddRMSNorm):
    """The problem is that one layer."""


batch_size, width = 4096, 4096


def get_inputs():
    return [torch.randn(batch_size, width), torch.randn(batch_size, width)]


def get_init_inputs():
    return [width]
