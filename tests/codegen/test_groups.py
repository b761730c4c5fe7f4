"""A submission's stages in a row, which one native call launches."""

from unittest import mock

import pytest
import torch

from autotune.measure.gate.model import Gate
from autotune.measure.results import RejectedError
from tests.helpers.harness import Export, layouts_of, problem_of

LAYERS = "self.norm, self.other = nn.BatchNorm2d(4), nn.BatchNorm2d(4)"
NETWORK = problem_of(
    """\
y = F.max_pool2d(self.norm(x), 3, 1, 1)
z = F.avg_pool2d(self.other(y), 3, 1, 1)
return y, (z + y).flatten(1).cumsum(1)""",
    "torch.rand(2, 4, 6, 8)",
    LAYERS,
)


@pytest.fixture(scope="module")
def built(device):
    return Export(NETWORK, device)


@pytest.fixture
def export(built):
    built.namespace["GROUP"]._known.clear()
    return built.reset()


@torch.no_grad()
def launches_in_python(export, x):
    """Also compares the results and the running statistics with the model's."""
    kernel = export.kernel_class
    with mock.patch.object(kernel, "launch", autospec=True, side_effect=kernel.launch) as spy:
        results = export.ours(x)
    torch.testing.assert_close(results, export.model(x), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(export.ours.state_dict(), export.model.state_dict())
    return spy.call_count


def test_a_call_like_an_earlier_one_is_native_at_each_batch(export):
    [x] = export.inputs
    for batch in (x, torch.cat([x, -x, x])):
        assert launches_in_python(export, batch) == len(export.plan.tuned.stages) > 3
    for batch in (x.flip(0), torch.cat([-x, x, 2 * x])):
        assert launches_in_python(export, batch) == 0


def test_a_native_call_reads_the_present_weights_and_keeps_earlier_results(export):
    [x] = export.inputs
    with torch.no_grad():
        earlier = [export.ours(x) for _ in range(2)]
        export.ours.load_state_dict(export.model.state_dict())
        for model in (export.model, export.ours):
            model.other.weight = torch.nn.Parameter(torch.arange(4.0, device=x.device))
    assert launches_in_python(export, -x) == 0
    torch.testing.assert_close(*earlier, atol=0, rtol=0)


def test_other_layouts_go_stage_by_stage(export):
    [x] = export.inputs
    launches_in_python(export, x)
    assert all(launches_in_python(export, each) for each in layouts_of(x))
    assert launches_in_python(export, x) == 0


def test_a_weight_of_another_type_is_refused_after_native_calls(export):
    for _ in range(2):
        launches_in_python(export, *export.inputs)
    export.ours.other.weight.data = export.ours.other.weight.data.double()
    with pytest.raises(ValueError, match="float64"):
        export.ours(*export.inputs)


def test_a_native_call_has_no_silent_backward(export):
    results = [export.ours(*export.inputs) for _ in range(2)]
    with pytest.raises(RuntimeError, match="no backward"):
        results[1][1].sum().backward()


@pytest.mark.slow
@torch.no_grad()
def test_the_gate_rejects_a_table_that_leaves_a_launch_out(export):
    group = export.namespace["GROUP"]
    with mock.patch.object(group, "_launches", group._launches[:-1]):
        Gate(export.problem, export.ours, {}, 0)._own_inputs()
        with pytest.raises(RejectedError, match="groups launched natively"):
            Gate(export.problem, export.reset().ours, {}, 0)._native_calls(export.inputs)


def test_a_norm_that_is_called_twice_parts_a_group(device):
    forward = "x = self.norm(F.max_pool2d(self.norm(x), 3, 1, 1).cumsum(3))\nreturn F.max_pool2d(x, 2).cumsum(2)"
    export = Export(problem_of(forward, "torch.rand(2, 4, 6, 8)", LAYERS), device)
    assert all(launches_in_python(export, *export.inputs) for _ in range(2))
