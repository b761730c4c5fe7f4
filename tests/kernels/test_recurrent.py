"""LSTMs, GRUs and plain RNNs beside PyTorch's."""

from dataclasses import replace

import pytest
import torch

from autotune.measure.arithmetic import Probe, as_declared
from tests.helpers.harness import Export, outline, problem_of


def layer_problem(layer, x, states="", result="self.f(x, *states)"):
    """`states` is the shape of each initial state, if any are given."""
    count = bool(states) * (1 + layer.startswith("LSTM"))
    names = ["h", "c"][:count]
    forward = result.replace("*states", ("", "h", "(h, c)")[count])
    inputs = ", ".join([f"torch.randn({x})", *[f"3 * torch.randn({states})"] * count])
    return problem_of(forward, inputs, f"self.f = nn.{layer}", ", ".join(["x", *names]))


STACK = layer_problem("LSTM(20, 40, 3, batch_first=True)", "10, 11, 20", "3, 10, 40")
BOTH_WAYS = layer_problem("GRU(7, 21, 2, bidirectional=True)", "6, 3, 7", "4, 3, 21")
PLAIN = layer_problem("RNN(5, 70, 2, bias=False)", "5, 9, 5")
RECTIFIED = layer_problem("RNN(36, 33, 2, 'relu', bidirectional=True, batch_first=True)", "2, 4, 36", "4, 2, 33")
CASES = {
    "lstm-wavefront": (STACK, {"ARITHMETIC": "tf32_even", "CLUSTER": 4, "TILES": 1, "INPUTS": "fused"}),
    "lstm-projected": (STACK, {"ARITHMETIC": "split_bf16", "CLUSTER": 2, "TILES": 2, "INPUTS": "projected"}),
    "gru-fused": (BOTH_WAYS, {"ARITHMETIC": "tf32_away", "CLUSTER": 8, "TILES": 1, "INPUTS": "fused"}),
    "gru-one-block": (BOTH_WAYS, {"ARITHMETIC": "split_bf16", "CLUSTER": 1, "TILES": 1, "INPUTS": "projected"}),
    "tanh-wavefront": (PLAIN, {"ARITHMETIC": "split_bf16", "CLUSTER": 1, "TILES": 1, "INPUTS": "fused"}),
    "relu": (RECTIFIED, {"ARITHMETIC": "tf32_even", "CLUSTER": 2, "TILES": 1, "INPUTS": "fused"}),
}


def export_of(name, device):
    problem, knobs = CASES[name]
    return Export(problem, device, family="recurrent", beside="pointwise", **knobs)


def declared(export):
    [kernel] = (each for each in export.candidates if each.stage.layer)
    return as_declared({kernel.stage.layer: kernel.config["ARITHMETIC"]})


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_a_reference_that_rounds_as_it_does(name, device):
    export = export_of(name, device)
    with declared(export):
        export.agrees()
