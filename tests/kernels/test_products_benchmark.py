import products
import pytest
import torch


@pytest.mark.slow
def test_the_benchmark_runs_its_kernel(device):
    x, weight = torch.rand(16, 64, device=device), torch.rand(32, 64, device=device)
    split, *_ = products.candidates(16, 64, 32, 80, 96 << 10)
    assert products.error(products.built(split, x.device)(x, weight), x.double() @ weight.double().T) < 1
