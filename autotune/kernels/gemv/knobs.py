"""The knobs of a product of few rows, and their defaults."""

from collections.abc import Mapping
from typing import Any

from autotune.fusion.space import (
    REGISTERS_PER_SM,
    SMS,
    Config,
    Knob,
    Space,
    Target,
    Variant,
    at_most,
    ceil_div,
    round_up,
)
from autotune.fusion.stage import Stage

KNOBS = {
    "THREADS": (128, 256, 512, 1024),
    "PAIRS": (8, 4, 2, 1),
    "UNROLL": (1, 2, 4, 8),
    "BLOCKS": (132, 264, 528, 1056),
    "PREFETCH": (0, 1, 2, 4),
}
LONG = 1 << 27  # weights, from which a kernel's start and end count for little


class _Work:
    """What a stage asks of a configuration."""

    def __init__(self, stage: Stage) -> None:
        self.depth: int = stage.parameters["depth"]
        self.rows: int = 1 << (stage.parameters["most_rows"] - 1).bit_length()
        self.counts: list[int] = [part.count for part in stage.parameters["parts"]]

    def tiles(self, pairs: int) -> int:
        return sum(ceil_div(count, pairs) for count in self.counts)

    def turns(self, knobs: Mapping[str, Any]) -> int:
        """The tiles that a block takes."""
        return ceil_div(self.tiles(knobs["PAIRS"]), knobs["BLOCKS"])

    def steps(self, knobs: Mapping[str, Any]) -> int:
        """The packs that a thread loads of each row of a tile."""
        return ceil_div(self.depth * knobs["PAIRS"], 8 * knobs["THREADS"])

    def fragments(self, knobs: Mapping[str, Any]) -> int:
        """The mmas that the rows take side by side."""
        return ceil_div(self.rows, knobs["PAIRS"])

    def registers(self, knobs: Mapping[str, Any]) -> int:
        in_flight = 8 + 4 * self.fragments(knobs) * (knobs["ROWS_IN"] == "global")
        return int(knobs["UNROLL"] * in_flight + 8 * self.fragments(knobs) + 24)

    def shared_bytes(self, knobs: Mapping[str, Any]) -> int:
        staged = 2 * self.rows * (round_up(self.depth, 64) + 32) * (knobs["ROWS_IN"] == "shared")
        return int(staged + 4 * self.rows * knobs["THREADS"] + 2048)

    def default(self) -> dict[str, Any]:
        """Blocks that start early land wherever there is room, so an even share of tiles does not make even SMs.

        Either a block fills its SM, or blocks are short and many, and the GPU deals them out as others end.
        """
        if 2 * sum(self.counts) * self.depth >= LONG:
            threads, pairs, unroll, blocks = (256, 4, 4, 2 * SMS) if self.rows <= 4 else (512, 8, 4, SMS)
        elif self.rows > 4:  # x is then too large for many blocks to read
            threads, pairs, unroll, blocks = 1024, 8, 2, SMS
        else:
            pairs = max(self.rows, 2 if self.tiles(2) <= 8 * SMS else 4)
            most = 1024 if self.tiles(pairs) <= 4 * SMS else 512
            threads, unroll = at_most(min(most, self.depth * pairs // 16), KNOBS["THREADS"]), 2  # a tile at one go
            blocks = SMS if threads == 1024 else 4 * SMS
        return {"THREADS": threads, "PAIRS": pairs, "UNROLL": unroll, "BLOCKS": blocks, "PREFETCH": 1}


def space(stage: Stage, target: Target) -> Space:
    work = _Work(stage)

    def allows(knobs: Mapping[str, Any]) -> bool:
        keeps_threads_busy = (
            knobs["THREADS"] == KNOBS["THREADS"][0] or 4 * knobs["THREADS"] < work.depth * knobs["PAIRS"]
        )
        return bool(
            target.capability >= 80
            and keeps_threads_busy
            and knobs["UNROLL"] < 2 * work.steps(knobs)
            and work.fragments(knobs) <= 2
            and work.registers(knobs) * knobs["THREADS"] <= REGISTERS_PER_SM
            and work.shared_bytes(knobs) <= target.shared_bytes
            and (knobs["BLOCKS"] == KNOBS["BLOCKS"][0] or work.tiles(knobs["PAIRS"]) > knobs["BLOCKS"] // 2)
        )

    places = ("shared", *["global"] * bool(stage.parameters["prologue"].address))
    default = work.default() | {"ROWS_IN": places[-1]}
    if work.rows > 4 and "global" in places:
        default |= {"THREADS": 512, "UNROLL": 4}
    knobs = (
        Knob("ARITHMETIC", (stage.dtype,), stage.dtype),
        *(Knob(name, values, default[name]) for name, values in (KNOBS | {"ROWS_IN": places}).items()),
    )
    return Space((Variant(knobs, allows),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    work, knobs = _Work(stage), dict[str, Any](config)
    # The registers that it leaves are for the next kernel, which starts early only if there is room for it.
    fitting = REGISTERS_PER_SM // (round_up(work.registers(knobs), 8) * knobs["THREADS"])
    min_blocks = max(1, min(fitting, 1024 // knobs["THREADS"]))
    return {**config, "turns": work.turns(knobs), "block_rows": work.rows, "min_blocks": min_blocks}
