"""The few largest or smallest elements of short rows, as a mixture of experts routes by them."""

from autotune.fusion.chain import prologue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import FLAT
from autotune.fusion.sliding import work_before
from autotune.fusion.space import Knob, Space, Target, Variant, at_most
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.pointwise import FLOATS
from autotune.ir.sizes import times

TEAMS, MOST_HELD, MOST_TAKEN = (1, 2, 4, 8, 16, 32), 32, 64


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if op.function != "aten.topk.default":
        return None
    x, k = op.arguments["self"], op.arguments["k"]
    # Unsorted, PyTorch's order is its own, and so nothing to check against.
    if x.dtype not in FLOATS or not x.shape or (op.arguments["dim"] + 1) % len(x.shape) or not op.arguments["sorted"]:
        return None
    *rows, length = x.shape
    if not (isinstance(k, int) and isinstance(length, int) and 0 < k <= MOST_TAKEN and length <= MOST_HELD * TEAMS[-1]):
        return None
    _, *picks = around.inseparable(op)
    used = [pick for pick in picks if pick.name == "getitem" and around.users(pick.result)]
    if not used or None in around.users(op.result) or len({pick.arguments["1"] for pick in used}) < len(used):
        return None

    stage, prologue = StageBuilder("topk", around.graph), prologue_of(x, around, work_before(op, x, around))
    parameters = {
        "prologue": prologue.function(stage, {FLAT: len(x.shape)}),
        "rows": stage.size(times(*rows)),
        "length": length,
        "k": k,
        "largest": bool(op.arguments["largest"]),
        "results": [("value", "index")[pick.arguments["1"]] for pick in used],
    }
    return stage.finish([*prologue.ops, op, *picks], parameters, outputs=[pick.result for pick in used])


def space(stage: Stage, target: Target) -> Space:
    length = stage.parameters["length"]
    teams = tuple(team for team in TEAMS if length <= MOST_HELD * team and team < 2 * length)
    knobs = (Knob("TEAM", teams, at_most(length / 4, teams)), Knob("THREADS", (64, 128, 256), 128))
    return Space((Variant(knobs, lambda config: config["TEAM"] in TEAMS and int(config["THREADS"]) % 32 == 0),))


FAMILY = Family(match, space, rank=35)
