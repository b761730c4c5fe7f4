"""The Python around the kernels. Trials and exports run the same text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autotune.codegen.cuda import Candidate
from autotune.fusion.stage import Stage
from autotune.ir.graph import DEVICE, Code, Graph, Op, Value, identifier, values_in
from autotune.ir.sizes import Expression, times

INPUT_LAYOUT = "_layout"  # the strides and run-time sizes of the inputs
# An operand may have other strides than eager's, as a kernel's output is contiguous. These operators would mind.
_ANY_STRIDES = {
    "aten.view.default": "aten.reshape.default",
    "aten.view_as.default": "aten.reshape_as.default",
    "aten._scaled_dot_product_cudnn_attention_backward.default": "runtime.backward_by_cudnn",
}


class Call(NamedTuple):
    results: Sequence[Value]
    text: str
    operands: Sequence[Value]

    @classmethod
    def of_stage(cls, stage: Stage, function: str, rename: Mapping[str, str]) -> "Call":
        text = f"{function}({', '.join(call_arguments(stage, rename))})"
        return cls(list(stage.outputs.values()), text, list(stage.inputs.values()))

    @classmethod
    def of_op(cls, op: Op, rename: Mapping[str, str]) -> "Call":
        return cls([op.result], call_of(op, rename), op.operands)


def launch_code(candidate: Candidate, runs_on: Sequence[tuple[int, int | None]] = ()) -> str:
    """Defines the kernel, and the function that runs it. `runs_on` holds ranges of compute capabilities."""
    stage, kernel = candidate.stage, candidate.name.upper()
    pointers = [f"{name}.data_ptr()" for name in (*stage.inputs, *stage.outputs)]
    lines = [
        *_operand_lines(stage, f"{kernel}.operands"),
        *(f"{name} = {stage.in_place.get(name) or allocation(value)}" for name, value in stage.outputs.items()),
        f"{kernel}.launch({', '.join([DEVICE.text, *pointers, *map(str, stage.sizes.values()), *stage.flags])})",
        *(f"{name} = {allocation(stage.outputs[name], as_traced=True)}.copy_({name})" for name in stage.restrided),
        "if torch.is_grad_enabled():",
        *(f"    {name} = forward_only({', '.join([name, *stage.inputs])})" for name in stage.outputs),
        f"return {', '.join(stage.outputs)}",
    ]
    definition = function(candidate.function, call_parameters(stage), lines)
    limits = f", runs_on={list(runs_on)}" if runs_on else ""
    return f"{kernel} = Kernel(PRELUDES, {text_block(candidate.body)}{limits})\n\n\n{definition}"


def _operand_lines(stage: Stage, checked: str) -> list[str]:
    """Makes the operands dense, unless they are aligned and like some that were."""
    if not stage.inputs:
        return []
    tensors, found = ", ".join(stage.inputs), literal((DEVICE, *map(Code, stage.symbols)))
    tests = [" or ".join(f"{name}.is_nested" for name in stage.inputs), f"_found != {found}", f"not _alike({tensors})"]
    if pointers := [f"{name}.data_ptr()" for name in stage.inputs if name not in stage.updated]:
        tests.append(f"({' | '.join(pointers)}) & 15" if pointers[1:] else f"{pointers[0]} & 15")
    lines = [f"_alike, _found = {checked}.last", *_if_any(tests)]
    for name, value in stage.inputs.items():
        updated = ", updated=True" if name in stage.updated else ""
        lines.append(f"    {name} = dense({name}, {value.shape}, torch.{value.dtype}, {DEVICE.text}{updated})")
    return [*lines, f"    {checked}.remember({found}, {tensors})"]


def input_lines(graph: Graph) -> list[str]:
    """Checks the inputs, and names the device and the run-time sizes."""
    return [*_constant_lines(graph), *_shape_lines(graph), *_condition_lines(graph), _device_line(graph)]


def eager_input_lines(graph: Graph, checked: str) -> list[str]:
    """As `input_lines`, for a call that must be eager. It also names the INPUT_LAYOUT.

    `checked` names a Checked, which only graphs with the same inputs may share.
    """
    inputs = list(values_in(graph.inputs))
    tensors = ", ".join(value.name for value in inputs)
    sizes = dict.fromkeys(name for value in inputs for size in value.shape if (name := getattr(size, "name", None)))
    names = ", ".join([DEVICE.text, *sizes])
    strides = [f"{value.name}.stride()" for value in inputs if len(value.shape) > 1]
    layout = literal(tuple(map(Code, [*strides, *sizes])))
    tests = [f"type({value.name}) not in PLAIN_TENSORS or {value.name}.is_nested" for value in inputs]
    tests.append("_dispatch_modes() or forward_ad._current_level >= 0")  # which the dispatcher's state may not show
    tests.append(f"not _alike({tensors})")
    checks = [*_shape_lines(graph), _device_line(graph), f"require_eager_call({DEVICE.text})"]
    return [
        *_constant_lines(graph),
        f"_alike, _found = {checked}.last",
        *_if_any(tests),
        *(f"    {line}" for line in checks),
        f"    _found = {checked}.remember(({names}, {layout}), {tensors})",
        f"{names}, {INPUT_LAYOUT} = _found",
        *_condition_lines(graph),
    ]


def _if_any(tests: Sequence[str]) -> list[str]:
    return ["if (", f"    {tests[0]}", *(f"    or {test}" for test in tests[1:]), "):"]


def _constant_lines(graph: Graph) -> list[str]:
    return values_check({name: it for name, it in graph.inputs.items() if not isinstance(it, Value | Expression)})


def _shape_lines(graph: Graph) -> list[str]:
    lines = []
    for value in values_in(graph.inputs):
        fixed = tuple((dim, size) for dim, size in enumerate(value.shape) if isinstance(size, int))
        call = f"shape_of({value.name}, {value.name!r}, torch.{value.dtype}, {len(value.shape)}, {fixed})"
        names = [getattr(size, "name", None) or "_" for size in value.shape]
        lines.append(f"[{', '.join(names)}] = {call}" if len(fixed) < len(names) else call)
    return lines


def _condition_lines(graph: Graph) -> list[str]:
    return [f"require({condition}, 'sizes with {condition}')" for condition in graph.conditions]


def _device_line(graph: Graph) -> str:
    return f"{DEVICE.text} = {graph.device_input.name}.device"


def local_names(graph: Graph, expressions: Iterable[str]) -> dict[str, str]:
    """A variable for each of those inputs and weights. `a.b_c` and `a_b.c` get two."""
    names, taken = {}, {*graph.inputs, *graph.sizes, *(op.result.name for op in (*graph.ops, *graph.as_traced.ops))}
    for expression in expressions:
        name = expression if expression in graph.inputs else identifier(expression)
        while name in taken and name != expression:
            name += "_"
        taken.add(name)
        names[expression] = name
    return names


def values_check(compiled_in: Mapping[str, Any]) -> list[str]:
    """The lines that check expressions against the values that were compiled in for them."""
    if not compiled_in:
        return []
    rows = (list(compiled_in), list(map(Code, compiled_in)), list(map(_as_lists, compiled_in.values())))
    return ["require_values(", *(f"    {literal(row)}," for row in rows), ")"]


def step_lines(
    steps: Sequence[Stage | Op],
    kernels: Mapping[str, str],
    *,
    keep: Sequence[Value],
    rename: Mapping[str, str] | None = None,
) -> list[str]:
    """The lines that run the steps. A stage whose key is in `kernels` calls that function; all else calls PyTorch."""
    calls: list[Call] = []
    for step in steps:
        if isinstance(step, Stage) and step.key in kernels:
            calls.append(Call.of_stage(step, kernels[step.key], rename or {}))
        else:
            calls += (Call.of_op(op, rename or {}) for op in (step.ops if isinstance(step, Stage) else [step]))
    return call_lines(calls, keep)


def call_lines(calls: Sequence[Call], keep: Sequence[Value]) -> list[str]:
    """Each intermediate goes as soon as it can, as it would in the original forward."""
    last_use: dict[str, int] = {}
    for position, (results, _, operands) in enumerate(calls):
        last_use.update((value.name, position) for value in results)
        last_use.update((value.name, position) for value in operands if value.name in last_use)
    for value in keep:
        last_use.pop(value.name, None)
    dying: dict[int, list[str]] = {}
    for name, position in last_use.items():
        dying.setdefault(position, []).append(name)
    lines = []
    for position, (results, call, _) in enumerate(calls):
        lines.append(f"{names_of(results)} = {call}")
        if position in dying and position < len(calls) - 1:
            lines.append(f"del {', '.join(dying[position])}")
    return lines


def function(name: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    return f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


def literal(value: Any, rename: Mapping[str, str] | None = None) -> str:
    if isinstance(value, Value):
        return (rename or {}).get(value.name, value.name)
    if isinstance(value, Code):
        return value.text.replace(value.tensor, (rename or {}).get(value.tensor, value.tensor))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(item, rename)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, rename) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def text_block(text: str) -> str:
    """A literal that reads as the text itself wherever that is safe."""
    return repr(text) if '"""' in text or not text.endswith("\n") else f'r"""{text}"""'


