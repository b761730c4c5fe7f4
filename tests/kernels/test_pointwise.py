import math

import pytest
import torch

from tests.helpers.harness import Export, problem_of
from tests.helpers.operations import ACTIVATIONS, EXPRESSIONS, every_operation

SPECIAL = [0.0, 0.5, 1.0, -1.0, 3.0, -3.0, 25.0, -25.0, 95.0, -110.0, 1e-6, math.nan, math.inf, -math.inf]


@pytest.mark.slow
def test_every_operation_agrees_with_pytorch_on_ordinary_and_special_values(device):
    export = Export(every_operation(), device, family="pointwise", VEC=1, UNROLL=1)
    assert len(export.plan.stages) == 1
    x, y, pick = export.inputs
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2)
    x[0, :, : len(pairs)], y[0, :, : len(pairs)] = pairs.T
    with torch.no_grad():
        got, wanted = export.run(x, y, pick), export.model(x, y, pick)
    close = torch.isclose(got, wanted, rtol=2e-5, atol=2e-6, equal_nan=True)
    # PyTorch's own CPU kernels leave its GPU kernels for GELU at infinity.
    if device == "cpu":
        close[:, ACTIVATIONS.index("GELU()")] |= x[:, 0].isinf()
    misses = {
        text: x[:, row][~close[:, row]][:3].tolist() for row, text in enumerate(EXPRESSIONS) if not close[:, row].all()
    }
    assert misses == {}


@pytest.mark.parametrize(
    "knobs", [{"VEC": 4, "UNROLL": 2, "THREADS": 64}, {"VEC": 2, "UNROLL": 8, "THREADS": 128}], ids=str
)
def test_operands_broadcast_along_any_dimensions(device, knobs):
    layers = (
        "self.a, self.b, self.act = nn.Parameter(torch.randn(5, 1, 1)), nn.Parameter(torch.randn(7, 11)), nn.PReLU(5)"
    )
    layers += "; nn.init.normal_(self.act.weight)"
    inputs = "torch.randn(6, 5, 7, 11), torch.randn(6, 1, 7, 1), torch.rand(6, 1, 1, 11) > 0.5, torch.tensor(1.5), 0.25"
    forward = "self.act(x * self.a.exp() + self.b - y).masked_fill(mask, 2) * scale + shift"
    export = Export(
        problem_of(forward, inputs, layers, "x, y, mask, scale, shift"), device, family="pointwise", **knobs
    )
    assert len(export.plan.stages) == 1
    export.agrees()
    export.agrees(*(value[:1] for value in export.inputs[:3]), *export.inputs[3:])
    with pytest.raises(ValueError, match="shift = 0.25, not 0.5"):
        export.ours(*export.inputs[:4], 0.5)


def test_a_0d_integer_takes_the_type_of_the_tensor_beside_it(device):
    inputs = "torch.randint(-100, 100, (4, 9), dtype=torch.int8), torch.tensor(300)"
    problem = problem_of("x < limit, torch.maximum(x, limit), x / limit", inputs, parameters="x, limit")
    Export(problem, device, family="pointwise").agrees()


def test_a_mask_can_be_the_result(device):
    Export(problem_of("(x > 0) & (x < 1)", "torch.randn(3, 1500)"), device, family="pointwise").agrees()


def test_a_write_through_a_view_is_seen_by_later_stages(device):
    forward = (
        "y = x + 1\nbefore = y * 2\ny[:, :2].zero_()\nx.mul_(3)\nreturn {'sum': before + y + x, 'rest': (y, None)}"
    )
    export = Export(problem_of(forward, "torch.randn(3, 5)"), device, family="pointwise", library="mul")
    original = export.inputs[0].clone()
    export.agrees()
    torch.testing.assert_close(export.inputs[0], original * 3)
