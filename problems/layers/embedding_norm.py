"""BERT's input: two embeddings and LayerNorm."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, words, length, width):
        super().__init__()
        self.words, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.positions = nn.Parameter(torch.randn(length, width))

    def forward(self, tokens):
        return self.norm(self.words(tokens) + self.positions)


batch_size, length, words, width = 128, 512, 30522, 768


def get_inputs():
    return [torch.randint(words, (batch_size, length))]


def get_init_inputs():
    return [words, length, width]
