"""The decay of gated linear attention in bfloat16: log-gates, summed in float32 along each chunk of tokens."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, gates):
        return (F.logsigmoid(gates.float()) / 16).cumsum(2).exp().to(gates.dtype)


batch_size, chunks, chunk_length, width = 16, 64, 64, 1024


def get_inputs():
    return [torch.randn(batch_size, chunks, chunk_length, width, dtype=torch.bfloat16)]


def get_init_inputs():
    return []
