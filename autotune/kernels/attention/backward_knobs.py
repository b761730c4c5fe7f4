"""The knobs of attention's backward, and their defaults. templates/attention/kernel.cu.j2 says what each trades."""

from collections.abc import Mapping, Sequence
from typing import Any

from autotune.fusion.space import SMS, Config, Space, Target, at_most, ceil_div, round_up
from autotune.kernels.attention.knobs import BARRIER_BYTES, SECTIONS, Knobs, tile_bytes, variant_of
from autotune.kernels.attention.shape import Shape

SHARES = (1, 2, 4, 8)
REGISTERS = {"consumers": 224, "adder": 176}  # for a consumer's tiles
HOPPERS_BYTES = Target().shared_bytes


def takes_heads(head_size: int, value_size: int) -> bool:
    sizes = {head_size, value_size}
    return all(size % 8 == 0 and 0 < size <= 128 for size in sizes) or sizes <= {128, 256}


def space(shape: Shape, target: Target) -> Space:
    def fits(knobs: Knobs) -> bool:
        consumers, slices = knobs["WARPGROUPS"], knobs["SLICES"]
        pieces = knobs["ROWS"] // 64 * ceil_div(shape.head_size, 64)
        can_slice = consumers == slices and shape.head_size % 128 == shape.value_size % 128 == 0
        return bool(
            target.capability == 90
            and shape.dtype != "float32"
            and (slices == 1 or can_slice)
            and (knobs["DQ_BY"] == "adder" or pieces % consumers == 0)
            and (knobs["TURNS"] == "no" or consumers > 1)
            and (knobs["SHARES"] or not target.deterministic)
            and _registers(shape, knobs) <= REGISTERS[knobs["DQ_BY"]]
            and _shared_bytes(shape, knobs, key_stages=1) <= target.shared_bytes
        )

    stacks = shape.batches * shape.heads // shape.summed_heads

    def completed(warpgroups: int, slices: int, rows: int, keys_in: str, dq_by: str, adding: str) -> dict[str, Any]:
        """A section keeps all blocks busy for as long as its longest task takes under a causal mask."""
        key_tiles = ceil_div(shape.keys, 64 * warpgroups // slices)
        shares = at_most(min(SMS / stacks, key_tiles), SHARES) if target.deterministic else 0
        knobs = {"WARPGROUPS": warpgroups, "SLICES": slices, "ROWS": rows, "KEYS_IN": keys_in, "DQ_BY": dq_by}
        knobs |= {"ADDING": adding, "TURNS": "yes" if warpgroups > slices else "no"}
        knobs |= {"SECTION": at_most(2 * SMS / (shares or key_tiles), SECTIONS), "SHARES": shares}
        return knobs | {"STAGES": 3 if fits(knobs | {"STAGES": 3}) else 2}

    wanted = [(2, 1, 64, "registers", "adder"), (2, 1, 64, "shared", "consumers"), (2, 1, 64, "shared", "adder")]
    wanted += [(2, 2, 64, "shared", "consumers"), (1, 1, 64, "shared", "consumers")]
    tilings = [completed(*each, adding) for each in wanted for adding in ("tma", "threads")]
    first = next(filter(fits, tilings), tilings[0])
    others = [completed(2, 1, 64, "shared", "adder", "tma"), completed(2, 1, 128, "shared", "consumers", "tma")]
    values: dict[str, Sequence[Any]] = {
        "WARPGROUPS": (1, 2),
        "SLICES": (1, 2) if max(shape.head_size, shape.value_size) > 128 else (1,),
        "ROWS": (64, 128),
        "KEYS_IN": ("shared", "registers"),
        "ADDING": ("tma", "threads"),
        "TURNS": ("yes", "no"),
        "DQ_BY": ("consumers", "adder"),
        "SECTION": SECTIONS,
        "SHARES": SHARES if target.deterministic else (0,),
        "STAGES": (2, 3, 4),
    }
    return Space((variant_of("backward", shape, values, first, fits, others),))


def variables(shape: Shape, config: Config) -> Mapping[str, Any]:
    knobs: Knobs = config
    in_registers, slices = knobs["KEYS_IN"] == "registers", knobs["SLICES"]
    constants = {
        "CONSUMERS": knobs["WARPGROUPS"],
        "SLICES": slices,
        "QUERIES": knobs["ROWS"],
        "STAGES": knobs["STAGES"],
        "KEY_STAGES": 2 if _shared_bytes(shape, knobs, key_stages=2) <= HOPPERS_BYTES else 1,
        **{name: knobs[name] for name in ("SECTION", "SHARES")},
        "BULK": knobs["ADDING"] == "tma",
        "ADDER": knobs["DQ_BY"] == "adder",
        "TURNS": knobs["TURNS"] == "yes",
        "KEYS_IN_REGISTERS": in_registers,
        "KEPT": 24 if _registers(shape, knobs) > 192 else 56,
    }
    head, value = round_up(shape.head_size, 16), round_up(shape.value_size, 16)
    wgmmas = {
        (knobs["ROWS"], not in_registers),
        (head // slices, False),
        (value // slices, False),
        (min(head, 64), True),
    }
    return {**config, "kernel": "Backward", "header": "backward.cuh", "constants": constants, "wgmmas": sorted(wgmmas)}


def launches(shape: Shape, config: Config) -> int:
    return 3 + (shape.mask == "tensor")


def _registers(shape: Shape, knobs: Knobs) -> int:
    """Those of a thread's tiles: dK and dV, the scores, the weights and their gradient, and perhaps K and V."""
    channels = round_up(shape.head_size, 16) + round_up(shape.value_size, 16)
    held = channels // 4 * (knobs["KEYS_IN"] == "registers")
    return int(channels // 2 // knobs["SLICES"] + knobs["ROWS"] * 5 // 4 + held)


def _shared_bytes(shape: Shape, knobs: Knobs, key_stages: int) -> int:
    keys, rows, stages = 64 * knobs["WARPGROUPS"] // knobs["SLICES"], knobs["ROWS"], knobs["STAGES"]
    by_key = key_stages * (tile_bytes(shape, keys, shape.head_size) + tile_bytes(shape, keys, shape.value_size))
    queries = stages * tile_bytes(shape, rows, shape.head_size)
    gradients = max(2, stages - (knobs["DQ_BY"] == "consumers")) * tile_bytes(shape, rows, shape.value_size)
    adding_warps = 4 if knobs["DQ_BY"] == "adder" else 4 * knobs["WARPGROUPS"]
    staged = (adding_warps if knobs["ADDING"] == "tma" else 1) * 64 * min(64, round_up(shape.head_size, 16))
    d_scores, statistics = 2 * tile_bytes(shape, keys, rows), stages * 16 * rows
    return int(by_key + queries + gradients + staged + d_scores + statistics + 5 * BARRIER_BYTES)
