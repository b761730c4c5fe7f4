"""Products in half precision as the template sees them: one left operand, and a right one and an epilogue for each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.fusion.chain import Chain, Coordinates, Function
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import Place
from autotune.ir.loops.passes import Access, Pass
from autotune.ir.sizes import Size, known_factor
from autotune.kernels.matmul.operand import stride_along

PACK = 8  # elements in 16 bytes
FEW_ROUNDINGS = 4


@dataclass(frozen=True)
class Lines:
    """An operand of lines.cuh. Texts are C++."""

    field: str
    rows: str
    element: str  # at (batch, row, k)
    is_batched: bool
    along_k: bool  # whether neighbours in memory differ in k, and not in their row
    strides: tuple[str, ...]  # if it has them: the start, the other dimension's, and the batch's
    is_aligned: bool  # for certain, and so never copied
    largest_rows: int

    @classmethod
    def of(cls, field: str, place: Place, rows: Size, depth: Size, stage: StageBuilder, *, along_k: bool) -> "Lines":
        stage.tensor(field, place.tensor)
        inner, outer = ("k", "row") if along_k else ("row", "k")
        pitch, batch_stride = stride_along(place, outer), stride_along(place, "batch")
        strides: tuple[Size, ...] = ()
        if stride_along(place, inner) == 1 and pitch and batch_stride is not None and not place.bounds:
            strides = place.offset.constant, pitch, batch_stride
        load = f"float(args.{field}[{stage.offset(place)}])"
        return cls(
            field=field,
            rows=stage.size(rows),
            element=f"{place.guard(stage.size)} ? {load} : 0.f" if place.bounds else load,  # type: ignore[arg-type]
            is_batched=batch_stride != 0,
            along_k=along_k,
            strides=tuple(map(stage.size, strides)),
            is_aligned=bool(strides) and _are_packed(*strides, depth if along_k else rows),
            largest_rows=stage.graph.largest(rows),
        )


@dataclass(frozen=True)
class Product:
    right: Lines
    bias: Function | None  # of n
    scaling: Function  # of the sum, before it is rounded
    sweep: Pass  # the epilogue, of the rounded `value`
    column_loads: tuple[Access, ...]  # those of its loads that are the same in every row
    vec: int  # elements a pack
    multiples: tuple[str, ...]  # run-time sizes that `vec` must divide
    is_dense: bool  # whether the result has the product's own order

    @property
    def element_loads(self) -> list[Access]:
        return [load for load in self.sweep.loads if load not in self.column_loads]

    @property
    def streamed_loads(self) -> list[Access]:
        """Those that are not one number for a whole row."""
        return [load for load in self.element_loads if load.step != 0]

    @property
    def shifts_packs(self) -> bool:
        """Whether rows that start anywhere are stored in whole packs, each row's from its first aligned element on."""
        [store, *others] = self.sweep.stores
        return self.vec < 4 and store.step == 1 and store.is_half and not (others or self.sweep.loads) and self.is_dense


@dataclass(frozen=True)
class Ending:
    """All that follows a bare product."""

    coordinates: Coordinates
    bias: Chain | None  # a vector along n
    scaling: Chain
    epilogue: Chain

    def after(self, right: Lines, columns: Size, stage: StageBuilder, outputs: Sequence[Value]) -> Product:
        writer = stage.writer("n", outputs, half=True)
        sweep, of_column = self.epilogue.sweep(writer, self.coordinates, "m", self._unrounded(stage))
        is_fixed = isinstance(columns, int)
        multiples = [*writer.multiples, *([] if is_fixed or _are_packed(columns) else [stage.size(columns)])]
        return Product(
            right=right,
            bias=self.bias.function(stage, {"n": 1}) if self.bias else None,
            scaling=self.scaling.function(stage, self.coordinates, stored=True),
            sweep=sweep,
            column_loads=of_column,
            vec=math.gcd(PACK, known_factor(columns)) if is_fixed else PACK,
            multiples=tuple(dict.fromkeys(multiples)),
            is_dense=not self.epilogue.permutations,
        )

    def _unrounded(self, stage: StageBuilder) -> list[Op]:
        """A live model's long epilogue stays in float32 between its casts, or it would hold up the tensor cores."""
        steps = (op for op in self.epilogue.ops if not op.is_view and op.name not in ("to", "to_copy", "type_as"))
        inner = [op for op in steps if op.result not in self.epilogue.results]
        return inner if stage.graph.is_live and len(inner) > FEW_ROUNDINGS else []


def biased(coordinates: Coordinates, bias: Value | None, views: Sequence[Op], epilogue: Chain) -> Ending:
    """The ending of a product to which at most a vector is added."""
    assert epilogue.source
    unrounded = replace(epilogue.source, dtype="float32")
    return Ending(coordinates, Chain(views, bias) if bias else None, Chain([], unrounded, unrounded), epilogue)


def parameters_of(
    stage: StageBuilder, left: Lines, products: Sequence[Product], batches: Size, rows: Size, depth: Size, **window: Any
) -> Mapping[str, Any]:
    sizes = {"batches": batches, "rows": rows, "depth": depth}
    largest = {name: stage.graph.largest(size) for name, size in sizes.items()}
    texts = {name: stage.size(size) for name, size in sizes.items()}
    return {"left": left, "products": tuple(products), "largest": largest, "window": None, "taps": 1} | texts | window


def _are_packed(*sizes: Size) -> bool:
    return all(known_factor(size) % PACK == 0 for size in sizes)
