"""A `cat` that its producers write in place."""

import pytest
import torch

from autotune.codegen.program import Program
from autotune.codegen.schedule import scheduled
from autotune.codegen.submission import submission_text
from autotune.measure.results import RejectedError
from tests.helpers.harness import Export, nearest, outline, passes_the_audit, plan_of, problem_of

FIRE = problem_of(
    "torch.cat([self.a(x).relu(), self.b(x).relu()], 1)",
    "torch.randn(3, 4, 5, 7)",
    "self.a, self.b = nn.Conv2d(4, 8, 1), nn.Conv2d(4, 16, 3, padding=1)",
)
DENSE_LAYERS = (
    "self.layers = nn.ModuleList(nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), nn.Conv2d(c, 4, 1), nn.Dropout(0.0)) "
    "for c in (4, 8))"
)
GROWING = {
    "of all pieces": "pieces = [x]\nfor f in self.layers: pieces.append(f(x)); x = torch.cat(pieces, 1)\nreturn x",
    "of the last": "for f in self.layers: x = torch.cat([x, f(x)], 1)\nreturn x",
}


def dense_block(forward):
    return problem_of(forward, "torch.randn(3, 4, 2, 6)", DENSE_LAYERS)


def has_cat(problem):
    return any("cat" in stage for stage in outline(problem)[0])


def test_both_convolution_kernels_write_their_channels(device):
    variants = iter(["single", "fma"])
    export = Export(FIRE, device, lambda stage: nearest(stage, {"VARIANT": next(variants)}), family="conv")
    assert outline(FIRE)[0] == [("conv", "conv2d", "relu", "write_channels")] * 2
    export.agrees()
    export.agrees(export.inputs[0][:1])
    passes_the_audit(export)


@pytest.mark.slow
def test_the_gate_rejects_a_write_to_another_pieces_channels(device):
    export = Export(FIRE, device, family="conv", VARIANT="fma")
    assert "args.out + (280) + image" in export.text
    exec(export.text.replace("args.out + (280) + image", "args.out + image"), export.namespace)
    with pytest.raises(RejectedError, match="channels of a joined tensor that are not its own"):
        passes_the_audit(export)


@pytest.mark.parametrize("spelling", GROWING)
def test_a_cat_that_extends_another_shares_its_tensor(spelling):
    stages, library = outline(dense_block(GROWING[spelling]))
    assert not has_cat(dense_block(GROWING[spelling]))
    assert [stage[0] for stage in stages if "write_channels" in stage] == ["conv", "pointwise", "conv"]
    assert library == []


@pytest.mark.slow
def test_any_stage_of_a_dense_block_can_be_left_to_pytorch(device):
    export = Export(dense_block(GROWING["of all pieces"]), device)
    export.agrees()
    passes_the_audit(export)
    configs = export.program.configs
    for left_out in (None, *configs):
        kept = {name: config for name, config in configs.items() if name != left_out}
        exec(submission_text(Program.of(export.plan, kept, device)), namespace := {})
        ours = export.problem.construct(namespace["ModelNew"], 0)
        for x in (export.inputs[0], -export.inputs[0]):  # the second call is native
            result = ours(x)
            torch.testing.assert_close(result, export.problem.model()(x), atol=1e-4, rtol=1e-4)
            with pytest.raises(RuntimeError, match="no backward"):
                result.sum().backward()


def test_a_dense_block_is_one_group():
    cover = plan_of(dense_block(GROWING["of the last"])).tuned
    group, alias = scheduled(cover, {stage.key for stage in cover.stages})
    assert (group.stages, alias.name) == (cover.stages, "alias")


@pytest.mark.parametrize(
    "forward",
    [
        "y = self.a(x)\nreturn torch.cat([y, y], 1)",
        "torch.cat([self.a(x), self.a(x)], 2)",
        "torch.cat([self.a(x), x, x, x], 1)",  # mostly copies
        "torch.cat([self.b(x), self.b(x)], 1)",  # the second would start inside a sector
    ],
)
def test_a_cat_stays_where_its_producers_cannot_write_it(forward):
    assert has_cat(
        problem_of(forward, "torch.randn(2, 8, 3, 3)", "self.a, self.b = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 3, 1)")
    )


def test_results_share_no_memory():
    forward = "y = torch.cat([self.a(x), self.a(x)], 1)\nreturn y, torch.cat([y, self.a(x)], 1)"
    assert has_cat(problem_of(forward, "torch.randn(2, 8, 3, 3)", "self.a = nn.Conv2d(8, 8, 1)"))
