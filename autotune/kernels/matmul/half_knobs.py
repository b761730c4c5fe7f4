"""The knobs of a product in float16 or bfloat16, and their defaults."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from autotune.fusion.space import REGISTERS_PER_SM, Config, Knob, Space, Target, Variant, at_most
from autotune.fusion.stage import Stage
from autotune.kernels.matmul.float_knobs import BARRIER_BYTES, GROUPS, L2_BYTES, ROW_BYTES, STAGES
from autotune.kernels.matmul.half_estimate import Tiling, Workload
from autotune.kernels.matmul.half_products import Product

TILE_NS, PANELS = (64, 128, 192, 256), (1, 2, 3, 4, 6)
SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 11, 16, 22, 32, 44, 64, 128)
LEAST_FINISHING = 72  # registers
RESERVED_BYTES = 1024  # of shared memory, for each block


class Registers(NamedTuple):
    """Of a thread. Only with wgmma do they differ between the warpgroups."""

    at_launch: int
    computing: int
    finishing: int
    copying: int

    @staticmethod
    def of(knobs: Mapping[str, Any]) -> "Registers | None":
        computers, finishers = knobs["WARPGROUPS"], knobs["FINISHERS"] // 4 * (knobs["SPLIT"] == 1)
        warpgroups, needed = computers + finishers + 1, knobs["M_TILES"] * knobs["TILE_N"] // 2 + 40
        each = min(REGISTERS_PER_SM // (128 * warpgroups * knobs["BLOCKS"]), 255) // 8 * 8
        if each < knobs["TILE_N"] // 2 + 26:  # ptxas wants one wgmma to fit what the block starts with
            return None
        if knobs["VARIANT"] == "mma" or not finishers:
            return Registers(each, each, each, each) if needed <= each else None
        finishing = min((each * warpgroups - 24 - computers * needed) // finishers // 8 * 8, 232)
        return Registers(each, needed, finishing, 24) if finishing >= LEAST_FINISHING else None


def launches_on(knobs: Mapping[str, Any], target: Target) -> bool:
    """Whether the GPU has the instructions, and room for the ring and the panels."""
    has_instructions = target.capability == 90 if knobs["VARIANT"] == "wgmma" else target.capability >= 80
    tiling = Tiling.of(knobs)
    lines = knobs["STAGES"] * (tiling.rows + tiling.columns) + knobs["PANELS"] * tiling.rows * (tiling.split == 1)
    return bool(has_instructions and lines <= _lines_of_a_block(tiling, target))


def has_config(stage: Stage, target: Target) -> bool:
    return target.capability == 90 if stage.parameters["window"] else target.capability >= 80


def space(stage: Stage, target: Target) -> Space:
    if not has_config(stage, target):
        return Space((Variant((Knob("VARIANT", ("mma",), "mma"),), lambda knobs: False),))
    engines = ["wgmma"] * (target.capability == 90) + ["mma"] * (not stage.parameters["window"])
    return Space(tuple(_variant(engine, Workload(stage), stage.dtype, target) for engine in engines))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    registers = Registers.of(config)
    assert registers
    packs = [_packs(each, registers.finishing) for each in stage.parameters["products"]]
    return {"CLUSTER": 1, "MULTICAST": "right", **config, "registers": registers, "packs": packs}


def ranked(engine: str, work: Workload, dtype: str, target: Target) -> list[Config]:
    """The likely configurations of each tiling, by their estimated time."""
    knobs = _tiling_knobs(engine)
    configs: Iterator[dict[str, Any]] = (
        {"VARIANT": engine, "ARITHMETIC": dtype} | dict(zip(knobs, tiling, strict=False)) | buffers
        for tiling in filter(work.suits, (Tiling(*each) for each in product(*knobs.values())))
        for buffers in _buffers(tiling, work, target)
    )
    return sorted(filter(partial(_fits, work, target), configs), key=partial(_cycles, work))


def _cycles(work: Workload, knobs: Mapping[str, Any]) -> float:
    registers = Registers.of(knobs)
    assert registers
    packs = min(_packs(each, registers.finishing) for each in work.products)
    return work.cycles(Tiling.of(knobs), knobs["STAGES"], knobs["PANELS"], packs)


def _variant(engine: str, work: Workload, dtype: str, target: Target) -> Variant:
    by_shape: dict[object, Config] = {}  # the runners-up have tiles of other shapes
    for config in ranked(engine, work, dtype, target):
        by_shape.setdefault(Tiling.of(config)[:4], config)
    first, *others = by_shape.values()
    choices = _tiling_knobs(engine) | {"STAGES": STAGES, "PANELS": PANELS, "GROUP": GROUPS}
    knobs = (Knob(name, choices.get(name, (default,)), default) for name, default in first.items())
    return Variant(tuple(knobs), partial(_fits, work, target), runners_up=tuple(others[: 3 * (engine == "wgmma")]))


def _tiling_knobs(engine: str) -> dict[str, tuple[Any, ...]]:
    knobs = {"WARPGROUPS": (1, 2), "M_TILES": (1, 2), "TILE_N": TILE_NS, "SPLIT": SPLITS, "FINISHERS": (4, 8)}
    of_wgmma = {"FINISHERS": (3, 4, 8), "CLUSTER": (1, 2), "MULTICAST": ("right", "left")}
    return {**knobs, "BLOCKS": (1, 2), **(of_wgmma if engine == "wgmma" else {})}


def _fits(work: Workload, target: Target, knobs: Mapping[str, Any]) -> bool:
    tiling = Tiling.of(knobs)
    has_idle_knobs = tiling.split > 1 and (knobs["PANELS"], tiling.finishers) != (1, 4)
    return work.suits(tiling) and not has_idle_knobs and bool(Registers.of(knobs)) and launches_on(knobs, target)


def _buffers(tiling: Tiling, work: Workload, target: Target) -> Iterator[dict[str, int]]:
    """Panels for a whole tile or for a part of it, and all other room to the ring."""
    room, k_tile = _lines_of_a_block(tiling, target), tiling.rows + tiling.columns
    tiles_in_l2 = L2_BYTES / 3 / (tiling.columns * work.k_tiles * ROW_BYTES)
    for panels in dict.fromkeys((max(2, tiling.columns // 64), 2, 1)) if tiling.split == 1 else (0,):
        stages = at_most((room - panels * tiling.rows) / k_tile, STAGES)
        yield {"STAGES": stages, "PANELS": max(panels, 1), "GROUP": at_most(max(8, tiles_in_l2), GROUPS)}


def _lines_of_a_block(tiling: Tiling, target: Target) -> int:
    return ((target.shared_bytes + RESERVED_BYTES) // tiling.blocks - RESERVED_BYTES - BARRIER_BYTES) // ROW_BYTES


def _packs(product: Product, registers: int) -> int:
    """The rows that a finishing thread takes at a time. It holds the operands of two such steps."""
    spare = registers - 44 - sum(32 if load.type == "int64_t" else 12 for load in product.column_loads)
    return at_most(spare / max(1, 3 * len(product.element_loads) + 5 * len(product.streamed_loads)), (1, 2, 4, 8))
