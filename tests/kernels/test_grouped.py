from dataclasses import replace

import pytest
import torch

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.harness import Export, problem_of, stage_of


def grouped_problem(image, groups, group_out, kernel=(3, 3), settings="padding=1", after="y", dtype="bfloat16"):
    columns, depth = groups * group_out, image[-1] // groups
    weights = f"self.w = nn.Parameter(torch.randn({columns}, *{kernel}, {depth}) / {depth})"
    operands = "x.permute(0, 3, 1, 2), self.w.permute(0, 3, 1, 2), self.b"
    forward = f"y = F.conv2d({operands}, groups={groups}, {settings}).permute(0, 2, 3, 1)\nreturn {after}"
    layers = f"{weights}; self.b = nn.Parameter(torch.randn({columns}))"
    return replace(problem_of(forward, f"torch.randn{image}", layers), dtype=dtype)


RESNEXT = grouped_problem((3, 7, 7, 16), 4, 4, after="(y * self.b + x).relu()")
CASES = {
    "groups that share a pack": (RESNEXT, (16, 2, 2)),
    "pairs of channels": (grouped_problem((2, 4, 35, 16), 8, 2, (2, 3), "padding=(3, 0)", dtype="float16"), (8, 4, 1)),
    "an odd number of packs": (grouped_problem((3, 9, 6, 72), 3, 24, settings="stride=2, padding=1"), (72, 2, 1)),
    "a part of a group": (grouped_problem((2, 8, 9, 32), 2, 32, (3, 2), "stride=(3, 1), dilation=(2, 3)"), (16, 2, 4)),
}


def export_of(name, device):
    problem, (columns, warps, m_tiles) = CASES[name]
    export = Export(problem, device, family="grouped", COLUMNS=columns, WARPS=warps, M_TILES=m_tiles)
    assert [stage.template for stage in export.plan.tuned.stages] == ["grouped"]
    return export


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_it_agrees_and_keeps_a_nan_in_its_group(device, name):
    export = export_of(name, device)
    [x] = export.inputs
    x[1, 3, 3, 5] = torch.nan
    for each in (x, torch.cat([x, x.flip(1)])):
        with torch.backends.cudnn.flags(enabled=False):  # it merges narrow groups, and so spreads the NaN
            wanted = export.model(each)
        torch.testing.assert_close(export.run(each), wanted, atol=3e-2, rtol=2e-2, equal_nan=True)


@pytest.mark.parametrize("width", [4, 24, 64, 232])
def test_every_usual_width_has_a_default(width):
    stage = stage_of(grouped_problem((64, 28, 28, 4 * width), 4, width, settings="stride=2, padding=1"), "grouped")
    assert space_of(stage, Target(99 << 10, 86)).defaults()
    assert not space_of(stage, Target(64 << 10, 75)).defaults()
