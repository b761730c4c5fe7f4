"""Mamba's causal depthwise convolution and SiLU."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 4, groups=channels)

    def forward(self, x):
        return F.silu(self.conv(F.pad(x, (3, 0))))


batch_size, channels, length = 8, 4096, 2048


def get_inputs():
    return [torch.randn(batch_size, channels, length)]


def get_init_inputs():
    return [channels]
