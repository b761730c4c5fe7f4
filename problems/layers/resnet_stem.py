"""What follows ResNet's first convolution: BatchNorm, ReLU and max pooling."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm, self.pool = nn.BatchNorm2d(channels), nn.MaxPool2d(3, stride=2, padding=1)

    def forward(self, x):
        return self.pool(self.norm(x).relu())


batch_size, channels, height, width = 128, 64, 112, 112


def get_inputs():
    return [torch.randn(batch_size, channels, height, width)]


def get_init_inputs():
    return [channels]
