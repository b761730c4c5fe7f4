"""An index, label, probability or divisor that PyTorch refuses makes a kernel fail too, and nothing else does."""

import subprocess
import sys

import pytest
import torch

from tests.helpers.harness import Export, plan_of, problem_of

INPUTS = "torch.randn(3, 5, 9), torch.randint(0, 9, (3, 5))"
LAYERS = "self.table, self.norm, self.f = nn.Embedding(9, 12), nn.BatchNorm1d(5), nn.Linear(9, 12)"
# Each with the operation that its message names, and the families of its plan.
LOOK_UPS = {
    "torch.where(self.table(ids) > 0, 1.0, -1.0)": ("embedding", ["pointwise"]),
    "F.layer_norm(self.table(ids), (12,))": ("embedding", ["reduce"]),
    "F.pad(torch.cat([x, self.table(ids)[..., 2:5]], 2), (0, 0, 1, 2))": ("embedding", ["pointwise"]),
    "self.table(ids)[:, :2] * 2": ("embedding", ["pointwise", "pointwise"]),
    "x.index_select(2, ids.flatten())": ("index_select", ["pointwise"]),
    "x.log_softmax(2).gather(2, ids[..., None])": ("gather", ["reduce"]),
    "self.table(ids.clamp(-5) + 0)": ("embedding", ["pointwise"]),
    "(x > 0).gather(2, ids[..., None]).float()": ("gather", ["pointwise"]),
    "x.scatter(2, ids[..., None], 2.5)": ("scatter", ["pointwise"]),
    "F.one_hot(ids, 9)[..., 3] + 1": ("one_hot", ["pointwise"]),
    "F.cross_entropy(x.mT, ids, reduction='none')": ("cross_entropy_loss", ["reduce"]),
    "F.nll_loss(x.mT, ids)": ("nll_loss_nd", ["reduce", "reduce"]),
}


def problem(forward):
    return problem_of(forward, INPUTS, LAYERS, "x, ids")


def templates(plan):
    assert plan.library_ops == []
    return [stage.template for stage in plan.tuned.stages]


def exported(forward, families, device="cpu"):
    export = Export(problem(forward), device)
    assert templates(export.plan) == families
    return export


def with_last(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[-1] = value
    return changed


def both_refuse(export, message, *inputs):
    with pytest.raises((IndexError, RuntimeError)):
        export.model(*inputs)
    with pytest.raises((IndexError, RuntimeError), match=message):
        export.ours(*inputs)


@pytest.mark.slow
@pytest.mark.parametrize("forward", LOOK_UPS)
def test_an_index_out_of_range_fails_and_the_next_call_works(forward):
    operation, families = LOOK_UPS[forward]
    export = exported(forward, families)
    x, ids = export.inputs
    for bad in (9, -1, 2**32, -(2**63)):
        both_refuse(export, f"^index out of range in {operation}$", x, with_last(ids, bad))
    export.agrees(x, with_last(ids, 8))


def test_indexing_wraps_once():
    export = exported("x[..., ids]", ["pointwise"])
    x, ids = export.inputs
    for bad in (9, -10, 2**63 - 1):
        both_refuse(export, "^index out of range in index$", x, with_last(ids, bad))
    export.agrees(x, with_last(ids, -9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "families"),
    [
        ("F.cross_entropy(x.mT, ids - 9 * (ids == 0), ignore_index=-9, reduction='none')", ["reduce"]),
        (
            "F.pad(F.binary_cross_entropy(x.sigmoid() * 0.5 + 0.5, (x > 0) * 1.0, reduction='none'), (2, 1))",
            ["pointwise"],
        ),
        ("F.pad(90 // (ids + 1), (2, 1)) + F.pad(F.one_hot(ids + 1, 10)[..., 3], (0, 3))", ["pointwise"]),
    ],
)
def test_padding_and_ignored_labels_do_not_fail(device, forward, families):
    exported(forward, families, device).agrees()


@pytest.mark.parametrize(("side", "name"), [(0, "input"), (1, "target")])
def test_a_probability_outside_0_to_1_fails(side, name):
    export = Export(problem_of("F.binary_cross_entropy(x, y)", "torch.rand(3, 7), torch.rand(3, 7)", "", "x, y"), "cpu")
    assert templates(export.plan) == ["reduce"]

    def inputs(value):
        return [with_last(each, value) if at == side else each for at, each in enumerate(export.inputs)]

    for bad in (1.001, -1e-9, torch.nan):
        both_refuse(export, f"^all elements of {name} should be between 0 and 1", *inputs(bad))
    export.agrees(*inputs(0.0))
    export.agrees(*inputs(1.0))


@pytest.mark.slow
@pytest.mark.parametrize("forward", ["x // y", "x % y", "x.div(y, rounding_mode='floor')[:, :2] + 1"])
def test_an_integer_division_by_zero_fails_on_the_cpu(forward):
    export = Export(
        problem_of(forward, "torch.randint(-99, 99, (3, 7)), torch.randint(1, 9, (3, 7))", "", "x, y"), "cpu"
    )
    assert set(templates(export.plan)) == {"pointwise"}
    x, y = export.inputs
    both_refuse(export, "^ZeroDivisionError", x, with_last(y, 0))
    export.agrees(with_last(x, -(2**63)), with_last(y, -1))


@pytest.mark.parametrize("forward", ["self.f(x) + self.table(ids)", "self.f(x) * (90 // ids[..., None])"])
def test_an_epilogue_takes_nothing_that_can_fail(forward):
    """It also runs on the padding of its tiles."""
    stages = plan_of(problem(forward)).tuned.stages
    assert {stage.template: "checked(" in repr(stage.parameters) for stage in stages} == {
        "matmul": False,
        "pointwise": True,
    }


def test_a_bad_index_leaves_running_statistics_as_they_were():
    export = exported("self.norm(self.table(ids))", ["pointwise", "reduce"])
    x, ids = export.inputs
    both_refuse(export, "^index out of range", x, with_last(ids, 9))
    export.agrees()


@pytest.mark.gpu
@pytest.mark.parametrize("forward", ["torch.where(self.table(ids) > 0, 1.0, -1.0)", "F.nll_loss(x.mT, ids)"])
def test_on_a_gpu_it_is_a_device_side_assert(tmp_path, forward):
    """In a process of its own, because the assert ends the context."""
    operation, families = LOOK_UPS[forward]
    export = exported(forward, families, "cuda")
    export.agrees()
    (tmp_path / "submission.py").write_text(export.text)
    call = "ModelNew().cuda()(torch.randn(3, 5, 9).cuda(), torch.full((3, 5), 9).cuda())"
    script = f"import torch; from submission import ModelNew; {call}; torch.cuda.synchronize()"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "device-side assert triggered" in done.stderr
    assert f"index out of range in {operation}" in done.stdout + done.stderr
