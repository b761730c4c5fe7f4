"""Statistics over any dimensions, with the arithmetic before, between and after them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.region import Region, grow
from autotune.fusion.space import REGISTERS_PER_SM, Config, Knob, Space, Target, Variant, at_most, ceil_div, round_up
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op
from autotune.ir.loops.index import Index
from autotune.ir.loops.passes import Access, Pass
from autotune.ir.loops.scalars import ROW, RUN, STEP
from autotune.ir.pointwise import HALF_TYPES, HALVES
from autotune.ir.sizes import Expression, known_factor, times

KNOBS = {
    "THREADS": (64, 128, 256, 512, 1024),
    "TEAM": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024),
    "CLUSTER": (1, 2, 4, 8, 16),
    "SPLIT": (1, 4, 16, 64, 256, 1024, 4096),
    "KEEP": (0, 1),
    "VEC": (1, 2, 4),
    "UNROLL": (1, 2, 4, 8, 16),
}
THREADS_TO_FILL_A_GPU = 1 << 18
# All else has one.
WORDS = {"Sum<int64_t>": 2, "FirstLargest": 4, "Exponentials": 2, "Moments": 4, "MomentsAndSum": 5, "int64_t": 2}
LONG_ROW = 2048  # elements
LONGEST_WALK = 1 << 14  # packs a thread: more would cost accuracy, and take an age


def match(op: Op, around: Neighbourhood) -> Stage | None:
    region = grow(op, around, with_statistics=True)
    if region is None or region.rows is None:
        return None
    stage = StageBuilder("reduce", around.graph)
    for number, (place, _) in enumerate(region.stores[len(region.outputs) :]):
        stage.tensor(f"buffer{number}", place.tensor, updated=True)
    extents = {"rows": times(*region.rows.across), "length": times(*region.rows.along)}
    packed = extents["length" if region.lane == STEP else "rows"]
    writer = stage.writer(region.lane, region.outputs, half=region.has_halves)
    settlements = writer.settlements(region.stores)
    streaming, keeping = (writer.passes(region.stores, keeping=keeps) for keeps in (False, True))
    if is_ragged := around.graph.is_live and _is_ragged(region, streaming):
        writer.aligned = Index.variable(ROW, extents["rows"]) * packed + Index.variable(STEP, packed)
        streaming = keeping = writer.passes(region.stores, keeping=False)
    unsure = isinstance(packed, Expression) and known_factor(packed) % writer.widest_pack
    parameters = {
        "settlements": settlements,
        "streaming": streaming,
        "keeping": keeping,
        "row": writer.row,
        "lane": region.lane,
        **{name: stage.size(size) for name, size in extents.items()},
        "largest": {name: max(1, around.graph.largest(size)) for name, size in extents.items()},
        "length_varies": isinstance(extents["length"], Expression),
        "widest_pack": math.gcd(writer.widest_pack, packed if isinstance(packed, int) and not is_ragged else 0),
        "multiples": [*writer.multiples, *([stage.size(packed)] if unsure else [])],
        "rows_share_an_operand": any(ROW not in place.variables for place in region.places),
        "may_skew": region.lane == STEP and known_factor(extents["length"]) % 8 != 0,
        "ragged": is_ragged,
        "run": RUN * region.sums_runs,
    }
    if region.sums_runs and parameters["multiples"]:  # a run's sum needs whole packs
        return None
    default = _Work(parameters, Target()).default()
    launches = len(streaming) + len(settlements) - 1 if default["SPLIT"] > 1 else 1
    return stage.finish(region.ops, parameters, outputs=region.outputs, launches=launches)


def _is_ragged(region: Region, passes: Sequence[Pass]) -> bool:
    """Whether long rows start anywhere, as an odd vocabulary's do, and have more use for packs than for being kept."""
    length = times(*region.rows.along) if region.rows else 0
    if region.lane != STEP or not isinstance(length, int) or length < LONG_ROW or length % 4 == 0:
        return False
    return sum(bool(each.loads) for each in passes) == 1 or not any(each.stores for each in passes)


