"""The knobs of a product of few rows, and their defaults."""

from collections.abc import Mapping
from typing import Any

from autotune.fusion.space import REGISTERS_PER_SM, SMS, Config, Knob, Space, Target, Variant, ceil_div, round_up
from autotune.fusion.stage import Stage

KNOBS = {
    "THREADS": (128, 256, 512, 1024),
    "PAIRS": (8, 4, 2, 1),
    "UNROLL": (1, 2, 4, 8),
    "BLOCKS": (132, 264, 528, 1056),
}
PREFETCH_MB = (0, 4, 8, 16, 24)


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

    def blocks(self, knobs: Mapping[str, Any]) -> int:
        return sum(ceil_div(count, knobs["PAIRS"] * self.turns(knobs)) for count in self.counts)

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
    pairs = 8 if work.rows > 4 or work.tiles(8) >= 4 * SMS else 4
    default = {"THREADS": 256, "PAIRS": pairs, "UNROLL": 4, "BLOCKS": 264}
    knobs = (
        Knob("ARITHMETIC", (stage.dtype,), stage.dtype),
        *(Knob(name, values, default[name]) for name, values in KNOBS.items()),
        Knob("ROWS_IN", places, "shared"),
        Knob("PREFETCH_MB", PREFETCH_MB, 16),
    )
    return Space((Variant(knobs, allows),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    work, knobs = _Work(stage), dict[str, Any](config)
    # The registers that it leaves are for the next kernel, which starts early only if there is room for it.
    fitting = REGISTERS_PER_SM // (round_up(work.registers(knobs), 8) * knobs["THREADS"])
    batch_bytes = 4 * min(8 * knobs["THREADS"] * knobs["UNROLL"], work.depth * knobs["PAIRS"])
    prefetched = ceil_div((knobs["PREFETCH_MB"] << 20) // work.blocks(knobs), batch_bytes)
    return {
        **config,
        "turns": work.turns(knobs),
        "prefetched": prefetched,
        "block_rows": work.rows,
        "min_blocks": max(1, min(fitting, 1024 // knobs["THREADS"])),
    }
