"""LSTMs, GRUs, plain RNNs and loops over a cell, beside PyTorch's."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from autotune.measure.arithmetic import as_declared
from tests.helpers.harness import Export, outline, problem_of, stage_of


def layer_problem(layer, x, states="", result="self.f(x, *states)"):
    """`states` is the shape of each initial state, if any are given."""
    count = bool(states) * (1 + layer.startswith("LSTM"))
    forward = result.replace("*states", ("None", "h", "(h, c)")[count])
    inputs = ", ".join([f"torch.randn({x})", *[f"3 * torch.randn({states})"] * count])
    return problem_of(forward, inputs, f"self.f = nn.{layer}", ", ".join("xhc"[: 1 + count]))


def loop_problem(layers, step, result, steps="x", kept="h"):
    forward = f"kept, c = [], h\nfor row in {steps}:\n    {step}\n    kept.append({kept})\nreturn {result}"
    return problem_of(forward, "torch.randn(5, 5, 7), torch.randn(5, 12)", layers, "x, h")


STACK = layer_problem("LSTM(20, 40, 3, batch_first=True)", "10, 11, 20", "3, 10, 40")
BOTH_WAYS = layer_problem("GRU(7, 21, 2, bidirectional=True)", "6, 3, 7", "4, 3, 21")
PLAIN = layer_problem("RNN(5, 70, 2, bias=False, batch_first=True)", "9, 5, 5")
RECTIFIED = layer_problem("RNN(36, 33, 2, 'relu', bidirectional=True)", "4, 2, 36", "4, 2, 33")
JOINED = "self.f, self.g = nn.Linear(19, 12), nn.Linear(12, 3)"
WRITTEN_OUT = "h = self.f(torch.cat((row, h), 1)).tanh()"
CASES = {
    "lstm-wavefront": (STACK, {"ARITHMETIC": "tf32_inputs", "GROUP": 5, "CLUSTER": 4, "TILES": 1, "INPUTS": "fused"}),
    "lstm-projected": (
        STACK,
        {"ARITHMETIC": "split_bf16", "GROUP": 8, "CLUSTER": 2, "TILES": 2, "INPUTS": "projected"},
    ),
    "gru-fused": (BOTH_WAYS, {"ARITHMETIC": "tf32_away", "GROUP": 2, "CLUSTER": 4, "TILES": 1, "INPUTS": "fused"}),
    "tanh-one-block": (PLAIN, {"ARITHMETIC": "split_bf16", "CLUSTER": 1, "TILES": 1, "INPUTS": "fused"}),
    "relu": (RECTIFIED, {"ARITHMETIC": "tf32_even", "CLUSTER": 2, "TILES": 1, "INPUTS": "fused"}),
    "half": (replace(BOTH_WAYS, dtype="float16"), {"CLUSTER": 1, "INPUTS": "projected"}),
    "loop-joined": (loop_problem(JOINED, "h = self.f(torch.cat((h, row), -1)).relu()", "torch.stack(kept), h"), {}),
    "loop-lstm": (
        loop_problem(
            "self.f = nn.LSTMCell(7, 12)", "h, c = self.f(row, (h, c))", "c, torch.stack(kept, 1)", "x.unbind(1)"
        ),
        {},
    ),
    "loop-sum": (
        loop_problem(
            "self.f, self.g = nn.Linear(7, 12), nn.Linear(12, 12)", "h = (self.g(h) + self.f(row)).tanh()", "h"
        ),
        {},
    ),
}


@cache
def export_of(name, device):
    problem, knobs = CASES[name]
    return Export(problem, device, family="recurrent", beside="pointwise", **knobs)


def declared(export):
    [kernel] = (each for each in export.candidates if each.stage.layer)
    return as_declared({kernel.stage.layer: kernel.config["ARITHMETIC"]})


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_a_reference_that_rounds_as_it_does(name, device):
    # Another order of adding can flip a large state's TF32 rounding: a sequence is then off by 1e-4, and else by 1e-6.
    may_flip = (name, device) == ("relu", "cuda")
    with declared(export := export_of(name, device).reset()):
        export.agrees(tolerance=1e-2 if name == "half" else 1e-3 if may_flip else 1e-4)


@torch.no_grad()
def test_any_batch_with_pytorchs_strides(device):
    export = export_of("tanh-one-block", device).reset()
    for batch in (1, 17):
        export.agrees(x := torch.randn(batch, 5, 5, device=device))
    assert export.run(x)[0].stride() == export.model(x)[0].stride()


def test_any_number_of_steps(device):
    with declared(export := export_of("gru-fused", device).reset()):
        for steps in (1, 2):
            export.agrees(torch.randn(steps, 3, 7, device=device), export.inputs[1])


@torch.no_grad()
def test_tf32_keeps_its_range_in_float16(device):
    """The state is far beyond float16's largest number, and the weights that meet it under its smallest."""
    with declared(export := export_of("gru-fused", device).reset()):
        for model in (export.model, export.ours):
            for name, weights in model.named_parameters():
                weights *= 1e-5 if "weight_hh" in name or "weight_ih_l1" in name else 1
        x, h = export.inputs
        torch.testing.assert_close(export.run(x, 5e4 * h), export.model(x, 5e4 * h), atol=1, rtol=1e-3)


