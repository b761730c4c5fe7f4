"""Dynamo leaves `nn.LSTM` and its like to eager PyTorch, but unrolls a loop over a cell that is written out."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.slow


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(20, 12), nn.Linear(12, 3)

    def forward(self, x, h):
        results = []
        for step in range(len(x)):
            h = self.cell(torch.cat((x[step], h), 1)).tanh()
            results.append(self.head(h))
        return torch.stack(results)


@torch.no_grad()
def test_a_loop_is_one_stage(device, plans, launched):
    model, inputs = Loop().to(device), (torch.randn(6, 3, 8, device=device), torch.randn(3, 12, device=device))
    torch.testing.assert_close(torch.compile(model, backend="autotune")(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    runs = 2 if device == "cuda" else 1  # the second is a CUDA graph's capture
    assert (launched["recurrent"], launched["matmul"], plans[0].library_ops) == (runs, runs, [])
