import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.harness import Export, outline, plan_of, problem_of
from tests.kernels.test_properties import QUICK, any_configuration, seeds

ONE_WARP = {"THREADS": 32, "UNROLL": 2}
IDENTITIES = {"cumsum": "0", "cumprod": "1", "logcumsumexp": "-torch.inf"}


def single_scan(forward, inputs, device, choose=None, parameters="x", **knobs):
    export = Export(problem_of(forward, inputs, parameters=parameters), device, choose, family="scan", **knobs)
    assert len(export.plan.tuned.steps) == 1
    return export


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "shape", "knobs"),
    [
        ("x.flip(1).cumsum(1).flip(1).relu()", "401, 3", {"THREADS": 64, "UNROLL": 1, "TILES": 2}),
        ("F.pad((1 - x[..., :-1] / 50).cumprod(-1), (1, 0), value=1) * x", "2, 3, 1027", {**ONE_WARP, "SPLIT": 16}),
        ("x.flip(1).logcumsumexp(1).exp().flip(1)", "3, 150, 7", {"LANES": 8, "THREADS": 32, "SPLIT": 4}),
        ("x.cummax(1).values - x", "3, 37, 100", {"THREADS": 128, "LANES": 64, "VEC": 4}),
        ("(x > 0).cumsum(0, dtype=torch.float32)", "70, 24", {"THREADS": 32, "LANES": 32}),
    ],
)
def test_awkward_shapes(device, forward, shape, knobs):
    export = single_scan(forward, f"torch.randn({shape})", device, **knobs)
    export.agrees()
    for batch in (0, 1, 13):
        export.agrees(torch.randn(batch, *export.inputs[0].shape[1:], device=device))


@pytest.mark.parametrize("dim", [1, 2])
def test_every_size_may_vary_down_to_one_and_zero(device, dim):
    inputs = "torch.randn(torch.randint(30, 41, (3,), device='cpu').tolist())"
    export = single_scan(f"x.flip({dim}).cummin({dim})[0].flip({dim})", inputs, device)
    for shape in [(4, 16, 48), (3, 13, 41), (1, 1, 1), (0, 2, 4), (2, 0, 3), (2, 3, 0), (1, 700, 1), (1, 1, 5001)]:
        x = torch.randn(shape, device=device)
        x.view(-1)[7::500] = math.nan
        export.agrees(x)


def test_long_masked_rows_keep_the_error_of_a_tree(device):
    inputs = "torch.rand(2, 32768), torch.rand(2, 32768) > 0.5"
    export = single_scan("(x * y).cumsum(1)", inputs, device, parameters="x, y", **ONE_WARP)
    x, mask = export.inputs
    for values in (x, x - 0.5, torch.full_like(x, 0.1)):
        exact = (values * mask).double().cumsum(1)
        torch.testing.assert_close(export.run(values, mask).double(), exact, rtol=5e-7, atol=1e-5)


@pytest.mark.parametrize(("dim", "knobs"), [(1, {"THREADS": 64}), (0, {"SPLIT": 4})])
def test_products_leave_the_range_as_they_do_one_by_one(device, dim, knobs):
    runs = [
        [(0.0, 1), (1e30, 1999)],  # the rest alone overflows
        [(math.inf, 1), (-1e-30, 1999)],
        [(0.01, 900), (math.inf, 1), (1.0, 1099)],  # an underflow meets infinity
        [(100.0, 900), (0.0, 1), (1.0, 1099)],
        [(0.5, 1000), (2.0, 1000)],  # back from beyond float32
        [(1e-30, 500), (1e30, 1500)],  # but not from beyond float64
        [(1.0001, 1500), (math.nan, 1), (0.0, 499)],
    ]
    x = torch.tensor([[value for value, count in row for _ in range(count)] for row in runs])
    x = x if dim else x.T
    export = single_scan(f"x.cumprod({dim})", f"torch.rand{tuple(x.shape)}", device, **knobs)
    wanted = x.double().cumprod(dim).float()
    torch.testing.assert_close(export.run(x.to(device)).cpu(), wanted, rtol=1e-6, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize(
    ("forward", "reverse"),
    [
        ("torch.cat((torch.zeros_like(x.select(1, 0).unsqueeze(1)), x.narrow(1, 0, 8).cumsum(1)), 1)", False),
        ("c = x.cumprod(1)\nreturn torch.cat([c.new_ones(c.size(0), 1), c[:, :-1]], -1)", False),
        ("z = x.exp()\nreturn torch.cat([torch.ones_like(z[:, :1]), z], 1).cumprod(1)[:, :-1]", False),
        ("F.pad(x.cumsum(1), (1, -1))", False),
        ("F.pad(x[:, 1:].flip(1).cumsum(1).flip(1), (0, 1))", True),
    ],
)
def test_exclusive_spellings_are_one_stage(forward, reverse):
    [stage] = plan_of(problem_of(forward, "torch.rand(4, 9)")).tuned.steps
    assert (stage.template, stage.parameters["exclusive"], stage.parameters["reverse"]) == ("scan", True, reverse)
    assert [value.name for value in stage.inputs.values()] == ["x"]


@pytest.mark.parametrize(
    "forward",
    [
        "x.flip(1).cumsum(1), x.flip(0).cumsum(1).flip(0)",
        "F.pad(x[:, :-1].cumprod(1), (1, 0)), F.pad(x[:, 1:].cumsum(1), (1, 0))",
        "F.pad(x[:, :-1].cumsum(1).exp(), (1, 0)), F.pad(x, (1, -1)).exp().cumsum(1)",
        "c = x.flip(1).cumsum(1)\nreturn c, c.flip(1)",
        "c = x.flip(1).cumsum(1)\nx.view(-1)[0].add_(1)\nreturn c.flip(1)",
    ],
)
def test_lookalikes_stay_plain_scans(forward):
    scans = [
        stage for stage in plan_of(problem_of(forward, "torch.rand(4, 9)")).tuned.stages if "monoid" in stage.parameters
    ]
    assert {(stage.parameters["exclusive"], stage.parameters["reverse"]) for stage in scans} == {(False, False)}


def test_indices_and_float64_stay_in_pytorch():
    stages, library = outline(problem_of("x.cumprod(1), *x.cummax(1), x.double().cumsum(1)", "torch.rand(4, 9)"))
    assert [stage for stage in stages if stage[0] == "scan"] == [("scan", "cumprod")]
    assert library == ["cummax", "to", "cumsum"]


@pytest.mark.slow
@settings(QUICK, max_examples=4)
@given(st.sampled_from(list(IDENTITIES)), st.lists(st.integers(3, 45), min_size=1, max_size=3), seeds, st.data())
def test_random_scans(device, name, shape, seed, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    steps = [f"{name}({dim})"]
    if data.draw(st.booleans()):
        pad = f"F.pad(x, {[0, 0] * (len(shape) - 1 - dim) + [1, 0]}, value={IDENTITIES[name]})"
        steps = data.draw(st.permutations([*steps, pad, f"narrow({dim}, 0, x.size({dim}) - 1)"]))
    flip = [f"flip({dim})"] * data.draw(st.booleans())
    lines = "".join(f"x = {'x.' * (step[0] != 'F')}{step}\n" for step in (*flip, *steps, *flip))
    inputs = f"torch.randn({shape}), torch.randn({[shape[0]] + [1] * (len(shape) - 1)})"
    single_scan(f"x = x * y.tanh()\n{lines}return x + y", inputs, device, any_configuration(seed), "x, y").agrees()
