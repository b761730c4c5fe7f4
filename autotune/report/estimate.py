"""Each part's share of eager's time where nothing was measured: from the bytes and the flops of its operations."""

import math
import re

from autotune.fusion.cover import Cover
from autotune.fusion.parts import steps_by_part
from autotune.fusion.stage import Stage
from autotune.ir.graph import Graph, Op, Value

# Roughly a Hopper's. Only their ratios matter.
LAUNCH_SECONDS, BYTES_A_SECOND = 3e-6, 3e12
HALF_FLOPS, TF32_FLOPS, FLOAT_FLOPS = 6e14, 3e14, 5e13
_LEFT_FACTORS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # by their place as operands
_LOOK_UPS = {"embedding", "gather", "index", "index_select"}  # which read only what they return


def shares(cover: Cover) -> dict[str, float]:
    seconds = {
        name: sum(
            _seconds(op, cover.graph)
            for step in steps
            for op in (step.ops if isinstance(step, Stage) else [step])
            if not (op.is_view or op.is_python)
        )
        for name, steps in steps_by_part(cover).items()
    }
    total = sum(seconds.values()) or 1.0
    return {name: each / total for name, each in seconds.items()}


def _seconds(op: Op, graph: Graph) -> float:
    tensors = [op.result, *([op.result] if op.name in _LOOK_UPS else op.operands)]
    moved = sum(_elements(value, graph) * _item_bytes(value) for value in tensors)
    is_half = any(value.dtype in ("float16", "bfloat16") for value in tensors)
    rate = HALF_FLOPS if is_half else TF32_FLOPS if op.name.startswith("conv") else FLOAT_FLOPS
    return LAUNCH_SECONDS + max(moved / BYTES_A_SECOND, 2 * _products(op, graph) / rate)


def _products(op: Op, graph: Graph) -> float:
    """The multiplications of a matrix product, a convolution, attention or a recurrent layer."""
    operands, results = op.operands, _elements(op.result, graph)
    counts = [_elements(value, graph) for value in operands]
    if op.name in _LEFT_FACTORS:
        return results * graph.largest(operands[_LEFT_FACTORS[op.name]].shape[-1])
    if op.name.startswith("conv") and len(operands) > 1:
        is_transposed = "transpose" in op.name or op.arguments.get("transposed")
        return (counts[0] if is_transposed else results) * math.prod(map(graph.largest, operands[1].shape[1:]))
    if "scaled_dot_product" in op.name:
        return 2 * counts[0] * graph.largest(operands[1].shape[-2])
    if op.name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        weights = sum(count for count, value in zip(counts[1:], operands[1:], strict=True) if len(value.shape) == 2)
        return weights * math.prod(map(graph.largest, operands[0].shape[:-1]))
    return math.sqrt(math.prod(counts) * results) if op.name == "einsum" and len(counts) == 2 else 0


def _elements(value: Value, graph: Graph) -> int:
    return math.prod(map(graph.largest, value.shape))


def _item_bytes(value: Value) -> float:
    return int(bits[0]) / 8 if (bits := re.search(r"\d+", value.dtype or "")) else 1
