"""The knobs of a product in float16 or bfloat16, and their defaults."""

from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from autotune.fusion.space import SMS, Config, Knob, Space, Target, Variant, at_most, ceil_div
from autotune.fusion.stage import Stage
from autotune.kernels.matmul.float_knobs import (
    BARRIER_BYTES,
    GROUPS,
    L2_BYTES,
    ROW_BYTES,
    SPLITS,
    STAGES,
    launches_on,
)

TILE_K, TILE_NS, STAGED_BOX_BYTES = 64, (64, 128, 192, 256), 16 * 128
# Bytes a cycle on an H100. Only the defaults assume them.
INTO_AN_SM, OUT_OF_AN_SM, FROM_MEMORY = 44, 24, 1700
LAUNCH_CYCLES = 5000


class Tiling(NamedTuple):
    warpgroups: int
    m_tiles: int
    columns: int
    split: int

    @staticmethod
    def of(knobs: Mapping[str, Any]) -> "Tiling":
        return Tiling(knobs["WARPGROUPS"], knobs["M_TILES"], knobs["TILE_N"], knobs["SPLIT"])

    @property
    def knobs(self) -> dict[str, int]:
        return dict(zip(("WARPGROUPS", "M_TILES", "TILE_N", "SPLIT"), self, strict=True))

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups * self.m_tiles

    @property
    def k_tile_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    def boxes(self, stages: int, shared_bytes: int) -> int:
        """How many of its boxes of results a warp can stage beside the ring. They take turns evenly."""
        room = (shared_bytes - BARRIER_BYTES - stages * self.k_tile_bytes) // (4 * self.warpgroups * STAGED_BOX_BYTES)
        all_boxes = self.m_tiles * self.columns // 64
        return max((count for count in range(1, room + 1) if all_boxes % count == 0), default=0)


class _Workload:
    """A stage at its largest sizes."""

    def __init__(self, stage: Stage) -> None:
        left, right, largest = (stage.parameters[name] for name in ("left", "right", "largest"))
        self.batches: int = largest["batches"]
        self.rows: int = left["largest_rows"]
        self.columns: int = right["largest_rows"]
        self.k_tiles: int = ceil_div(largest["depth"], TILE_K)
        self.is_dense = not stage.parameters["permuted"]
        self.may_stage = self.is_dense and (self.columns % 8 == 0 or not right["rows"].isdigit())
        self.outputs: int = self.batches * self.rows * self.columns
        lines = sum(side["largest_rows"] * (self.batches if side["is_batched"] else 1) for side in (left, right))
        self.bytes: int = 2 * (lines * largest["depth"] + self.outputs)

    def tiles(self, tiling: Tiling) -> int:
        return self.batches * ceil_div(self.rows, tiling.rows) * ceil_div(self.columns, tiling.columns)

    def suits(self, tiling: Tiling) -> bool:
        return (
            tiling.m_tiles * tiling.columns <= 256
            and (tiling.columns < 2 * self.columns or tiling.columns == TILE_NS[0])
            and (tiling.m_tiles == 1 or tiling.rows < 2 * self.rows)
            and (tiling.split == 1 or tiling.split <= min(self.k_tiles, 8 * SMS / self.tiles(tiling)))
        )

    def cycles(self, tiling: Tiling) -> float:
        """A tiling's time: a k-tile waits for the tensor cores or L2, and the whole for the blocks or for memory."""
        rows, columns = min(tiling.rows, self.rows), min(tiling.columns, self.columns)
        k_tile = max(tiling.rows * tiling.columns / 32, (rows + columns) * ROW_BYTES / INTO_AN_SM)
        k_tile += 30 * (3 - tiling.warpgroups)
        ending = 500 + rows * columns * (2 if tiling.split == 1 else 4) / OUT_OF_AN_SM
        waves = ceil_div(self.tiles(tiling) * tiling.split, SMS)
        blocks = waves * (k_tile * ceil_div(self.k_tiles, tiling.split) + ending)
        adding = (LAUNCH_CYCLES + 4 * tiling.split * self.outputs / FROM_MEMORY) * (tiling.split > 1)
        return max(blocks, self.bytes / FROM_MEMORY) + blocks / 10 + adding


def space(stage: Stage, target: Target) -> Space:
    work = _Workload(stage)

    def fits(knobs: Mapping[str, Any]) -> bool:
        tiling = Tiling.of(knobs)
        can_stage = work.is_dense and tiling.split == 1 and tiling.boxes(knobs["STAGES"], target.shared_bytes) > 0
        return (
            work.suits(tiling)
            and launches_on(knobs, target)
            and (knobs.get("CLUSTER", 1) == 1 or work.rows > tiling.rows)
            and (knobs["STORES"] != "staged" or can_stage)
        )

    def variant(engine: str, tile_ns: tuple[int, ...]) -> Variant:
        is_wgmma = engine == "wgmma"
        stores = (*["staged"] * (is_wgmma and work.may_stage), "kept", "evicted")

        def suggested(tiling: Tiling) -> dict[str, Any]:
            is_staged = "staged" in stores and tiling.split == 1
            staging = 2 * 4 * tiling.warpgroups * STAGED_BOX_BYTES * is_staged
            tiles_in_l2 = L2_BYTES / 3 / (tiling.columns * work.k_tiles * ROW_BYTES)
            is_paired = work.k_tiles >= 8 and (work.rows >= 2048 or ceil_div(work.rows, tiling.rows) % 2 == 0)
            return tiling.knobs | {
                "STAGES": at_most((target.shared_bytes - BARRIER_BYTES - staging) / tiling.k_tile_bytes, STAGES),
                "GROUP": at_most(max(8, tiles_in_l2), GROUPS),
                "STORES": "staged" if is_staged else "evicted" if work.outputs > L2_BYTES else "kept",
                **({"CLUSTER": 1 + is_paired} if is_wgmma else {}),
            }

        values = {"WARPGROUPS": (2, 1), "M_TILES": (1, 2), "TILE_N": tile_ns, "SPLIT": SPLITS}
        tilings = sorted(filter(work.suits, map(Tiling._make, product(*values.values()))), key=work.cycles)
        first, *others = (each for each in map(suggested, tilings) if fits({"VARIANT": engine, **each}))
        choices = values | {
            "WARPGROUPS": (1, 2),
            "STAGES": STAGES,
            "GROUP": GROUPS,
            "STORES": stores,
            "CLUSTER": (1, 2),
        }
        knobs = (
            Knob("VARIANT", (engine,), engine),
            Knob("ARITHMETIC", (stage.dtype,), stage.dtype),
            *(Knob(name, choices[name], default) for name, default in first.items()),
        )
        return Variant(knobs, fits, runners_up=({"CLUSTER": 3 - first["CLUSTER"]}, *others[:1]) if is_wgmma else ())

    if target.capability < 80:
        return Space((Variant((Knob("VARIANT", ("mma",), "mma"),), lambda knobs: False),))
    mma = variant("mma", TILE_NS[:2])
    return Space((variant("wgmma", TILE_NS), mma) if target.capability == 90 else (mma,))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    # Only wgmma stages its results, and all GPUs that have it have the same shared memory.
    boxes = Tiling.of(config).boxes(int(config["STAGES"]), Target.shared_bytes)
    implied = {"CLUSTER": 1, "STREAMED": "left", "ENGINE": config["VARIANT"], "half": True, "in_place": False}
    return {**implied, **config, "a": stage.parameters["left"], "b": stage.parameters["right"], "boxes": boxes}
