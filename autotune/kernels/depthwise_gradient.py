"""The gradient of a depthwise convolution's weights, from images with their channels innermost."""

from collections.abc import Mapping
from typing import Any

from autotune.fusion.chain import epilogue_of
from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Config, Knob, Space, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage, StageBuilder
from autotune.fusion.windows import windows_of
from autotune.ir.graph import Op
from autotune.ir.pointwise import HALVES

VECS, RUNS = (1, 2, 4, 8), (2, 4, 7, 8, 14)
MOST_REGISTERS, LIKED_REGISTERS = 200, 112  # for sums and operands
BLOCK_CHANNELS = 96


def match(op: Op, around: Neighbourhood) -> Stage | None:
    given = op.arguments
    if op.function != "aten.convolution_backward.default" or list(given["output_mask"]) != [False, True, False]:
        return None
    dy, x, weight = (given[name] for name in ("grad_output", "input", "weight"))
    is_depthwise = weight.shape[:-2] == (given["groups"], 1) and isinstance(given["groups"], int)
    pick = around.sole_user(op) if is_depthwise and x.dtype in HALVES and not given["transposed"] else None
    views = [view for view in map(around.producer, (dy, x)) if view and around.is_transparent(view)]
    orders = [list(view.arguments["dims"]) for view in views if view.name == "permute"]
    if not pick or orders != [[0, 3, 1, 2]] * 2 or not (windows := windows_of(op, 2)) or 0 in (*x.shape, *dy.shape):
        return None
    stage, epilogue = StageBuilder("depthwise_gradient", around.graph), epilogue_of(pick, around, may_cast=True)
    for name, view in zip(("gradient", "x"), views, strict=True):
        stage.tensor(name, view.operands[0])
    parameters = {
        "down": windows[0],
        "across": windows[1],
        "channels": given["groups"],
        "sizes": tuple(map(stage.size, (x.shape[0], *x.shape[2:], *dy.shape[2:]))),
        "largest_width": around.graph.largest(dy.shape[3]),
        "epilogue": epilogue.function(stage, {"i": 4}, stored=True),
    }
    ops = around.in_order([*views, op, pick, *epilogue.ops])
    return stage.finish(ops, parameters, outputs=[epilogue.result], launches=2)


def space(stage: Stage, target: Target) -> Space:
    across, channels, width = (stage.parameters[name] for name in ("across", "channels", "largest_width"))

    def registers(vec: int, run: int) -> int:
        return int(vec * (across.kernel + (run + min(across.reach(run), run * across.kernel)) // 2 + run))

    def allows(knobs: Mapping[str, Any]) -> bool:
        fits = knobs["VEC"] in VECS and knobs["RUN"] > 0 and registers(knobs["VEC"], knobs["RUN"]) <= MOST_REGISTERS
        return fits and channels % knobs["VEC"] == 0 and variables(stage, knobs)["threads"] <= 512

    def cost(shape: tuple[int, int]) -> float:
        """Of a line of one channel, in FMAs. It is fitted to timings on Hopper."""
        vec, run = shape
        loads = run + across.reach(run)
        return float(ceil_div(width, run) * (run * across.kernel + 2.5 * loads + (loads + 40) / vec))

    shapes = [(vec, run) for vec in VECS for run in RUNS if channels % vec == 0]
    first, *others = sorted(shapes, key=lambda shape: (registers(*shape) > LIKED_REGISTERS, cost(shape)))
    knobs = Knob("VEC", VECS, first[0]), Knob("RUN", RUNS, first[1]), Knob("THREADS", (128, 256, 512), 256)
    return Space((Variant(knobs, allows, runners_up=tuple({"VEC": vec, "RUN": run} for vec, run in others[:2])),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    vec, threads, lines = int(config["VEC"]), int(config["THREADS"]), stage.parameters["down"].kernel
    packs = ceil_div(stage.parameters["channels"], vec)
    lanes = ceil_div(packs, ceil_div(packs, max(1, min(BLOCK_CHANNELS // vec, threads // lines))))
    teams = max(1, threads // (lanes * lines))
    return {**config, "lanes": lanes, "teams": teams, "threads": round_up(lanes * lines * teams, 32)}


FAMILY = Family(match, space, rank=9, variables=variables)
