"""A language model's loss, over GPT-2's odd number of words."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels)


batch_size, words = 4096, 50257


def get_inputs():
    return [torch.randn(batch_size, words), torch.randint(words, (batch_size,))]


def get_init_inputs():
    return []