def test_a_state_too_large_for_that_is_refused():
    export = export_of("gru-fused", "cpu").reset()
    with pytest.raises(RuntimeError, match="h0 under"):
        export.run(export.inputs[0], 1e7 * export.inputs[1])


def test_a_nan_stays_in_its_sequence(device):
    with declared(export := export_of("lstm-wavefront", device).reset()):
        export.inputs[0][3, 4, 5] = torch.nan
        export.agrees()


def test_what_is_not_used_is_not_made():
    result = "out, (_, last) = self.f(x, *states)\nF.linear(out[-1], self.f.weight_hh_l0)\nreturn last"
    stage = stage_of(layer_problem("LSTM(3, 4)", "5, 2, 3", "1, 2, 4", result), "recurrent")
    assert [value.shape for value in stage.outputs.values()] == [(1, 2, 4)]


def test_a_head_on_each_step_is_one_product(device):
    steps = "(x[t] for t in range(len(x)))"
    problem = loop_problem(JOINED, WRITTEN_OUT, "torch.stack(kept)", steps, "self.g(h)")
    assert outline(problem)[0] == [("recurrent", "select", "cat", "linear", "tanh", "stack"), ("matmul", "linear")]
    Export(problem, device, family="recurrent matmul").agrees()


@pytest.mark.parametrize(
    ("step", "result", "steps"),
    [
        (WRITTEN_OUT, "h", "x.unbind()[::-1]"),
        (WRITTEN_OUT, "h, kept[2]", "x"),
        (WRITTEN_OUT, "torch.stack(kept, 1)", "x"),
        ("h = self.f(torch.cat((row, c), 1)).tanh()", "torch.stack(kept)", "x"),
    ],
)
def test_other_loops_are_not_taken_for_a_recurrence(step, result, steps):
    def is_rolled_up(*loop):
        return any(family == "recurrent" for family, *_ in outline(loop_problem(JOINED, *loop))[0])

    assert is_rolled_up(WRITTEN_OUT, "h") and not is_rolled_up(step, result, steps)


@pytest.mark.parametrize("layer", ["LSTM(3, 4, proj_size=2)", "GRU(3, 4, 2, dropout=0.5)", "GRU(3, 1024)"])
def test_what_it_cannot_take_stays_in_pytorch(layer):
    assert outline(BOTH_WAYS) == ([("recurrent", "gru")], [])
    assert outline(layer_problem(layer, "5, 2, 3"))[1] == [layer.partition("(")[0].lower()]


@pytest.mark.parametrize("name", ["lstm-wavefront", "lstm-projected"])
def test_only_a_kernel_that_rounds_to_tf32_needs_it_to_be_allowed_still(name):
    program = export_of(name, "cpu").program
    program = replace(program, plan=replace(program.plan, tf32_recurrences=True))
    lines = "".join(program.flag_lines(program.plan.tuned))
    assert ("cudnn.rnn.fp32_precision == 'tf32'" in lines) == (name == "lstm-wavefront")


@pytest.mark.gpu
@torch.no_grad()
def test_a_wavefront_of_more_clusters_than_the_gpu_holds_replays_from_a_graph():
    export, graph = export_of("tanh-one-block", "cuda").reset(), torch.cuda.CUDAGraph()
    export.agrees(x := torch.randn(40_003, 5, 5, device="cuda"))
    with torch.cuda.graph(graph):
        results = export.run(x)
    for _ in range(3):  # each replay finds the workspace as the last one left it
        x.normal_()
        graph.replay()
        torch.testing.assert_close(results, export.model(x), atol=1e-4, rtol=1e-4)


def test_a_head_on_layers_that_share_no_weights_stays_where_it_is():
    def heads(cells):
        layers = f"self.f, self.g = nn.ModuleList({cells}), nn.Linear(12, 3)"
        step = "h = self.f[len(kept)](torch.cat((row, h), 1)).relu()"
        stages, _ = outline(loop_problem(layers, step, "torch.stack(kept)", kept="self.g(h)"))
        return stages[0][0] == "recurrent", sum(family == "matmul" and "relu" not in ops for family, *ops in stages)

    assert heads("[nn.Linear(19, 12)] * 5") == (True, 1)
    assert heads("nn.Linear(19, 12) for _ in range(5)") == (False, 5)
