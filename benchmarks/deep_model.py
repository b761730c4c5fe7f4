"""Twelve blocks of a small transformer, as a problem file."""

import torch
from torch import nn
from torch.nn import functional as F

layers, length, width, hidden = 12, 32, 64, 128


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, positions):
        scores = self.q(x) @ self.k(x).T * 0.5
        return self.out(scores.masked_fill(positions > positions[:, None], -torch.inf).softmax(-1) @ self.v(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention()
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x, positions):
        x = x + self.attention(self.norm1(x), positions)
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        for name, parameter in self.named_parameters():  # as after training: no weight is 1, and no bias 0
            if "norm" in name:
                parameter.detach().add_(0.1 * torch.randn_like(parameter))

    def forward(self, x):
        positions = torch.arange(length, device=x.device)
        for block in self.blocks:
            x = block(x, positions)
        return x


def get_inputs():
    return [torch.randn(length, width)]
