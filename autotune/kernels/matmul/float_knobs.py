"""The knobs of a product in float32, and their defaults."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from autotune.fusion.space import SMS, Config, Knob, Space, Target, Variant, at_most, ceil_div
from autotune.fusion.stage import Stage
from autotune.kernels.matmul import unpacked
from autotune.kernels.matmul.operand import SIDES, Operand

TF32 = ("tf32_even", "tf32_away")
TILE_NS, STAGES = (16, 32, 64, 128, 192, 256), (2, 3, 4, 5, 6, 8)
SPLITS, GROUPS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128), (1, 4, 8, 16, 128)
TILE_K, ROW_BYTES, BARRIER_BYTES = 32, 128, 1024
L2_BYTES = 50 << 20  # only the defaults assume it
SHORT_SUM = 12  # k-tiles
LONGEST_RUN = 1024  # terms over which the tensor cores' drift stays well under the error of splitting


class _Workload:
    """A stage at its largest sizes."""

    def __init__(self, stage: Stage) -> None:
        self._sides: list[Operand] = [stage.parameters[side] for side in SIDES]
        self.batches: int = stage.parameters["largest"]["batches"]
        self.k_tiles: int = ceil_div(stage.parameters["largest"]["depth"], TILE_K)
        self.longest_sum = self.k_tiles * TILE_K if stage.parameters["depth"].isdigit() else math.inf
        self.output_bytes = 4 * self.batches * math.prod(side["largest_rows"] for side in self._sides)
        self.larger = max(self._sides, key=lambda side: (self.rows(side), side["strides"] is not None))["field"]

    def operands(self, streamed: object) -> list[Operand]:
        """The operands A, which is streamed, and B."""
        return self._sides if streamed == "left" else self._sides[::-1]

    def rows(self, operand: Operand) -> int:
        return operand["largest_rows"] * (self.batches if operand["is_batched"] else 1)

    def suits_encoding_in_place(self, streamed: str) -> bool:
        """Whether TMA can fetch both operands, and few tiles of A meet each k-tile of B."""
        a, b = self.operands(streamed)
        is_little_used = a["largest_rows"] * self.batches * b["largest_rows"] <= 2048 * self.rows(b)
        return bool(a["strides"] and b["strides"] and b["along_k"] and is_little_used and self.rows(a) >= self.rows(b))

    def tiles(self, streamed: object, m_tiles: int, tile_n: int, warpgroups: int = 2) -> int:
        a, b = self.operands(streamed)
        return (
            self.batches * ceil_div(a["largest_rows"], 64 * warpgroups * m_tiles) * ceil_div(b["largest_rows"], tile_n)
        )

    def split(self, streamed: str, m_tiles: int, tile_n: int) -> int:
        return at_most(min(SMS / self.tiles(streamed, m_tiles, tile_n), self.k_tiles / 8), SPLITS)

    def cost(self, streamed: str, shape: tuple[int, int]) -> float:
        """A tile shape's cost: waves, times the time of a k-tile, times a tile's k-tiles with its start and end."""
        (m_tiles, tile_n), split = shape, self.split(streamed, *shape)
        waves = ceil_div(self.tiles(streamed, *shape) * split, SMS)
        return waves * (m_tiles * (max(tile_n, 48) + 14) + 10) * (self.k_tiles / split + 2 + 8 * (split > 1))


def launches_on(knobs: Mapping[str, Any], target: Target) -> bool:
    """Whether the GPU has the instructions, and room for the ring."""
    if knobs["VARIANT"] == unpacked.NAME:
        return unpacked.launches_on(knobs, target)
    rows = 64 * knobs["WARPGROUPS"] * knobs.get("M_TILES", 1) + knobs["TILE_N"]
    return bool(
        target.capability >= (90 if knobs.get("COPIES") == "engine" else 80)
        and (target.capability == 90 or not knobs["VARIANT"].startswith("wgmma"))
        and knobs["STAGES"] * rows * ROW_BYTES + BARRIER_BYTES <= target.shared_bytes
    )


def space(stage: Stage, target: Target) -> Space:
    if "first" in stage.parameters:
        return Space((unpacked.variant(stage, target),))
    packing = _packing(stage, target).variants
    if target.capability < 80 or not unpacked.is_worth_a_trial(stage):
        return Space(packing)
    small = unpacked.variant(stage, target)
    # Only the reference's own rounding is likely to pass.
    if unpacked.goes_first(stage) and target.reference_arithmetic not in TF32:
        return Space((small, *packing))
    return Space((*packing, small))


def launches(config: Config) -> int:
    return 1 + (config["VARIANT"] not in (unpacked.NAME, "wgmma_in_place")) + (config["SPLIT"] != 1)


def _packing(stage: Stage, target: Target) -> Space:
    """The variants of kernel.cu.j2."""
    work, is_hopper, tf32 = _Workload(stage), target.capability == 90, target.reference_arithmetic in TF32
    arithmetics = (*TF32 * tf32, *["split_bf16"] * target.split)

    def most_stages(tile_m: int, tile_n: int) -> int:
        return (target.shared_bytes - BARRIER_BYTES) // ((tile_m + tile_n) * ROW_BYTES)

    def fits(knobs: Mapping[str, Any], *, registers: int, narrowest: int) -> bool:
        (a, b), m_tiles = work.operands(knobs["STREAMED"]), knobs.get("M_TILES", 1)
        tile_m, tile_n = 64 * knobs["WARPGROUPS"] * m_tiles, knobs["TILE_N"]
        tiles = work.tiles(knobs["STREAMED"], m_tiles, tile_n, knobs["WARPGROUPS"])
        # Three warpgroups share the registers evenly, unless the one that copies can hand its own over.
        budget = 255 if knobs["WARPGROUPS"] == 1 else 240 if is_hopper else 168
        return bool(
            launches_on(knobs, target)
            and registers <= budget
            and (tile_n < 2 * b["largest_rows"] or tile_n == narrowest)
            and (knobs["SPLIT"] == 1 or knobs["SPLIT"] <= min(work.k_tiles, 8 * SMS / tiles))
            and (knobs.get("CLUSTER", 1) == 1 or a["largest_rows"] > tile_m)
            and 16 * work.rows(a) >= work.rows(b)
        )

    def tensor_cores_allow(knobs: Mapping[str, Any]) -> bool:
        sums, part = knobs["M_TILES"] * knobs["TILE_N"] // 2, work.longest_sum / knobs["SPLIT"]
        registers = sums + sums // 2 * bool(knobs["CARRY"]) + 8 * knobs["M_TILES"] + 32
        return (
            knobs["ARITHMETIC"] in arithmetics
            and knobs["CARRY"] < work.longest_sum
            and (knobs["ARITHMETIC"] in TF32 or (knobs["CARRY"] or part) <= LONGEST_RUN)
            and fits(knobs, registers=registers, narrowest=TILE_NS[0])
        )

    def fma_allows(knobs: Mapping[str, Any]) -> bool:
        return knobs["ARITHMETIC"] == "float32" and fits(knobs, registers=knobs["TILE_N"] // 2 + 80, narrowest=64)

    def tiling(sides: Sequence[str], tile_ns: tuple[int, ...], m_tiles: tuple[int, ...], widest: int) -> list[Knob]:
        """The knobs of the tiles. By default the larger operand is streamed, in the tiles that cost least."""
        streamed = work.larger if work.larger in sides else sides[0]
        columns = work.operands(streamed)[1]["largest_rows"]
        useful = [n for n in tile_ns if n < 2 * columns or n == tile_ns[0]]
        m, n = min(
            ((m, n) for m in m_tiles for n in useful if n <= widest and m * n <= 256), key=partial(work.cost, streamed)
        )
        # After a short sum the epilogue takes much of the time. Two narrower blocks an SM overlap it with the products.
        is_halved = n > 128 and work.k_tiles <= SHORT_SUM and work.output_bytes <= 2 * L2_BYTES
        n, warpgroups, stages = (128, 1, 4) if is_halved else (n, 2, 6)
        tiles_in_l2 = L2_BYTES / 3 / (n * work.k_tiles * ROW_BYTES)
        return [
            Knob("STREAMED", tuple(sides), streamed),
            Knob("TILE_N", tile_ns, n),
            *[Knob("M_TILES", m_tiles, m)] * (len(m_tiles) > 1),
            Knob("WARPGROUPS", (1, 2), warpgroups),
            Knob("STAGES", STAGES, at_most(min(stages, most_stages(128 * m, n)), STAGES)),
            Knob("SPLIT", SPLITS, work.split(streamed, m, n)),
            Knob("GROUP", GROUPS, at_most(max(8, tiles_in_l2), GROUPS)),
            Knob("STORES", ("kept", "evicted"), "evicted" if work.output_bytes > 2 * L2_BYTES else "kept"),
        ]

    larger = work.operands(work.larger)[0]
    shares_b = larger["strides"] and work.k_tiles >= 8 and larger["largest_rows"] >= 2048
    # cuBLAS lets its TF32 sums drift, and a kernel that is compared with it has to drift along.
    carry = Knob("CARRY", (0, 128, 256, 512, 1024), LONGEST_RUN * (work.longest_sum > LONGEST_RUN and not tf32))
    arithmetic = Knob("ARITHMETIC", ("split_bf16", *TF32), target.reference_arithmetic if tf32 else "split_bf16")
    copies = Knob("COPIES", ("engine", "threads"), "engine" if target.capability >= 90 else "threads")
    wgmma = (
        Knob("VARIANT", ("wgmma",), "wgmma"),
        arithmetic,
        *tiling(SIDES, TILE_NS, (1, 2), widest=256),
        Knob("CLUSTER", (1, 2), 2 if shares_b else 1),
        carry,
    )
    mma = (Knob("VARIANT", ("mma",), "mma"), arithmetic, *tiling(SIDES, TILE_NS[:4], (1, 2), widest=64), copies, carry)
    fma = (
        Knob("VARIANT", ("fma",), "fma"),
        Knob("ARITHMETIC", ("float32",), "float32"),
        *tiling(SIDES, TILE_NS[2:], (1,), widest=128),
        Knob("UNROLL", (8, 16, 32), 16),
        copies,
    )
    if target.capability < 80:  # without its knobs, or their points would all be tried in vain
        return Space((Variant(fma[:1], lambda knobs: False),))
    exact = Variant(fma, fma_allows)
    if not arithmetics:
        return Space((exact,))
    if not is_hopper:
        return Space((Variant(mma, tensor_cores_allow), exact))
    likeliest = [Variant(wgmma, tensor_cores_allow)]
    if sides := list(filter(work.suits_encoding_in_place, SIDES)):
        label = Knob("VARIANT", ("wgmma_in_place",), "wgmma_in_place")
        likeliest.append(
            Variant((label, arithmetic, *tiling(sides, TILE_NS, (1, 2), widest=256), carry), tensor_cores_allow)
        )
    # Where wgmma fails the gate, so does mma.sync.
    return Space((*likeliest, exact, Variant(mma, tensor_cores_allow)))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    a, b = _Workload(stage).operands(config.get("STREAMED", "left"))
    engine, _, in_place = str(config["VARIANT"]).partition("_")
    implied = {"M_TILES": 1, "CLUSTER": 1, "COPIES": "engine", "ENGINE": engine}
    return {
        **(unpacked.variables(stage, config) if engine == unpacked.NAME else implied),
        **config,
        "a": a,
        "b": b,
        "in_place": bool(in_place),
    }
