"""A feature map as a vision transformer's tokens: a transposition, and the positions added."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, length, channels):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(length, channels))

    def forward(self, x):
        return (x.flatten(2).transpose(1, 2) + self.positions).contiguous()


batch_size, channels, height, width = 256, 768, 14, 14


def get_inputs():
    return [torch.randn(batch_size, channels, height, width)]


def get_init_inputs():
    return [height * width, channels]
