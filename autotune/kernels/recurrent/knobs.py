"""The knobs of a recurrent layer, and their defaults."""

import itertools
from collections.abc import Mapping
from typing import Any

from autotune.fusion.space import SMS, Config, Knob, Space, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage
from autotune.ir.pointwise import HALVES

KNOBS: dict[str, tuple[Any, ...]] = {"CLUSTER": (1, 2, 4, 8, 16), "TILES": (1, 2), "INPUTS": ("projected", "fused")}
TF32 = ("tf32_even", "tf32_away")
GROUP = 8  # sequences a cluster


class _Layout:
    """How a configuration spreads a layer over a cluster, as templates/recurrent/operands.cuh does."""

    def __init__(self, stage: Stage, knobs: Mapping[str, Any]) -> None:
        given = stage.parameters
        self.layers: int = given["layers"]
        self.directions: int = given["directions"]
        self.cluster: int = knobs["CLUSTER"]
        self.tiles: int = knobs["TILES"]
        self.is_fused: bool = knobs["INPUTS"] == "fused"
        self.is_scaled: bool = knobs["ARITHMETIC"] in TF32 and given["cell"] != "Elman<false>"
        self.planes: int = 1 if self.is_scaled or stage.dtype in HALVES else 2
        self.groups = ceil_div(given["largest_batch"], GROUP)
        self.depth: int = round_up(given["hidden"], 32)
        self.cells: int = self.tiles * (4 if given["cell"].startswith("Elman") else 1)  # of a lane
        self.warps: int = ceil_div(given["hidden"], 4 * self.cells * self.cluster)
        self.has_idle_blocks: bool = 4 * self.cells * self.cluster >= 2 * given["hidden"]
        self.together: int = self.layers if self.is_fused and self.directions == 1 else 1

    @property
    def registers(self) -> int:
        below = self.directions * self.is_fused * self.depth * self.planes
        weights = self.tiles * (self.depth * self.planes + below) // 4
        return (
            weights + 4 * ceil_div(below, 32 * self.warps) * (self.together > 1) + 36 + 10 * self.tiles + 4 * self.cells
        )

    @property
    def spilled(self) -> int:
        """The registers that a thread lacks."""
        return max(0, self.registers - min(255, 512 // ceil_div(self.warps, 4) // 8 * 8))

    @property
    def is_last_resort(self) -> bool:
        """Whether it is the widest layout, and at most the low plane of its weights spills, into L1."""
        is_widest = self.cluster == KNOBS["CLUSTER"][-1] and self.tiles == 1 and not self.is_fused
        return is_widest and self.spilled <= (self.planes - 1) * self.depth // 4 and self.warps <= 8

    @property
    def cycles(self) -> float:
        """An estimate for one step of all layers."""
        turns, steps = ceil_div(self.warps, 4), self.depth // 16
        product = steps * max(7 * turns * self.tiles * (2 * self.planes - 1), 2 * self.warps * self.planes)
        in_flight = 40 if self.cluster == 1 else 250 + 4 * self.cluster
        step = (
            product + 200 + 40 * turns * self.tiles + max(in_flight, self.is_fused * (self.directions * product + 100))
        )
        at_once = SMS // self.cluster - (self.cluster > 4)  # clusters do not span GPCs
        waves = ceil_div(self.groups * self.directions * self.together, at_once)
        projection = self.groups * self.directions**2 * self.cluster * product / SMS * 3 + 30
        return step * waves * self.layers / self.together + projection * (1 if self.is_fused else self.layers)


def space(stage: Stage, target: Target) -> Space:
    rounded = TF32 * (target.reference_arithmetic in TF32)
    arithmetics = (stage.dtype,) if stage.dtype in HALVES else (*rounded, *["split_bf16"] * target.split)

    def allows(knobs: Mapping[str, Any]) -> bool:
        layout = _Layout(stage, knobs)
        return (
            target.capability >= 80
            and knobs["ARITHMETIC"] in arithmetics
            and all(knobs[name] in values for name, values in KNOBS.items())
            and layout.cluster <= target.largest_cluster
            and (not layout.spilled or layout.is_last_resort)
            and (layout.layers > 1 or not layout.is_fused)
            and (layout.cluster == 1 or not layout.has_idle_blocks)
        )

    values = (stage.dtype,) if stage.dtype in HALVES else ("split_bf16", *TF32)
    arithmetic = Knob(
        "ARITHMETIC", values, target.reference_arithmetic if rounded and stage.dtype not in HALVES else values[0]
    )
    points = [dict(zip(KNOBS, point, strict=True)) for point in itertools.product(*KNOBS.values())]
    allowed = filter(allows, ({"ARITHMETIC": arithmetic.default, **point} for point in points))
    default, *others = sorted(allowed, key=lambda knobs: _Layout(stage, knobs).cycles) or points[:1]
    knobs = (arithmetic, *(Knob(name, values, default[name]) for name, values in KNOBS.items()))
    return Space((Variant(knobs, allows, runners_up=tuple(others[:2])),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    return {**config, "warps": _Layout(stage, config).warps}


def launches(stage: Stage, config: Config) -> int:
    layout = _Layout(stage, config)
    projections = 1 if layout.is_fused else layout.layers
    return (layout.is_scaled or layout.is_fused) + projections + layout.layers // layout.together