def _as_lists(value: Any) -> Any:
    """The value as `require_values` takes it, with an ellipsis for each tensor."""
    if isinstance(value, dict):
        return {str(key): _as_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_lists, value))
    return Code("...") if isinstance(value, Value) else value


def call_of(op: Op, rename: Mapping[str, str]) -> str:
    texts = [literal(value, rename) for value in op.arguments.values()]
    keywords = [
        f"{name}={text}"
        for name, text in list(zip(op.arguments, texts, strict=True))[op.positional :]
        if text != "None"
    ]
    name = _ANY_STRIDES.get(op.function, op.function)
    name = name if op.is_python else f"torch.ops.{name}".replace("torch.ops.runtime.", "")
    return f"{name}({', '.join([*texts[: op.positional], *keywords])})"


def call_parameters(stage: Stage) -> list[str]:
    return [DEVICE.text, *stage.inputs, *stage.symbols, *stage.flags]


def call_arguments(stage: Stage, rename: Mapping[str, str] | None = None) -> list[str]:
    return [
        DEVICE.text,
        *(literal(value, rename) for value in stage.inputs.values()),
        *stage.symbols,
        *map(str, stage.flags.values()),
    ]


def allocation(value: Value, *, as_traced: bool = False) -> str:
    strides = value.strides if as_traced else tuple(times(*value.shape[dim + 1 :]) for dim in range(len(value.shape)))
    return f"uninitialised({value.shape}, {strides}, torch.{value.dtype}, {DEVICE.text})"


def names_of(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)
