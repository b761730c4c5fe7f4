"""A mean that shares its pass with a variance is infinite where PyTorch's is."""

import math

import pytest
import torch

from tests.helpers.harness import Export, plan_of, problem_of

INF = math.inf
# Positions along what is reduced, and their values. The first value that a thread sees is its pivot.
ROWS = ({0: INF}, {-1: -INF}, {37: INF, 38: INF}, {0: -INF, -1: INF}, {5: math.nan, 6: INF}, {}, {...: -INF})


def spoiled(x, dim):
    """One of ROWS for each index along `dim`."""
    moved = x.movedim(dim, 0).contiguous()
    for row, values in zip(moved.flatten(1), ROWS, strict=False):
        for position, value in values.items():
            row[position] = value
    return moved.movedim(0, dim).contiguous()


def reducers(stage):
    return [kind for each in stage.parameters["streaming"] for kind, _, _ in each.reducers]


@pytest.mark.parametrize(
    ("forward", "shape", "dim", "knobs"),
    [
        ("x.mean(1), x.var(1)", "8, 300", 0, {}),
        ("x.sum(1), x.std(1)", "8, 2000", 0, {"THREADS": 64, "TEAM": 32, "SPLIT": 4}),
        ("x - x.mean(1, True), x.var(1)", "8, 1001", 0, {"THREADS": 64, "TEAM": 64, "CLUSTER": 2, "KEEP": 1}),
        ("x.mean(0).sigmoid(), F.layer_norm(x.T, (300,)).T", "300, 8", 1, {"TEAM": 4}),
    ],
    ids=["rows", "split", "cluster", "columns"],
)
def test_a_mean_beside_a_variance(device, forward, shape, dim, knobs):
    if "CLUSTER" in knobs and device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("no clusters")
    export = Export(problem_of(forward, f"torch.randn({shape})"), device, **knobs)
    [stage] = export.plan.tuned.stages
    assert (stage.template, reducers(stage), export.plan.library_ops) == ("reduce", ["MomentsAndSum"], [])
    export.agrees(spoiled(export.inputs[0], dim))


def test_the_mean_of_var_mean_is_nan_as_in_pytorch():
    export = Export(problem_of("torch.var_mean(x, 1), x.mean(1)", "torch.randn(3, 300)"), "cpu")
    assert [stage.template for stage in export.plan.tuned.stages] == ["reduce"]
    export.inputs[0][0, 0], export.inputs[0][1, 150] = INF, -INF
    export.agrees()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "forward", "knobs"),
    [
        ("reduce", "self.norm(x)", {}),
        ("conv", "self.norm(self.conv(y) + x)", {"VARIANT": "fma"}),
        ("conv", "self.norm(self.conv(y) + x)", {"VARIANT": "plain"}),
    ],
)
def test_batch_norm_tracks_an_infinite_mean(device, family, forward, knobs):
    layers = "self.conv, self.norm = nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8)"
    problem = problem_of(forward, "torch.randn(2, 8, 6, 10), torch.randn(2, 2, 6, 10)", layers, "x, y")
    export = Export(problem, device, **knobs)
    [stage] = export.plan.tuned.stages
    assert stage.template == family and export.candidates[0].config.items() >= knobs.items()
    x, y = spoiled(export.inputs[0], 1), export.inputs[1]
    on_cpu = export.model.cpu()  # what cuDNN makes of an infinity depends on where it lies
    with torch.no_grad():
        results = export.ours(x, y), on_cpu(x.cpu(), y.cpu())
    close = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": True, "check_device": False}
    torch.testing.assert_close(*results, **close)
    torch.testing.assert_close(export.ours.state_dict(), on_cpu.state_dict(), **close)


@pytest.mark.parametrize(
    "forward",
    [
        "F.layer_norm(x, (64,)).relu()",
        "F.group_norm(x.bfloat16(), 2)",
        "(x - x.mean(2, True)) / (x.std(2, keepdim=True).clamp(1e-3) + 1e-5)",
        "torch.var_mean(x, 2)",
    ],
)
def test_where_the_result_is_nan_anyway_there_is_no_second_sum(forward):
    [stage] = plan_of(problem_of(forward, "torch.randn(3, 4, 64)")).tuned.stages
    assert reducers(stage) == ["Moments"]
