"""The knobs of a recurrent layer, and their defaults."""

import itertools
from collections.abc import Mapping
from typing import Any

from autotune.fusion.space import SMS, Config, Knob, Space, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage
from autotune.ir.pointwise import HALVES

KNOBS: dict[str, tuple[Any, ...]] = {
    "GROUP": (1, 2, 3, 4, 5, 6, 8),
    "CLUSTER": (1, 2, 4, 8, 16),
    "TILES": (1, 2),
    "INPUTS": ("projected", "fused"),
}
TIES = ("tf32_even", "tf32_away")


class _Layout:
    """How a configuration spreads a layer over a cluster, as templates/recurrent/operands.cuh does."""

    def __init__(self, stage: Stage, knobs: Mapping[str, Any]) -> None:
        given, arithmetic = stage.parameters, knobs["ARITHMETIC"]
        self.layers: int = given["layers"]
        self.directions: int = given["directions"]
        self.group: int = knobs["GROUP"]
        self.cluster: int = knobs["CLUSTER"]
        self.tiles: int = knobs["TILES"]
        self.is_fused: bool = knobs["INPUTS"] == "fused"
        self.is_scaled: bool = arithmetic.startswith("tf32") and given["cell"] != "Elman<false>"
        self.input_planes: int = 1 if self.is_scaled or stage.dtype in HALVES else 2
        self.state_planes: int = 2 if arithmetic == "tf32_inputs" else self.input_planes
        self.can_fuse: bool = self.layers > 1 and (self.is_scaled or arithmetic != "tf32_inputs")
        self.groups: int = ceil_div(given["largest_batch"], self.group)
        self.depth: int = round_up(given["hidden"], 32)
        self.cells: int = self.tiles * (4 if given["cell"].startswith("Elman") else 1)  # of a lane
        self.warps: int = ceil_div(round_up(ceil_div(given["hidden"], self.cluster), 8), 4 * self.cells)
        self.has_idle_blocks: bool = self.cluster > 1 and 2 * self.cells * self.warps * self.cluster >= given["hidden"]
        self.together: int = self.layers if self.is_fused and self.directions == 1 else 1

    @property
    def spilled(self) -> int:
        """The registers that a thread lacks."""
        planes = self.state_planes + self.is_fused * self.directions * self.input_planes
        wanted = self.tiles * (planes * self.depth // 4 + 10) + 4 * self.cells + 40
        return max(0, wanted - min(255, 512 // ceil_div(self.warps, 4) // 8 * 8))

    @property
    def is_last_resort(self) -> bool:
        """Whether it is the widest layout, and at most the low plane of its weights spills, into L1."""
        is_widest = self.cluster == KNOBS["CLUSTER"][-1] and self.tiles == 1 and not self.is_fused
        return is_widest and self.spilled <= (self.state_planes - 1) * self.depth // 4 and self.warps <= 8

    @property
    def cycles(self) -> float:
        """An estimate for one step of all layers, from an H100."""
        turns = ceil_div(self.warps, 4) * self.tiles

        def product(planes: int) -> int:
            """The tensor cores or shared memory bound it."""
            return self.depth // 16 * max(7 * turns * (2 * planes - 1), 2 * self.warps * planes)

        in_flight = (self.cluster > 1) * (300 + self.state_planes * self.group * self.depth // 6)
        inputs = self.directions * product(self.input_planes)
        step = (
            product(self.state_planes) + 300 + 20 * self.cells * turns + max(in_flight, self.is_fused * (inputs + 150))
        )
        at_once = SMS // self.cluster - (self.cluster > 4)  # a cluster does not span GPCs
        waves = ceil_div(self.groups * self.directions * self.together, at_once)
        projection = self.groups * self.group * self.directions * self.cluster * inputs / SMS / 2 + 30
        return step * waves * self.layers / self.together + projection * (1 if self.is_fused else self.layers)


def space(stage: Stage, target: Target) -> Space:
    reference, batch = target.reference_arithmetic, max(1, stage.parameters["largest_batch"])
    rounding = TIES if reference in TIES else [reference] * (reference == "tf32_inputs")
    arithmetics = (stage.dtype,) if stage.dtype in HALVES else (*rounding, *["split_bf16"] * target.split)

    def allows(knobs: Mapping[str, Any]) -> bool:
        if knobs["ARITHMETIC"] not in arithmetics or any(knobs[name] not in values for name, values in KNOBS.items()):
            return False
        layout = _Layout(stage, knobs)
        return (
            target.capability >= 80
            and layout.cluster <= target.largest_cluster
            and (not layout.spilled or layout.is_last_resort)
            and (layout.can_fuse or not layout.is_fused)
            and not layout.has_idle_blocks
            and layout.group <= round_up(batch, 2)
        )

    values = (stage.dtype,) if stage.dtype in HALVES else ("split_bf16", "tf32_inputs", *TIES)
    arithmetic = Knob("ARITHMETIC", values, reference if reference in values else values[0])
    points = [dict(zip(KNOBS, point, strict=True)) for point in itertools.product(*KNOBS.values())]
    allowed = filter(allows, ({"ARITHMETIC": arithmetic.default, **point} for point in points))
    ranked = sorted(allowed, key=lambda knobs: _Layout(stage, knobs).cycles) or points[:1]
    # The estimate is surest about GROUP, so the runners-up differ in something else.
    best_of_each = {(each["CLUSTER"], each["TILES"], each["INPUTS"]): each for each in reversed(ranked)}
    default, *others = filter(list(best_of_each.values()).__contains__, ranked)
    knobs = (arithmetic, *(Knob(name, values, default[name]) for name, values in KNOBS.items()))
    return Space((Variant(knobs, allows, runners_up=tuple(others[:2])),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    return {**config, "warps": _Layout(stage, config).warps}


def launches(stage: Stage, config: Config) -> int:
    layout = _Layout(stage, config)
    projections = 1 if layout.is_fused else layout.layers
    return (layout.is_scaled or layout.is_fused) + projections + layout.layers // layout.together
