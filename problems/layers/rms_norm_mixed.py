"""RMSNorm as a model in bfloat16 has it: the statistics and the weight are float32."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight).to(x.dtype)


batch_size, length, width = 16, 2048, 4096


def get_inputs():
    return [torch.randn(batch_size, length, width, dtype=torch.bfloat16)]


def get_init_inputs():
    return [width]
