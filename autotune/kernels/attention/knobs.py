"""The knobs of the attention kernels, and their defaults. templates/attention/kernel.cu.j2 says what each trades."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

from autotune.fusion.space import SMS, Config, Knob, KnobValue, Space, Target, Variant, at_most, ceil_div, round_up
from autotune.kernels.attention.shape import Shape

Knobs = Mapping[str, Any]

WIDEST_HEAD = 256  # whose sums fit in registers
LONGEST_RUN = 2048  # keys over which the tensor cores' drift stays well under float32's tolerance
FEW_ROWS = 64  # queries times the heads of a group, up to which an attention is decoding
FEW_QUERIES, FEW_KEYS, FEW_PAIRS = (
    4,
    1024,
    1 << 23,
)  # up to which a task reads the mask's tensors itself, and spares a launch
BARRIER_BYTES = 1024  # of each ring, as it is padded
L2_SHARE = 16 << 20  # of K and V that stays in an H100's L2. Only the defaults assume it.
KEYS = (32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
SECTIONS, SPLITS = (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8, 16, 32, 64)


def space(shape: Shape, target: Target) -> Space:
    is_hopper = target.capability == 90
    if target.capability < 80 or (shape.dtype == "float32" and not target.split):
        variants = []
    elif max(shape.head_size, shape.value_size) > WIDEST_HEAD:
        variants = [_wide(shape, target)] if is_hopper else []
    elif shape.queries * shape.group <= FEW_ROWS:
        variants = [_decode(shape, target), *([_wgmma(shape, target)] if is_hopper else [])]
    else:
        variants = [*([_wgmma(shape, target)] if is_hopper else []), _mma(shape, target)]
    return Space(tuple(variants) or (Variant((Knob("VARIANT", ("mma",), "mma"),), lambda knobs: False),))


def variables(shape: Shape, config: Config) -> Mapping[str, Any]:
    """The kernel's class, its template arguments in order, and each wgmma's width and whether its A is shared."""
    knobs: Knobs = config
    ring = {"KEYS": knobs["KEYS"], "STAGES": knobs["STAGES"]}
    last = {"Q_IN_REGISTERS": knobs.get("QUERIES") == "registers", "LONG_SUMS": _has_long_sums(shape)}
    if knobs["VARIANT"] == "wide":
        constants = {**ring, "COLUMNS": knobs["COLUMNS"], "LONG_SUMS": last["LONG_SUMS"]}
        kernel, header, wgmmas = "Wide", "wide.cuh", {(knobs["KEYS"], True), (knobs["COLUMNS"], False)}
    elif knobs["VARIANT"] == "wgmma":
        constants = {
            "CONSUMERS": knobs["WARPGROUPS"],
            **ring,
            "Q_STAGES": _query_stages(knobs),
            **{name: knobs[name] for name in ("CLUSTER", "SECTION")},
            "TURNS": knobs["TURNS"] == "yes",
            "LAZY": knobs["RESCALING"] != "always",
            "OPTIMISTIC": knobs["RESCALING"] == "optimistic",
            "TABLE": _has_table(shape, knobs),
            **last,
        }
        kernel, header = "ByWgmma", "by_wgmma.cuh"
        wgmmas = {(knobs["KEYS"], not last["Q_IN_REGISTERS"]), (round_up(shape.value_size, 16), False)}
    else:
        constants = {
            "WARPS": knobs["WARPS"],
            **ring,
            "SPLIT": knobs["SPLIT"],
            "IN_CLUSTER": knobs["MERGE"] == "cluster",
            "HEADS": shape.group if knobs["VARIANT"] == "decode" else 1,
            "TABLE": _has_table(shape, knobs),
            **last,
        }
        kernel, header, wgmmas = "ByMma", "by_mma.cuh", set()
    return {**config, "kernel": kernel, "header": header, "constants": constants, "wgmmas": sorted(wgmmas)}


def launches(shape: Shape, config: Config) -> int:
    if config["VARIANT"] == "wide":
        return 2
    merges = config.get("MERGE") == "launch" and config["SPLIT"] != 1
    return 1 + _has_table(shape, config) + merges + shape.fill_is_finite


def _wgmma(shape: Shape, target: Target) -> Variant:
    is_split, is_masked = shape.dtype == "float32", shape.mask != "none"
    is_causal = shape.mask == "indices" or (is_masked and shape.mask_by_query)

    def fits(knobs: Knobs) -> bool:
        rows = 64 * knobs["WARPGROUPS"]
        tiles = _query_stages(knobs) * tile_bytes(shape, rows, shape.head_size) + _ring_bytes(shape, knobs)
        of_three = 124 if is_split else 108 if shape.mask == "tensor" else 132
        registers = {1: 224, 2: 204 - 16 * is_split, 3: of_three}[knobs["WARPGROUPS"]]
        return bool(
            tiles + 3 * BARRIER_BYTES <= target.shared_bytes
            and _registers(shape, knobs) <= registers
            and (knobs["TURNS"] == "no" or knobs["WARPGROUPS"] > 1)
            and (knobs["CLUSTER"] == 1 or shape.queries > rows)
        )

    def cycles(knobs: Knobs) -> float:
        """A guess that takes a mask by query for a causal one. A tile and a task cost something beside their area."""
        rows, keys = 64 * knobs["WARPGROUPS"], knobs["KEYS"]
        tasks = shape.batches * shape.heads * ceil_div(shape.queries, rows)
        tiles = ceil_div(shape.keys, keys)
        if is_causal:
            tiles = min(tiles, (shape.keys + rows + keys * (rows % keys != 0)) / 2 / keys)
        products = (shape.head_size + shape.value_size) * (3 if is_split else 1) / 2048
        exposed = {1: 1.0, 2: 0.3, 3: 0.15}[knobs["WARPGROUPS"]] / 12  # of the softmax
        tile = rows * (keys * (products + exposed) + 2)
        stall = 1500 * (knobs["QUERIES"] == "shared_once") + 300
        waves = max(1, tasks / SMS) if is_causal else ceil_div(tasks, SMS)
        return float(waves * (tiles * tile + stall))

    def suggested(warpgroups: int, keys: int, queries: str) -> dict[str, Any]:
        return {
            "WARPGROUPS": warpgroups,
            "KEYS": keys,
            "STAGES": 2,
            "QUERIES": queries,
            "CLUSTER": 1,
            "SECTION": 1,
            "TURNS": "yes" if warpgroups > 1 else "no",
            "RESCALING": "optimistic" if shape.softmax else "lazy",
        }

    def completed(knobs: dict[str, Any]) -> dict[str, Any]:
        stages = max(each for each in (2, 3, 4) if fits(knobs | {"STAGES": each}))
        return knobs | {"STAGES": stages, "SECTION": _section(shape, 64 * knobs["WARPGROUPS"]) if is_causal else 1}

    places = ("registers", "shared", "shared_once") if is_split else ("shared", "registers", "shared_once")
    values: dict[str, Sequence[Any]] = {"WARPGROUPS": (1, 2, 3), "KEYS": KEYS, "QUERIES": places}
    tilings = sorted(filter(fits, (suggested(*each) for each in product(*values.values()))), key=cycles)
    first = completed(tilings[0]) if tilings else suggested(1, KEYS[0], places[0])
    others = [completed(each) for each in tilings if each["WARPGROUPS"] != first["WARPGROUPS"]][:1]
    values |= {
        "STAGES": (2, 3, 4),
        "CLUSTER": (1, 2),
        "SECTION": SECTIONS if is_masked else (1,),
        "TURNS": ("yes", "no"),
        "RESCALING": ("optimistic", "lazy", "always") if shape.softmax else ("lazy",),
    }
    return variant_of("wgmma", shape, values, first, fits, ({"CLUSTER": 3 - first["CLUSTER"]}, *others))


def _mma(shape: Shape, target: Target) -> Variant:
    values = {"WARPS": (1, 2, 4, 8), "KEYS": (16, 32, 64, 128), "STAGES": (2, 3, 4)}
    wanted = [(4, 64, 2), (4, 32, 2), (4, 16, 2), (2, 16, 2)]
    return _on_mma("mma", shape, target, values, wanted, heads=1)


def _decode(shape: Shape, target: Target) -> Variant:
    warps = 1 if shape.queries * shape.group <= 16 else 2 if shape.queries * shape.group <= 32 else 4
    values = {"WARPS": (1, 2, 4), "KEYS": (16, 32, 64, 128), "STAGES": (2, 3, 4, 6)}
    keys = at_most((16 << 10) / _ring_bytes(shape, {"KEYS": 1, "STAGES": 1}), values["KEYS"])
    wanted = [(warps, keys, 3), (warps, 16, 2), (1, 16, 2)]
    return _on_mma("decode", shape, target, values, wanted, heads=shape.group)


def _on_mma(
    name: str,
    shape: Shape,
    target: Target,
    values: Mapping[str, Sequence[int]],
    wanted: Sequence[tuple[int, int, int]],
    heads: int,
) -> Variant:
    """The default is the first of the `wanted` values that fits, with `heads` side by side in a task's rows."""

    def shared_bytes(knobs: Knobs) -> int:
        return tile_bytes(shape, 16 * knobs["WARPS"], shape.head_size) + _ring_bytes(shape, knobs) + BARRIER_BYTES

    def fits(knobs: Knobs) -> bool:
        # The smallest tile is allowed even if it spills.
        is_smallest = knobs["KEYS"] == 16 and knobs["QUERIES"] == "shared"
        return bool(
            shared_bytes(knobs) <= target.shared_bytes
            and (_registers(shape, knobs) <= 200 or is_smallest)
            and (knobs["SPLIT"] == 1 or knobs["SPLIT"] <= ceil_div(shape.keys, knobs["KEYS"]))
            and (knobs["MERGE"] == "launch" or 1 < knobs["SPLIT"] <= target.largest_cluster)
        )

    places = ("registers", "shared")
    tilings = [
        dict(zip(values, each, strict=True), QUERIES=at, SPLIT=1, MERGE="launch") for each in wanted for at in places
    ]
    first: dict[str, Any] = next(filter(fits, tilings), tilings[-1])
    tasks = shape.batches * shape.heads // heads * ceil_div(shape.queries * heads, 16 * first["WARPS"])
    resident = SMS * max(1, min(target.shared_bytes // shared_bytes(first), 8 // first["WARPS"]))
    first["SPLIT"] = at_most(min(resident / tasks, shape.keys / first["KEYS"]), SPLITS)
    if tasks * first["SPLIT"] <= 2 * SMS and fits(first | {"MERGE": "cluster"}):
        first["MERGE"] = "cluster"
    others = [{"SPLIT": 2 * first["SPLIT"], "MERGE": "launch"}, {"MERGE": "launch"}, {"MERGE": "cluster"}]
    choices: dict[str, Sequence[KnobValue]] = {
        **values,
        "QUERIES": places,
        "SPLIT": SPLITS,
        "MERGE": ("launch", "cluster"),
    }
    return variant_of(name, shape, choices, first, fits, others if name == "decode" else ())


def _wide(shape: Shape, target: Target) -> Variant:
    def fits(knobs: Knobs) -> bool:
        stage = 128 * max(128 + knobs["KEYS"], knobs["COLUMNS"])
        has_registers = knobs["COLUMNS"] <= 128 or not _has_long_sums(shape)
        return bool(knobs["STAGES"] * stage + 2 * BARRIER_BYTES <= target.shared_bytes and has_registers)

    row_tiles = shape.batches * shape.heads * ceil_div(shape.queries, 128)

    def width(size: int) -> int:
        return 256 if round_up(size, 256) == round_up(size, 128) and row_tiles * size >= 256 * SMS else 128

    first = {
        "KEYS": width(shape.keys),
        "STAGES": 4,
        "COLUMNS": 128 if _has_long_sums(shape) else width(shape.value_size),
    }
    return variant_of(
        "wide", shape, {"KEYS": (128, 256), "STAGES": (2, 3, 4, 6), "COLUMNS": (128, 256)}, first, fits, ()
    )


def variant_of(
    name: str,
    shape: Shape,
    values: Mapping[str, Sequence[KnobValue]],
    defaults: Config,
    fits: Callable[[Knobs], bool],
    runners_up: Sequence[Config],
) -> Variant:
    arithmetic = "split_bf16" if shape.dtype == "float32" else shape.dtype
    knobs = (
        Knob("VARIANT", (name,), name),
        Knob("ARITHMETIC", (arithmetic,), arithmetic),
        *(Knob(knob, tuple(values[knob]), default) for knob, default in defaults.items()),
    )
    return Variant(knobs, fits, runners_up=tuple(runners_up))


@cache
def _section(shape: Shape, rows: int) -> int:
    """Of the sections that fit in L2, the smallest of those that spread a causal mask's work most evenly."""
    stacks, row_tiles = shape.batches * shape.heads, ceil_div(shape.queries, rows)
    if stacks * row_tiles > 100 * SMS:
        return 1

    def longest_block(section: int) -> int:
        tasks: list[int] = []
        for index, first in enumerate(reversed(range(0, stacks, section))):
            rising = [tile + 1 for tile in range(row_tiles) for _ in range(min(section, stacks - first))]
            tasks[:0] = rising if index % 2 else rising[::-1]
        return max(sum(tasks[block::SMS]) for block in range(SMS))

    head_bytes = _ring_bytes(shape, {"KEYS": shape.keys, "STAGES": 1}) / shape.group
    return min((each for each in SECTIONS if each == 1 or each * head_bytes <= L2_SHARE), key=longest_block)


def _has_long_sums(shape: Shape) -> bool:
    return shape.dtype == "float32" and (shape.keys > LONGEST_RUN or shape.keys_vary)


def _has_table(shape: Shape, knobs: Knobs) -> bool:
    is_one_row = shape.queries <= FEW_QUERIES or not shape.mask_by_query
    is_short = shape.keys <= FEW_KEYS and shape.batches * shape.heads * shape.queries * shape.keys <= FEW_PAIRS
    return shape.mask == "tensor" and not (is_one_row and (knobs["VARIANT"] == "decode" or is_short))


def _query_stages(knobs: Knobs) -> int:
    return 2 if knobs["QUERIES"] == "shared" else 1


def tile_bytes(shape: Shape, rows: int, columns: int) -> int:
    return rows * round_up(round_up(columns, 16) * (4 if shape.dtype == "float32" else 2), 128)


def _ring_bytes(shape: Shape, knobs: Knobs) -> int:
    tile = partial(tile_bytes, shape, knobs["KEYS"])
    return int(knobs["STAGES"] * (tile(shape.head_size) + tile(shape.value_size)))


def _registers(shape: Shape, knobs: Knobs) -> int:
    """Those that a thread's tiles take: of the result, the scores, the weights and perhaps Q.

    Split weights mostly come with a bias, whose loads need room too.
    """
    parts = 2 if shape.dtype == "float32" else 1
    values = round_up(shape.value_size, 16) // 2 * (1 + _has_long_sums(shape))
    queries = parts * round_up(shape.head_size, 16) // 4 * (knobs["QUERIES"] == "registers")
    return int(values + knobs["KEYS"] // 2 + (parts + 3 * shape.splits_weights) * knobs["KEYS"] // 4 + queries)
