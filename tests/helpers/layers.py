"""A model from a function and its layers, whose vectors differ from their defaults."""

from torch import nn


class Layers(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self.function, self.layers = forward, nn.ModuleList(layers)
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5 if name.endswith("var") else -1, 1)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)
