"""Long graphs are covered with work in proportion to their length, and their stages are still right."""

import pytest

from autotune.fusion import region
from autotune.fusion.cover import cover
from autotune.ir.loops import layouts
from autotune.kernels.families import families
from tests.helpers.harness import Export, outline, plan_of, problem_of

pytestmark = pytest.mark.slow

RESHAPES = "h = (h.reshape(-1, 3, 10).mT.reshape(-1, 30) + 0.1).relu().reshape(-1, 2, 15).mT.reshape(-1, 30)"
STEPS = {
    "a chain": "h = h.sin()",
    "a recurrence": "h = 0.9 * h + x[:, t]",
    "statistics of one input": "h = h.softmax(1) * x[:, t].sum(1, keepdim=True)",
}


def loop(step, count):
    return problem_of(f"h = x[:, 0]\nfor t in range({count}):\n    {step}\nreturn h", f"torch.randn(1, {count}, 30)")


@pytest.mark.parametrize("step", STEPS)
def test_each_operation_is_lowered_a_few_times(monkeypatch, step):
    graph, lowered, lower = plan_of(loop(STEPS[step], 100)).tuned.graph, [], region.lower
    monkeypatch.setattr(region, "lower", lambda ops: lowered.extend(ops) or lower(ops))
    stages = cover(graph, families()).stages
    assert len(stages) <= len(graph.ops) // 10 and len(lowered) <= 40 * len(graph.ops)


def test_reshapes_that_do_not_cancel_are_cut_into_stages_of_bounded_length(device):
    export = Export(loop(RESHAPES, 10), device, family="pointwise")
    assert all(len(candidate.body) < 10_000 for candidate in export.candidates)
    export.agrees()


def test_a_region_that_grew_in_batches_is_right(device):
    Export(loop(STEPS["a recurrence"], 80), device, family="pointwise").agrees()


def test_a_region_ends_where_python_would_run_out_of_stack(monkeypatch, device):
    monkeypatch.setattr("sys.setrecursionlimit", lambda limit: None)  # Python 3.12 has a limit that it does not move
    export = Export(loop(STEPS["a chain"], 400), device, family="pointwise")
    assert len(export.plan.tuned.stages) > 1
    export.agrees()


def test_a_product_leaves_reshapes_that_do_not_cancel_to_later_stages():
    forward = f"h = x @ x[:1].expand(30, 30)\nfor _ in range(8):\n    {RESHAPES}\nreturn h"
    stages, library = outline(problem_of(forward, "torch.randn(2, 30)"))
    assert (stages[0][0], library) == ("matmul", [])


def test_a_loop_over_the_rows_of_a_tensor_lowers_only_the_rows_that_a_stage_reads(monkeypatch):
    forward = "h = [x[:, 0]]\nfor row in x.unbind(1):\n    h.append(0.9 * h[-1] + row)\nreturn torch.stack(h)"
    graph, rows, sliced = plan_of(problem_of(forward, "torch.randn(1, 200, 8)")).tuned.graph, [], layouts.sliced
    monkeypatch.setattr(layouts, "sliced", lambda *where: rows.append(where) or sliced(*where))
    assert cover(graph, families()).stages and len(rows) <= 40 * 200
