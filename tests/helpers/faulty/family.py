"""A family that computes -x and misbehaves to order. `sandbox.py` installs it in a copy of the package.

faults.json in its folder of templates maps each knob to its values; FAULT names the misbehaviour.
"""

import json

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Knob, Space, Target, Variant
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.sizes import times
from autotune.kernels.families import TEMPLATES

FOLDER = TEMPLATES / "faulty"


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if op.name != "neg":
        return None
    stage = StageBuilder("faulty", around.graph)
    stage.tensor("x", op.arguments["self"])
    return stage.finish([op], {"count": stage.size(times(*op.result.shape)), "folder": str(FOLDER)})


def space(stage: Stage, target: Target) -> Space:
    knobs = json.loads((FOLDER / "faults.json").read_text())
    return Space((Variant(tuple(Knob(name, tuple(values), values[0]) for name, values in knobs.items())),))


FAMILY = Family(match, space, rank=0)
