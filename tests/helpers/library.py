"""A function that calls a global module of its own file, as transformers' rotary embedding does."""

from torch import nn

_NORM = nn.Softmax(1)


def normalised(x):
    return _NORM(x)
