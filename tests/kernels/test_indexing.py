"""What masks, routers and decoders of images are made of."""

import pytest
import torch

from autotune.measure.gate.ties import settle_ties
from tests.helpers.harness import Export, outline, problem_of


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (
            "rows, columns = (torch.arange(size, device=x.device) for size in x.shape)\n"
            "return x.bool()[rows[:, None, None], columns[None, None] - 2] & (y[:, :, None] > 0)",
            "torch.randint(0, 2, (3, 12)), torch.randint(-3, 3, (3, 4))",
        ),
        ("x[y, :, y[0]] + x[:, y[0], y[0]].mT", "torch.randn(3, 3, 5), torch.randint(-3, 3, (3, 4))"),
        (
            "x.scatter(1, y, x.exp()) + x.scatter_add(-1, y // 2, x)",
            "torch.randn(3, 12), torch.rand(3, 12).argsort()[:2, :4].contiguous()",
        ),
    ],
)
def test_look_ups_and_short_scatters(device, forward, inputs):
    Export(problem_of(forward, inputs, parameters="x, y"), device, family="pointwise").agrees()


@pytest.mark.parametrize(
    ("shape", "resizings"),
    [
        (
            "2, 3, 7, 10",
            "(12, 7), mode='bilinear'; (12, 7), mode='bilinear', align_corners=True; (12, 7)",
        ),
        ("2, 3, 7", "scale_factor=1.7, mode='linear'; scale_factor=1.7; size=11, mode='nearest-exact'"),
        ("2, 2, 3, 4, 5", "scale_factor=(2.0, 1.0, 3.0), mode='trilinear'; scale_factor=(2.0, 1.0, 3.0)"),
    ],
)
def test_resizing(device, shape, resizings):
    forward = " + ".join(f"F.interpolate(x, {each})" for each in resizings.split(";"))
    Export(problem_of(forward, f"torch.randn({shape})"), device, family="pointwise").agrees()


@pytest.mark.parametrize(
    ("forward", "shape"), [("(x > 0).cumsum(-1) - 1", "3, 701"), ("(x + 2**60).cumsum(1)", "2, 70, 6")]
)
def test_a_sum_of_integers_is_exact(device, forward, shape):
    export = Export(problem_of(forward, f"torch.randint(-9, 9, ({shape}))"), device, family="scan")
    assert torch.equal(export.run(), export.model(*export.inputs))


@pytest.mark.parametrize(
    ("forward", "shape"), [("tuple((x * 2).topk(3))", "3, 7, 60"), ("x.topk(5, largest=False).indices", "70, 5")]
)
def test_top_k(device, forward, shape):
    export = Export(problem_of(forward, f"torch.randn({shape})"), device, family="topk")
    [x] = export.inputs
    x.view(-1)[1:4] = torch.tensor([-torch.inf, -torch.nan, torch.inf])
    export.agrees(x)


@pytest.mark.parametrize("forward", ["x.topk(2, 0)", "x.topk(2, sorted=False)", "x.topk(65)"])
def test_other_top_ks_stay_in_pytorch(forward):
    stages, library = outline(problem_of(f"x.topk(2)[0], {forward}[0]", "torch.rand(4, 70)"))
    assert (stages, library) == ([("topk", "topk")], ["topk"])


def test_the_gate_lets_only_distinct_indices_of_equal_values_change_places():
    x = torch.tensor([[3.0, 3.0, 1.0, 2.0]])
    theirs = x.topk(3).indices
    for ours, ties in (
        ([0, 1, 3], True),
        ([1, 0, 3], True),
        ([0, 0, 3], False),
        ([1, 1, 3], False),
        ([0, 1, 2], False),
    ):
        assert torch.equal(settle_ties(torch.tensor([ours]), theirs, lambda: x.topk(3)), theirs) == ties


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "beside"),
    [
        ("torch.tensordot(x, y, ([1, -1], [1, 3]))", ""),
        ("torch.einsum('...hij,...hdj->...ihd', x, y).flatten(2)", "pointwise"),
        ("torch.einsum('bhij,bhdj,ched', x, y, y.mT)", "reduce pointwise"),
    ],
)
def test_contractions_become_products(device, forward, beside):
    problem = problem_of(forward, "torch.rand(2, 3, 5, 8), torch.rand(2, 3, 4, 8)", parameters="x, y")
    Export(problem, device, family="matmul", beside=beside).agrees()
