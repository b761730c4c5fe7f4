"""Which of the operations behind a score's masks and biases are computed for each score, and so need no memory."""

from collections.abc import Iterator

from autotune.fusion.chain import COPIES
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.ir.graph import Op, Value
from autotune.ir.pointwise import argument_names, expression
from autotune.ir.sizes import times
from autotune.kernels.attention.pattern import Pattern

MAX_OPERATIONS = 96

# An instruction or two each.
_CHEAP = {
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill", "floor_divide", "remainder"),
    *(f"{kind}{name}" for kind in ("", "bitwise_", "logical_") for name in ("and", "or", "xor", "not")),
    *("to", "to_copy", "type_as", "clone", "copy", "fill", "zero", "zeros_like", "ones_like", "full_like"),
}
_CONSTANTS = {"arange", "eye", "zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "scalar_tensor"}
_LAYOUTS = {*COPIES, *_CONSTANTS, "tril", "triu", "repeat", "repeat_interleave", "tile", "constant_pad_nd"}
_LOOK_UPS = {"index", "embedding", "index_select", "gather"}


def side_choices(pattern: Pattern, around: Neighbourhood) -> Iterator[list[Op]]:
    """Ever fewer operations: with the look-ups, without them, and only views."""
    tried: list[list[Op]] = []
    for names in (_LAYOUTS | _LOOK_UPS, _LAYOUTS, None):
        if (ops := _behind(pattern, around, names)) not in tried:
            tried.append(ops)
            yield ops


def _behind(pattern: Pattern, around: Neighbourhood, names: set[str] | None) -> list[Op]:
    values, found = list(pattern.side_operands), set[Op]()
    scores = times(*pattern.outer, pattern.queries, pattern.keys)

    def pays(op: Op) -> bool:
        if names is None or not around.can_join(op, pattern.ops[-1]):
            return False
        is_by_key = op.name in COPIES and op.result.shape[-2:] == (pattern.queries, pattern.keys)
        if is_by_key and around.graph.is_live and op.operands[0].strides[-1:] not in ((0,), (1,)):
            return False  # the copy puts a row's keys side by side
        is_no_more_work = times(*op.result.shape) == scores and around.has_one_user(op.result)
        return (op.name in _CHEAP or is_no_more_work) if expression(op) else op.name in names

    for value in values:
        op = around.producer(value)
        if op and op not in found and len(found) < MAX_OPERATIONS and (around.is_transparent(op) or pays(op)):
            found.add(op)
            values += _read_by(op)
    # The list that `split` gives is in no memory.
    whole = [around.producer(op.operands[0]) for op in found if op.name == "getitem"]
    return around.in_order([*found, *filter(None, whole)])


def _read_by(op: Op) -> list[Value]:
    """The operands, less those that give only a shape or a type."""
    if code := expression(op):
        return [each for name in argument_names(code) if isinstance(each := op.arguments[name], Value)]
    return [] if op.name in _CONSTANTS else op.operands
