"""Scalars as C++, in the passes that a kernel makes over its elements. templates/include/passes.j2 lays them out."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from autotune.ir.graph import Value
from autotune.ir.loops.index import Index, Place
from autotune.ir.loops.scalars import DIFFERENCE, EXPONENTIAL, QUOTIENT, RUN_SUM, STEP, Scalar, needed_for
from autotune.ir.pointwise import HALF_TYPES, RESULT_TYPES, STORAGE_TYPES
from autotune.ir.sizes import Size, known_factor

# The first is never fused with a product before it, so that a value less its own maximum is 0.
_BY_A_STATISTIC = {DIFFERENCE: "__fsub_rn({0}, {1})", QUOTIENT: "divide_by_shared({0}, {1})"}
_APPROXIMATE = {EXPONENTIAL: "exp_approx({0})", "tanhf({0})": "tanh_approx({0})"}

Store = tuple[Place, Scalar]


@dataclass(frozen=True)
class Access:
    """A load into `name`, or a store of it."""

    name: str
    type: str
    field: str
    offset: str
    guard: str
    step: int | None  # between neighbours of a pack: 0, 1, or None for anything else
    pack: int  # the widest for which `step` holds

    @property
    def is_float(self) -> bool:
        return self.type == "float" or self.is_half

    @property
    def is_half(self) -> bool:
        return self.type in HALF_TYPES


@dataclass(frozen=True)
class Pass:
    loads: tuple[Access, ...]
    lines: tuple[str, ...]
    stores: tuple[Access, ...]
    reducers: tuple[tuple[str, str, str], ...] = ()  # type, name and term
    recalls: tuple[tuple[str, str], ...] = ()  # type and name of what an earlier pass kept in registers
    keeps: tuple[str, ...] = ()
    columns: tuple[tuple[str, str], ...] = ()  # name and term of what it sums over all rows
    runs: tuple[Access, ...] = ()  # stores of the sum over each run

    @property
    def has_halves(self) -> bool:
        return any(access.is_half for access in (*self.loads, *self.stores))

    @property
    def suits_packs_of_eight(self) -> bool:
        """Whether packs of eight pay: not where an access has only fours, nor where one is stored in two pieces."""
        is_wide = any(store.type in ("float", "int32_t", "int64_t") for store in self.stores)
        return self.has_halves and not is_wide and all(each.pack != 4 for each in (*self.loads, *self.stores))


@dataclass(frozen=True)
class Settlement:
    """What is computed once a row: before the first pass, and after each one with reducers."""

    lines: tuple[str, ...]
    stores: tuple[Access, ...]


class Writer:
    """Writes scalars as C++. It names them in the order of writing, so that like layers get the same text."""

    def __init__(
        self, field: Callable[[Value], str], size: Callable[[Size], str], lane: str | None = None, half: bool = False
    ) -> None:
        """`lane` is the variable along which a pack lies. `half` says that the loop moves tensors in half precision."""
        self.field, self.size, self.lane, self.half = field, size, lane, half
        self.widest_pack = 8 if half else 4
        self.multiples: dict[str, None] = {}  # run-time sizes that a pack's width must divide
        self.row: dict[str, str] = {}  # the type of each scalar that belongs to the row
        self.aligned: Index | None = None  # an offset at whose multiples packs start, where that is not the lane's
        self._names: dict[Scalar, str] = {}

    def call(self, scalar: Scalar, name: str) -> None:
        self._names[scalar] = name

    def name(self, scalar: Scalar) -> str:
        if not scalar.operands:
            return scalar.code
        name = self._names.setdefault(scalar, f"t{len(self._names)}")
        return f"sums.{name}" if scalar.dtype is None else f"r.{name}" if name in self.row else name

    def lines(self, scalars: Iterable[Scalar]) -> list[str]:
        return [self._statement(f"const {_type(each)} {self.name(each)}", each) for each in scalars if each.operands]

    def elementwise(self, stores: Sequence[Store], known: Sequence[Scalar] = ()) -> Pass:
        needed = needed_for((scalar for _, scalar in stores), known)
        return self._pass([scalar for scalar in needed if scalar not in known], stores, [])

    def settlements(self, stores: Sequence[Store], columns: Sequence[Scalar] = ()) -> list[Settlement]:
        scalars = list(needed_for([*(scalar for _, scalar in stores), *(each.sources[0] for each in columns)]))
        found = []
        for phase in range(1 + max(scalar.phase for scalar in scalars)):
            lines = []
            for scalar in scalars:
                if scalar.phase == phase and scalar.operands and scalar.dtype and not scalar.varies:
                    self.row[self.name(scalar)] = _type(scalar)
                    lines.append(self._statement(self.name(scalar), scalar))
            due = [(p, scalar) for p, scalar in stores if scalar.phase == phase and not _along_row(p)]
            found.append(Settlement(tuple(lines), tuple(self.access(*store, packed=False) for store in due)))
        return found

    def passes(self, stores: Sequence[Store], columns: Sequence[Scalar] = (), *, keeping: bool) -> list[Pass]:
        """The passes along a row, once `settlements` has run. While `keeping`, nothing is loaded or computed twice."""
        scalars = list(needed_for([*(scalar for _, scalar in stores), *(each.sources[0] for each in columns)]))
        of_row = {scalar for scalar in scalars if not scalar.varies}
        found, computed, recalled = [], list[set[Scalar]](), set[Scalar]()
        for phase in range(1 + max(scalar.phase for scalar in scalars)):
            reducers = [scalar for scalar in scalars if scalar.dtype is None and scalar.phase == phase]
            due = [(place, scalar) for place, scalar in stores if scalar.phase == phase and _along_row(place)]
            earlier = set[Scalar]().union(*computed) if keeping else set()
            summed = [column for column in columns if column.phase == phase]
            results = [*(each.sources[0] for each in (*reducers, *summed)), *(scalar for _, scalar in due)]
            needed = [scalar for scalar in needed_for(results, of_row | earlier) if scalar.varies]
            if results:
                recalls = tuple((_kept_type(scalar), self.name(scalar)) for scalar in needed if scalar in earlier)
                made = self._pass([scalar for scalar in needed if scalar not in earlier], due, reducers)
                terms = tuple((self.name(column), self.name(column.sources[0])) for column in summed)
                found.append(replace(made, recalls=recalls, columns=terms))
                recalled |= earlier.intersection(needed)
                # A pass without loads is soon made again, and so is a load that a whole run shares.
                shared = {load.name for load in made.loads if made.runs and load.step == 0 and load.pack > 1}
                new = {scalar for scalar in needed if scalar not in earlier and self.name(scalar) not in shared}
                computed.append(new if made.loads or recalls else set())
        kept = [tuple(sorted(map(self.name, each & recalled))) for each in computed]
        return [replace(each, keeps=names) for each, names in zip(found, kept, strict=True)]

    def _pass(self, scalars: Sequence[Scalar], stores: Sequence[Store], reducers: Sequence[Scalar]) -> Pass:
        return Pass(
            tuple(self.access(scalar.place, scalar) for scalar in scalars if scalar.place),
            tuple(self.lines(scalar for scalar in scalars if not scalar.place)),
            tuple(self.access(place, scalar) for place, scalar in stores if scalar.code != RUN_SUM),
            tuple((r.code, self.name(r).removeprefix("sums."), self.name(r.sources[0])) for r in reducers),
            runs=tuple(self.access(*store, packed=False) for store in stores if store[1].code == RUN_SUM),
        )

    def access(self, place: Place, scalar: Scalar, *, packed: bool = True) -> Access:
        step, multiples = place.along(self.lane) if packed and self.lane else (None, [1])
        if self.aligned and self.lane in place.variables:
            multiples = [] if place.offset == self.aligned and not place.bounds else [1]
        fixed = [size for size in multiples if isinstance(size, int)]
        pack = math.gcd(self.widest_pack, *fixed) if step in (0, 1) else 1
        unsure = sorted({size for size in multiples if known_factor(size) % pack}, key=str)
        self.multiples.update(dict.fromkeys(map(self.size, unsure)))
        return Access(
            self.name(scalar),
            STORAGE_TYPES[place.tensor.dtype or ""],
            self.field(place.tensor),
            place.offset.text(self._spell),
            place.guard(self._spell),
            int(step) if step in (0, 1) else None,
            pack,
        )

    def _statement(self, target: str, scalar: Scalar) -> str:
        operands = [self.name(each) if isinstance(each, Scalar) else each.text(self._spell) for each in scalar.operands]
        by_statistic = scalar.code in _BY_A_STATISTIC and scalar.sources[1].phase and not scalar.sources[1].varies
        code = _BY_A_STATISTIC[scalar.code] if by_statistic and scalar.dtype == "float32" else scalar.code
        # With twice the elements a byte, there is less time for digits that will be rounded away.
        code = _APPROXIMATE.get(code, code) if self.half else code
        return f"{target} = {code.format(*operands)};" + f"  // {scalar.note}" * bool(scalar.note and not scalar.place)

    def _spell(self, what: Size | Value) -> str:
        return f"args.{self.field(what)}" if isinstance(what, Value) else self.size(what)


def _along_row(place: Place) -> bool:
    return STEP in place.variables


def _kept_type(scalar: Scalar) -> str:
    """The type in which a scalar is kept. What a half-precision tensor held, or could, takes half a register."""
    return STORAGE_TYPES[min(scalar.fits)] if len(scalar.fits) == 1 else _type(scalar)


def _type(scalar: Scalar) -> str:
    return RESULT_TYPES[scalar.dtype or ""]
