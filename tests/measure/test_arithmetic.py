"""The probe that finds how the reference rounds each layer, and counts operations for the floor."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.measure import arithmetic
from autotune.measure.arithmetic import Declared, Probe

LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, stride=3, padding=2, dilation=4), (2, 4, 900)),
    "2d-same": (lambda: nn.Conv2d(4, 6, (5, 3), padding="same", groups=2), (2, 4, 60, 9)),
    "3d-unbatched": (lambda: nn.Conv3d(2, 6, 3, padding=1), (2, 40, 5, 6)),
    "transposed-1d": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2, padding=3, dilation=2), (9, 4, 30)),
    "transposed-2d": (lambda: nn.ConvTranspose2d(4, 6, 2, stride=3, output_padding=2), (2, 4, 60, 9)),
    "transposed-3d": (lambda: nn.ConvTranspose3d(2, 6, 3, stride=2, padding=1, output_padding=1), (2, 2, 40, 5, 6)),
}


@pytest.mark.parametrize("truth", ["float32", "tf32_away", "tf32_even"])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_corner_of_the_result_gives_the_rounding_away(monkeypatch, name, truth):
    monkeypatch.setattr(arithmetic, "SAMPLE_ELEMENTS", 500)
    monkeypatch.setattr(arithmetic._Convolution, "as_pytorch_does", lambda call: call.in_arithmetic(truth))
    make, shape = LAYERS[name]
    layer, ties = make(), (torch.randn(shape).view(torch.int32) & ~0x1FFF | 0x1000).view(torch.float32)
    with Probe() as probe:
        probed = layer(ties)
    assert probe.arithmetic == {tuple(layer.weight.shape): truth}
    with Declared(probe.arithmetic):
        assert torch.equal(layer(ties), probed)


@pytest.mark.parametrize(
    ("compute", "products"),
    [
        (lambda x: x @ x.mT, 2 * 3 * 3 * 5),
        (lambda x: F.linear(x, weight=x[0]), 2 * 3 * 3 * 5),
        (lambda x: torch.addmm(x[0, :, :3], x[0], x[1].T), 3 * 3 * 5),
        (lambda x: torch.einsum("...ik,jk->...ij", x, x[0]), 2 * 3 * 3 * 5),
        (lambda x: F.conv1d(x, torch.ones(4, 3, 2)), 2 * 4 * 4 * 3 * 2),
        (lambda x: F.conv_transpose1d(x, torch.ones(3, 4, 2), stride=7), 2 * 5 * 3 * 4 * 2),
        (lambda x: x * x, 0),
    ],
)
def test_exact_products_count_three_times(compute, products):
    with Probe() as probe:
        compute(torch.ones(2, 3, 5))
    assert probe.bfloat16_operations == 3 * 2 * products


@pytest.mark.parametrize("rounding", ["float32", "tf32_inputs", "tf32_even"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_the_probe_finds_how_a_recurrent_layer_rounds(kind, rounding):
    """Under `Declared`, the host's layer stands in for cuDNN's. So few values may have no tie."""
    layer, x = kind(8, 16, 2, bidirectional=True, batch_first=True), torch.randn(5, 3, 8)
    exact, shape = layer(x), tuple(layer.weight_hh_l0.shape)
    with Declared({shape: rounding}), Probe() as probe:
        torch.testing.assert_close(layer(x), exact, atol=1e-6 if rounding == "float32" else 2e-3, rtol=0)
    assert probe.arithmetic[shape].replace("away", "even") == rounding
