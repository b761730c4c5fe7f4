"""The gate on inputs that are lists and dicts, and on indices that do not fit the inputs that it derives."""

import re

import pytest
import torch
from torch.nn import functional as F

from autotune.frontend.problem.loaded import LoadedProblem
from autotune.measure import standalone
from autotune.measure.gate.indices import CheckedIndices
from autotune.measure.gate.module import ModuleGate
from autotune.measure.results import ModelResult, RejectedError, Setup, TrialResult
from tests.helpers.harness import problem_of
from tests.measure.test_gate import gate

NESTED = "[torch.rand(4, 9), torch.rand(4, 9)], {'scale': torch.rand(4, 1), 'power': 2}"
SUM = "(xs[0] + xs[1]) * more['scale'] ** more['power']"


def nested(forward):
    return problem_of(forward, NESTED, parameters="xs, more")


def gate_nested(theirs, ours, device="cpu"):
    model = LoadedProblem(nested(ours), torch.device(device)).namespace["Model"]
    return gate(nested(theirs), model.forward, device)


@pytest.mark.parametrize("effect", ["", "xs[1].mul_(2)", "more['y'] = xs[0] * 2", "xs.append(xs.pop(0).add_(1))"])
def test_nested_inputs_get_every_check(effect, device):
    passing = gate_nested(forward := f"{effect}\nreturn {SUM}", forward, device)
    assert {"signed inputs times 3", "other batch sizes", "repeated runs"} < set(passing.checks) and not passing.notes


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (SUM, SUM.replace("xs[1]", "xs[1].abs()"), "With signed inputs times 3, the output is off"),
        (SUM, f"{SUM} * (len(xs[0]) == 4)", "With other batch sizes: 1"),
        (SUM, f"({SUM}, more['scale'].zero_())[0]", r"it changes its argument 1\['scale'\]"),
        (SUM, f"({SUM}, xs.pop())[0]", r"afterwards its inputs\[0\] is a list of \[0\], not"),
        (f"({SUM}, xs[1].mul_(2))[0]", SUM, "what it leaves in an input is off by"),
        (f"({SUM}, more.update(y=-xs[0]))[0]", SUM, r"afterwards its inputs\[1\] is a dict"),
        (
            f"({SUM}, more.update(y=-xs[0]))[0]",
            f"({SUM}, more.update(y=-xs[1]))[0]",
            "what it leaves in an input is off by",
        ),
    ],
)
def test_a_mistake_on_nested_inputs_is_named(theirs, ours, message):
    with pytest.raises(RejectedError, match=message):
        gate_nested(theirs, ours)


def test_a_nested_input_has_guard_bands():
    past_the_end = "xs[1].as_strided((37,), (1,))[36:].zero_()"
    with pytest.raises(RejectedError, match="it writes past the end"):
        gate_nested(SUM, f"({SUM}, {past_the_end})[0]")


def test_a_module_has_the_gradients_of_nested_inputs(monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "")  # which the gate sets
    module = nested(SUM.replace("xs[1]", "xs[1].detach()")).text + "\nModelNew, WARNED = Model, set()"
    result = ModuleGate().run(Setup(nested(SUM), "cpu", 0), module, ModelResult(TrialResult()))
    assert re.search(r"the gradient of input 0\[1\] is off", result.verdict.detail)


@pytest.mark.slow
def test_a_submission_runs_by_itself_on_nested_inputs(device):
    problem = nested(f"{SUM} + torch.ones(9, device={device!r})")
    assert (
        not standalone.Standalone().run(Setup(problem, device, 0), f"{problem.text}\nModelNew = Model", False).failure
    )


def test_a_graph_is_not_cut_below_its_edges(device, monkeypatch):
    forward = "torch.zeros_like(x).index_add(0, edges[1], x.index_select(0, edges[0]))"
    problem = problem_of(forward, "torch.rand(50, 4), torch.randint(5, 50, (2, 70))", parameters="x, edges")
    loaded = LoadedProblem(problem, torch.device(device))
    passing = gate(problem, loaded.namespace["Model"].forward, device)
    assert "index_select takes values from 0 to 0" in passing.notes[0] and "repeated runs" in passing.checks
    monkeypatch.setattr(standalone, "SMALL_BYTES", 100)
    assert len(standalone.small_inputs(loaded, 0)[0]) == 50


def test_labels_and_token_ids_are_checked_at_other_batches(device):
    forward, inputs = "F.cross_entropy(self.table(ids).mean(1), y)", "torch.randint(50, (6, 5)), torch.randint(9, (6,))"
    problem = problem_of(forward, inputs, "self.table = nn.Embedding(50, 9)", parameters="ids, y")
    with pytest.raises(RejectedError, match="With other batch sizes: 1"):
        gate(problem, lambda self, ids, y: F.cross_entropy(self.table(ids).mean(1), y, reduction="sum") / 6, device)


@pytest.mark.parametrize(
    ("call", "lowest"),
    [
        ("x[at]", -5),
        ("x.T[:, at]", -5),
        ("x.T[None][torch.ones(1, 7, dtype=torch.bool), at]", -5),
        ("x.index_put_((at,), x[0] + 1, accumulate=True)", -5),
        ("x.index_fill(0, at, 1)", -5),
        ("x[:, 0].take(at)", -5),
        ("x.index_select(0, at)", 0),
        ("x.index_add(0, at, x[:1])", 0),
        ("x.index_copy(0, at, x[:1])", 0),
        ("x.gather(-2, at[None])", 0),
        ("x.scatter(0, at[None], 1)", 0),
        ("x.scatter_add(0, at[None], x)", 0),
        ("x.scatter_reduce(0, at[None], x, 'amax')", 0),
        ("F.embedding(at, x)", 0),
        ("F.embedding(at, x, max_norm=1.0)", 0),
        ("F.embedding_bag(at[None], x)", 0),
        ("F.cross_entropy(x.T[:2], torch.cat([at, at * 0 - 100]))", 0),
        ("F.cross_entropy(x[None, :, :1, None], at[None, None])", 0),
        ("F.multi_margin_loss(x.T[:1], at)", 0),
        ("F.binary_cross_entropy(at / 4, x[0, :1])", 0),
        ("torch.sparse_coo_tensor(at[None], x[0, :1], (5,))", 0),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_an_index_is_refused_exactly_where_it_is_out_of_range(call, lowest, device):
    def run(index):
        with torch.device(device), CheckedIndices():
            eval(call, globals(), {"x": torch.rand(5, 7), "at": torch.tensor([index])})

    for index in (lowest - 1, 5):
        with pytest.raises(IndexError, match="takes values from"):
            run(index)
    run(lowest)
    run(4)
