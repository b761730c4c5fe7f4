"""BatchNorm behind a producer: when an epilogue can take it, and what the epilogue needs to know."""

from typing import Any

from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import StageBuilder
from autotune.ir.graph import Code, Op, Value
from autotune.ir.pointwise import FLOATS, float_literal


def is_fusable_batch_norm(norm: Op, around: Neighbourhood) -> bool:
    if norm.function != "aten.batch_norm.default" or any(value.dtype not in FLOATS for value in norm.operands):
        return False
    is_cumulative = isinstance(norm.arguments["momentum"], Code) and norm.arguments["running_mean"] is not None
    return not is_cumulative or _counter(norm, around) is not None


def counting_ops(norm: Op, around: Neighbourhood) -> list[Op]:
    return around.counting_for(norm) if _counter(norm, around) else []


def norm_parameters(norm: Op, around: Neighbourhood, stage: StageBuilder) -> dict[str, Any]:
    """Gives the stage the norm's parameters and buffers. Other norms count as a BatchNorm that tracks nothing."""
    given, counter = norm.arguments, _counter(norm, around)
    tracks, momentum = given.get("running_mean") is not None, given.get("momentum", 0)
    for field, name in (("gamma", "weight"), ("beta", "bias")):
        if given[name] is not None:
            stage.tensor(field, given[name])
    if tracks:
        stage.tensor("running_mean", given["running_mean"], updated=True)
        stage.tensor("running_var", given["running_var"], updated=True)
        stage.flags["training"] = int(given["training"])
    if counter:
        stage.tensor("num_batches_tracked", counter, updated=True)
    return {
        "eps": float_literal(given["eps"]),
        "momentum": "1.0 / *args.num_batches_tracked" if isinstance(momentum, Code) else repr(float(momentum)),
        "scales": given["weight"] is not None,
        "shifts": given["bias"] is not None,
        "tracks": tracks,
        "counts_batches": counter is not None,
    }


def _counter(norm: Op, around: Neighbourhood) -> Value | None:
    """The module's `num_batches_tracked`, where the epilogue is the one to count."""
    mean = norm.arguments.get("running_mean")
    if mean is None or not mean.name.endswith(".running_mean"):
        return None
    counter = Value(mean.name.removesuffix("running_mean") + "num_batches_tracked", (), "int64")
    counts = around.counting_for(norm) if norm.arguments["training"] else counter.name in around.graph.state
    return counter if counts else None