def space(stage: Stage, target: Target) -> Space:
    work = _Work(stage.parameters, target)
    default = work.default()
    knobs = tuple(Knob(name, values, default[name]) for name, values in (KNOBS | {"VEC": work.widths}).items())
    runners_up = work.runners_up(default)
    if any(op.name == "group_norm" and op.result.dtype in HALVES for op in stage.ops):
        knobs += (Knob("MOMENTS", ("rounded", "exact"), "rounded"),)
        runners_up.insert(0, {"MOMENTS": "exact"})
    return Space((Variant(knobs, work.allows, runners_up=tuple(runners_up)),))


def variables(stage: Stage, config: Config) -> Mapping[str, Any]:
    knobs: Mapping[str, Any] = config
    work = _Work(stage.parameters, Target())
    needed = round_up(work.registers(knobs), 8)
    # Left to itself, the compiler spends registers on a kept row until one block fills the SM.
    blocks = min(REGISTERS_PER_SM // (needed * knobs["THREADS"]), 1024 // knobs["THREADS"])
    return {**config, "min_blocks": max(1, blocks), "kept_types": work.kept_types}


@dataclass(frozen=True)
class _Work:
    """What a stage asks of a configuration."""

    parameters: Mapping[str, Any]
    target: Target

    @cached_property
    def length(self) -> int:
        return int(self.parameters["largest"]["length"])

    @cached_property
    def rows(self) -> int:
        return int(self.parameters["largest"]["rows"])

    @cached_property
    def along_rows(self) -> bool:
        return bool(self.parameters["lane"] == STEP)

    @cached_property
    def per_word(self) -> int:
        """The number of elements in four bytes."""
        return 2 if any(each.has_halves for each in self.parameters["streaming"]) else 1

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return (1, 2, 4, 8) if self.per_word == 2 else (1, 2, 4)

    @cached_property
    def kept_types(self) -> dict[str, str]:
        return {name: kind for each in self.parameters["keeping"] for kind, name in each.recalls}

    @cached_property
    def sums_words(self) -> int:
        return max(words_of(reducer[0] for reducer in each.reducers) for each in self.parameters["streaming"])

    @cached_property
    def streams(self) -> dict[int, list[str]]:
        """The types of the most loads that a pass makes of each element and does not keep, by KEEP."""

        def kind(load: Access) -> str:
            return load.type if load.is_half and load.pack > 1 else "float"  # a single half takes a whole register

        def most(passes: Sequence[Pass]) -> list[str]:
            return max(([kind(load) for load in each.loads if load.name not in each.keeps] for each in passes), key=len)

        return {0: most(self.parameters["streaming"]), 1: most(self.parameters["keeping"])}

    def in_flight(self, vec: int) -> int:
        """The packs that make 64 bytes."""
        return 16 * min(vec, self.per_word) // vec

    def layout(self, knobs: Mapping[str, Any]) -> tuple[int, int, int]:
        """Rows a thread, packs a thread, and threads in all."""
        along, across = (knobs["VEC"], 1) if self.along_rows else (1, knobs["VEC"])
        walkers = knobs["TEAM"] * knobs["CLUSTER"] * knobs["SPLIT"]
        return across, ceil_div(self.length, walkers * along), ceil_div(self.rows, across) * walkers

    def registers(self, knobs: Mapping[str, Any]) -> int:
        across, packs, _ = self.layout(knobs)
        kept, loaded = (
            words_of(each, knobs["VEC"]) for each in (self.kept_types.values(), self.streams[knobs["KEEP"]])
        )
        unpacked = knobs["VEC"] * (self.per_word - 1)
        held = kept * packs * knobs["KEEP"] + loaded * knobs["UNROLL"] + unpacked
        return int(held + across * (2 * self.sums_words + 2) + 20)

    def allows(self, knobs: Mapping[str, Any]) -> bool:
        threads, team, cluster, split = (knobs[name] for name in ("THREADS", "TEAM", "CLUSTER", "SPLIT"))
        if threads < max(team, 32) or any(size < 1 or size & size - 1 for size in (threads, team, cluster, split)):
            return False
        may_cluster = split == 1 and (team == threads or not self.along_rows)
        if cluster > (self.target.largest_cluster if may_cluster else 1):
            return False
        if knobs["VEC"] not in self.widths or self.parameters["widest_pack"] % knobs["VEC"] or knobs["UNROLL"] < 1:
            return False
        if self.parameters["run"] and (team < 32 or 32 * knobs["VEC"] < RUN):
            return False  # whole warps merge a run's packs
        if knobs["KEEP"] and (knobs["KEEP"] != 1 or split > 1 or not self.kept_types):
            return False
        _, packs, _ = self.layout(knobs)
        half_is_idle = team > 1 and self.layout({**knobs, "TEAM": team // 2})[1] == 1
        if half_is_idle or knobs["UNROLL"] >= 2 * packs or (cluster * split > 1 and packs < 4):
            return False
        usual_unroll = min(self.in_flight(knobs["VEC"]), power_under(packs))
        if knobs["KEEP"] and not self.streams[1] and knobs["UNROLL"] != usual_unroll:
            return False  # all its loads are in flight whatever UNROLL is
        most = min(255, REGISTERS_PER_SM // threads)
        is_leanest = (knobs["KEEP"], knobs["VEC"], knobs["UNROLL"]) == (0, 1, 1) and most == 255
        return (self.registers(knobs) <= most or is_leanest) and self._is_worth_a_trial(knobs)

    def _is_worth_a_trial(self, knobs: Mapping[str, Any]) -> bool:
        """Whether the configuration can come near the speed of memory. On a small tensor any is worth a trial."""
        _, packs, in_all = self.layout(knobs)
        if self.rows * self.length < 16 * THREADS_TO_FILL_A_GPU:
            return True
        side_by_side = (knobs["TEAM"] if self.along_rows else knobs["THREADS"] // knobs["TEAM"]) * knobs["VEC"]
        shares_rows = knobs["CLUSTER"] * knobs["SPLIT"] > 1
        fewest_side_by_side = (32 if shares_rows else 16) * min(knobs["VEC"], self.per_word)
        return bool(
            in_all >= THREADS_TO_FILL_A_GPU // 8
            and knobs["UNROLL"] * knobs["VEC"] >= min(4, packs)
            and side_by_side >= min(fewest_side_by_side, self.length // 4 if self.along_rows else self.rows)
            and (not shares_rows or knobs["KEEP"] or in_all <= 32 * THREADS_TO_FILL_A_GPU or packs >= 256)
            and (packs <= LONGEST_WALK or knobs["SPLIT"] == KNOBS["SPLIT"][-1])
        )

    def default(self) -> dict[str, int]:
        """The default knobs: they read memory once if the row fits on chip, with about 64 bytes in flight a thread."""
        loads = next((each.loads for each in self.parameters["streaming"] if each.loads), ())
        vec = max((load.pack for load in loads if load.step == 1), default=1)
        if not self.along_rows:  # even loaded one by one, two neighbours make a warp's misaligned span waste less
            vec = max(vec, 2)
        moving = (each for each in self.parameters["streaming"] if each.loads or each.stores)
        widest = 8 if all(each.suits_packs_of_eight for each in moving) else 4
        fewer = 2 * self.per_word if self.sums_words > 2 and not self.along_rows else widest
        vec = min(vec, self.parameters["widest_pack"], widest, fewer)
        knobs = self._kept(vec) or self._streamed(vec)
        if self.parameters["run"] and knobs["CLUSTER"] > 1:  # twice the blocks, and the second pass finds the row in L2
            knobs["KEEP"] = 0
        return self._unrolled(knobs)

    def runners_up(self, default: Mapping[str, int]) -> list[Config]:
        """Second choices in half precision, which leaves less time for a cluster's barriers and for single loads."""
        if self.per_word == 1:
            return []
        streamed: list[Config] = [self._unrolled(self._streamed(default["VEC"]))] * (default["CLUSTER"] > 1)
        return [*streamed, *[{"VEC": 4, "UNROLL": 4}] * (default["VEC"] == 2 and not self.along_rows)]

    def _unrolled(self, knobs: dict[str, int]) -> dict[str, int]:
        unroll = self.in_flight(knobs["VEC"]) // (2 if words_of(self.streams[knobs["KEEP"]], self.per_word) > 2 else 1)
        return knobs | {"UNROLL": min(unroll, power_under(self.layout(knobs)[1]))}

    def _kept(self, vec: int) -> dict[str, int] | None:
        if not self.kept_types:
            return None
        if self.along_rows:
            fewest = power_under(min(self.length // vec, max(8, THREADS_TO_FILL_A_GPU // self.rows), 256))
            if self.per_word > 1 and self.length // vec % fewest == fewest // 2 > 0:  # no lane should idle
                fewest //= 2
            shapes = [(32, max(team, 128), team, 1) for team in KNOBS["TEAM"] if fewest <= team <= 512]
            shapes += [(64, 256, 256, cluster) for cluster in KNOBS["CLUSTER"]]
            shapes += [(96, 256, 256, 16), (96, 512, 512, 16)]
        else:
            shapes = [(32, 256, team, 1) for team in KNOBS["TEAM"] if team * self.per_word <= 32 * vec]
            shapes += [(64, 512, 64, 1)]
        for words, threads, team, cluster in shapes:
            knobs = {"THREADS": threads, "TEAM": team, "CLUSTER": cluster, "SPLIT": 1, "KEEP": 1, "VEC": vec}
            fits = words_of(self.kept_types.values(), vec) * self.layout(knobs)[1] <= words
            if fits and self.allows(self._unrolled(knobs)):
                return knobs
        return None

    def _streamed(self, vec: int) -> dict[str, int]:
        knobs = {"THREADS": 256, "TEAM": 1, "CLUSTER": 1, "SPLIT": 1, "KEEP": 0, "VEC": vec}
        _, packs, threads = self.layout(knobs)
        # Many more blocks than the GPU holds, so that the last wave of them counts for little.
        wanted = 8 * THREADS_TO_FILL_A_GPU // threads
        if self.along_rows:
            # With a warp a row, the rows of a block meet an operand that they share in L1.
            widest = 32 if self.parameters["rows_share_an_operand"] and self.rows >= 8 else 256
            team = min(widest, max(packs // 4, min(packs, 8)))
        else:
            team = min(packs // 4, wanted, 256 // min(32, power_under(2 * threads - 1)))
        knobs["TEAM"] = power_under(team)
        spare = min(packs * vec // (64 * self.per_word), wanted) // knobs["TEAM"]
        if self.rows * self.length < THREADS_TO_FILL_A_GPU:  # a second launch would cost more than it gains
            return knobs
        if self.per_word == 2 and not self.along_rows and len(self.parameters["streaming"]) > 1 and spare >= 4:
            # A small channels_last BatchNorm: few threads would wait for one round of loads after another.
            spare = max(spare, min(packs // 4, THREADS_TO_FILL_A_GPU // 2 // threads) // knobs["TEAM"])
        return knobs | {"SPLIT": at_most(spare, KNOBS["SPLIT"])}


def power_under(size: int) -> int:
    return 1 << max(1, size).bit_length() - 1


def words_of(types: Iterable[str], vec: int = 1) -> int:
    """The registers that hold a pack of each type."""
    return sum(ceil_div(vec, 2) if name in HALF_TYPES else WORDS.get(name, 1) * vec for name in types)


FAMILY = Family(match, space, rank=50, variables=variables)
