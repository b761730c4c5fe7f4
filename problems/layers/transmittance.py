"""Volume rendering in bfloat16: each sample's weight is its opacity times the light that reaches it along its ray."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, opacity):
        clear = F.pad(1 - opacity[:, :-1].float(), (1, 0), value=1.0)
        return (opacity * clear.cumprod(-1)).to(opacity.dtype)


batch_size, samples = 262144, 256


def get_inputs():
    return [torch.rand(batch_size, samples, dtype=torch.bfloat16) / 32]


def get_init_inputs():
    return []
