"""The epilogue of a producer of tiles: the Python side of templates/include/epilogue."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.fusion.epilogue_links import SPATIAL, Link, Triple
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.space import Knob, ceil_div
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.loops.index import SECTOR
from autotune.ir.loops.statistics import Tracking
from autotune.ir.pointwise import HALVES, float_literal

Parameters = Mapping[str, Any]

BYTES_PER_MS = 2.8e9
PARTIAL_SECTOR_COST = 3  # in whole ones: it is read before it is written, and that by two boxes


@dataclass(frozen=True)
class Needs:
    """What an epilogue asks of the producer's tiles."""

    multiple: Triple = (1, 1, 1)  # of which the box is one
    whole_rows: bool = False
    all_channels: bool = False

    @classmethod
    def of(cls, links: Sequence[Link]) -> "Needs":
        d, h, w = (math.prod(sides) for sides in zip(*(link.window for link in links), strict=True))
        kinds = {link.kind for link in links}
        return cls((d, h, w), "rows" in kinds, "channels" in kinds)


@dataclass(frozen=True)
class Shape:
    """The shape of the tensor between two steps."""

    extent: tuple[str, ...]  # depth, height and width, in C++
    window: Triple  # how many of the producer's pixels went into one
    has_channels: bool
    largest: tuple[int, ...]  # images, channels, depth, height and width

    @property
    def ms(self) -> float:
        """The time to read or write the tensor once."""
        return 4 * math.prod(self.largest) / BYTES_PER_MS

    def store_ms(self, box: Sequence[int], steps: Sequence[int], folded: Sequence[str] = ()) -> float:
        """The time to store the tensor box by box, with one value a box along the `folded` axes."""
        sizes = dict(zip(SPATIAL, self.largest[2:], strict=True))
        sides = {axis: min(sizes[axis], box[i] // self.window[i]) or 1 for i, axis in enumerate(SPATIAL)}
        share = math.prod(ceil_div(sizes[axis], sides[axis]) / max(1, sizes[axis]) for axis in folded)
        whole_rows = sides["w"] >= sizes["w"] and steps[1] == 1
        run = sides["w"] * (sides["h"] if whole_rows and "h" not in folded else 1)
        alignment = math.gcd(SECTOR, run, sizes["w"] * (sizes["h"] if whole_rows else 1))
        return self.ms * share * (1 + PARTIAL_SECTOR_COST * (SECTOR - alignment) / run)


@dataclass(frozen=True)
class Epilogue:
    """The steps that a tile goes through. A norm cuts them in two, and a reduction beyond the box ends them."""

    needs: Needs
    source: Shape
    steps: list[Parameters]
    norm: Parameters | None
    later_steps: list[Parameters]
    last: Shape
    reduction: Parameters | None
    # These differ between stages that one kernel serves.
    output: Value = field(repr=False)
    launches: int = field(repr=False)

    @property
    def used(self) -> Shape:
        """The part of the producer's output that reaches the result, where pooling drops a rest."""
        shape: Shape = self.norm["shape"] if self.norm else self.last
        extent = (f"({size} * {side})" for size, side in zip(shape.extent, shape.window, strict=True))
        sizes = (size * side for size, side in zip(shape.largest[2:], shape.window, strict=True))
        return Shape(tuple(extent), (1, 1, 1), True, (*self.source.largest[:2], *sizes))

    def allows(self, box: Sequence[int], oc_tile: int, steps: Sequence[int] = (1, 1)) -> bool:
        """Whether a tile meets the needs. `steps` lie between a box's planes, and between its rows."""
        _, channels, _, _, width = self.source.largest
        return (
            all(side % multiple == 0 for side, multiple in zip(box, self.needs.multiple, strict=True))
            and all(1 in pair for pair in zip(steps, self.needs.multiple, strict=False))
            and (not self.needs.whole_rows or box[2] >= width)
            and (not self.needs.all_channels or oc_tile >= channels)
        )

    def knobs(self, producer_ms: float) -> tuple[Knob, ...]:
        """The epilogue's knobs. `producer_ms` is an estimate for one run of the producer, without its stores."""
        if not self.norm:
            return ()
        if any(step["kind"] == "row_softmax" for step in self.later_steps):
            return (Knob("NORM", ("store",), "store"),)
        normed, result = self.norm["shape"].ms, 0 if self.reduction else self.last.ms
        stored, recomputed = max(producer_ms, normed) + normed + result, producer_ms + max(producer_ms, result)
        return (Knob("NORM", ("recompute", "store"), "recompute" if recomputed < stored else "store"),)

    def store_ms(self, box: Sequence[int], steps: Sequence[int] = (1, 1)) -> float:
        """An estimate for what the epilogue moves through global memory, by which to compare boxes."""
        if not self.reduction:
            return self.last.store_ms(box, steps)
        return 0 if self.reduction["whole_planes"] else 2 * self.last.store_ms(box, steps, self.reduction["axes"])


def tile_bytes(box: Sequence[int], oc_tile: int) -> int:
    """The size of a tile in shared memory, as `epilogue::TILE_BYTES` computes it."""
    return 4 * oc_tile * ((math.prod(box) + 3) // 8 * 8 + 4)


def described(links: Sequence[Link], around: Neighbourhood, stage: StageBuilder) -> Epilogue:
    """The links as the templates need them, from the convolution's bias on. Gives `stage` their tensors."""
    steps, later_steps = list[Parameters](), list[Parameters]()
    norm = reduction = None
    source = shape = _shape(links[:1], around, stage)
    for number, link in enumerate(links):
        if link.kind == "reduction":
            reduction = _reduction(link, shape, stage)
            break
        before, shape = shape, _shape(links[: number + 1], around, stage)
        if link.kind == "norm":
            fits_in_output = links[-1].value.result.shape == link.op.result.shape and links[-1].kind != "reduction"
            norm = norm_described(link.op, around, stage) | {"shape": shape, "fits_in_output": fits_in_output}
            norm["chain"] = link.chain.function(stage, dict.fromkeys(link.axes, 1), unnormed=link.op.operands[0])
        else:
            (later_steps if norm else steps).extend(_steps(link, before, shape, stage))
    norm_launches = (3 if stage.flags.get("training", True) else 1 + (links[-1].kind == "row_softmax")) if norm else 0
    launches = 1 + norm_launches + bool(reduction)
    output = links[-1].chain.result
    return Epilogue(Needs.of(links), source, steps, norm, later_steps, shape, reduction, output, launches)


def _shape(links: Sequence[Link], around: Neighbourhood, stage: StageBuilder) -> Shape:
    """The tensor's shape after the last of the links."""
    sizes = dict(zip(links[-1].axes, links[-1].value.result.shape, strict=True))
    extent = (stage.size(sizes.get(axis, 1)) for axis in SPATIAL)
    return Shape(
        tuple(size if size.isdigit() else f"int({size})" for size in extent),
        Needs.of(links).multiple,
        not any("channel" in link.reduced for link in links),
        tuple(around.graph.largest(sizes.get(axis, 1)) for axis in ("image", "channel", *SPATIAL)),
    )


def _steps(link: Link, before: Shape, after: Shape, stage: StageBuilder) -> list[Parameters]:
    given, affine, is_half = link.op.arguments, [], link.value.result.dtype in HALVES

    def parameter(name: str, index: str) -> str:
        return f"__ldg(args.{stage.writer().field(given[name])} + {index})"

    if link.kind == "row_softmax":
        chain = link.chain.function(stage, dict.fromkeys(link.axes, 1))
        return [{"kind": link.kind, "width": link.op.result.shape[-1], "chain": chain}]
    steps: list[Parameters] = []
    if link.kind == "convolution" and given["bias"] is not None:
        stage.tensor("bias", given["bias"])
        bias = "__ldg(args.bias + channel)"
        affine = [f"value = with_bias(value, {bias});" if is_half else f"value += {bias};"]
    elif link.kind == "pool":
        scale = float_literal(1 / math.prod(link.window) if link.averages else 1)
        steps = [{"kind": "pool", "reducer": link.reducer, "window": link.window, "scale": scale, "shape": after}]
    elif link.kind == "channels":
        scale = float_literal(1 / before.largest[1] if link.averages else 1)
        steps = [{"kind": "channels", "reducer": link.reducer, "function": link.op.name, "scale": scale}]
    elif link.kind == "rows":
        steps = [{"kind": "rows", "width": link.op.result.shape[-1], "eps": float_literal(given["eps"])}]
        signs = {"weight": "*", "bias": "+"}
        affine = [f"value {sign}= {parameter(name, 'w')};" for name, sign in signs.items() if given[name] is not None]
    if affine or link.chain.ops or is_half:  # a chain rounds, even an empty one
        chain = link.chain.function(stage, dict.fromkeys(link.axes, 1))
        steps.append({"kind": "pointwise", "affine": affine, "chain": chain})
    return steps


def norm_described(norm: Op, around: Neighbourhood, stage: StageBuilder, prefix: str = "") -> dict[str, Any]:
    """The parameters of include/norm.cu.j2. The norm's tensors go to the stage, in fields that start with `prefix`."""
    given, channels = norm.arguments, stage.graph.largest(norm.result.shape[1])
    tracking, counter = Tracking.of(given.get), around.counter_for(norm)
    for field_name, name in (("gamma", "weight"), ("beta", "bias")):
        if given[name] is not None:
            stage.tensor(prefix + field_name, given[name])
    for name, buffer in zip(("running_mean", "running_var"), tracking.buffers, strict=False):
        stage.tensor(prefix + name, buffer, updated=True)
        stage.flags[f"{prefix}training"] = int(tracking.measures)
    if counter:
        stage.tensor(f"{prefix}num_batches_tracked", counter, updated=True)
    return {
        "prefix": prefix,
        "eps": float_literal(given["eps"]),
        "momentum": "1.0 / *args.num_batches_tracked" if tracking.momentum is None else repr(float(tracking.momentum)),
        "scales": given["weight"] is not None,
        "shifts": given["bias"] is not None,
        "tracks": bool(tracking.buffers),
        "counts_batches": counter is not None,
        "over_batch": norm.name == "batch_norm",
        "group_size": channels // given.get("num_groups", channels),
        "needs_two_values": norm.name != "group_norm",
    }


def _reduction(link: Link, before: Shape, stage: StageBuilder) -> Parameters:
    sizes = dict(zip(("channel", *SPATIAL), (str(before.largest[1]), *before.extent), strict=True))
    return {
        "axes": link.reduced,
        "whole_planes": "w" in link.reduced,
        "reducer": link.reducer,
        "divisor": " * ".join(["1.f", *(sizes[axis] for axis in link.reduced if link.averages)]),
        "chain": link.chain.function(stage, {"i": len(link.axes)}),
    }
