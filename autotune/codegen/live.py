"""A live graph with its kernels, as the text that runtime/live loads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from autotune.codegen.buffers import Lifetime, planned
from autotune.codegen.python import allocation, call_of, function, literal
from autotune.codegen.schedule import Group, scheduled
from autotune.frontend.live.plan import LivePlan
from autotune.fusion.stage import Stage
from autotune.ir.graph import DEVICE, Code, Graph, Op, Value, values_in
from autotune.ir.pointwise import element_bytes
from autotune.ir.sizes import Expression, Size, times


def live_text(plan: LivePlan, stages: Sequence[str]) -> str:
    """Defines `unmet`, `forward` and REPLAY. Those stages run our kernels, and all else runs in PyTorch."""
    graph, names = plan.tuned.graph, {plan.stages[name].key: name for name in stages}
    steps = scheduled(plan.tuned, names)
    literals = {value.name for step in steps for value in step.operands if value.constant is not None}
    rename = {text: f"_constant_{at}" for at, text in enumerate(sorted(literals))}
    definitions = [f"{name} = {text}\n" for text, name in rename.items()]

    last_use = {value.name: at for at, step in enumerate(steps) for value in step.operands}
    last_use |= {value.name: len(steps) for value in values_in(graph.outputs)}
    lines, dying = size_lines(graph), defaultdict(list)
    lines += [f"{name} = {name}.to({DEVICE.text})" for name in sorted(plan.live.on_host & _operands_of(steps))]
    for at, step in enumerate(steps):
        if isinstance(step, Op):
            made = [step.result]
            lines.append(f"{step.result.name} = {call_of(step, rename)}")
        else:
            made = [value for name, value in step.made.items() if name == value.name and name in last_use]
            made += [step.stages[-1].outputs[name] for name in step.stages[-1].restrided]
            writer = _GroupWriter(step, made := list(dict.fromkeys(made)), graph)
            definitions.append(f"LAUNCHES_{at} = {writer.definition(names)}\n")
            lines += writer.lines(f"LAUNCHES_{at}", rename)
        for value in made:  # each goes as soon as it can, as it would in the model's own forward
            dying[last_use.get(value.name, at)].append(value.name)
        lines += [f"del {', '.join(dict.fromkeys(dying[at]))}"] * bool(dying[at])
    results = map(_as_traced, graph.outputs, graph.as_traced.outputs)
    lines.append(f"return [{', '.join(results)}]")
    forward = function("forward", list(graph.inputs), lines)
    return "\n\n".join(["".join(definitions), _unmet(plan), forward, f"REPLAY = {_replay_arguments(plan)}\n"])


class _GroupWriter:
    """The words of a group's call are its operands, what it writes, its sizes, and the bytes of each buffer."""

    def __init__(self, group: Group, results: Sequence[Value], graph: Graph) -> None:
        self._stages, self.results = group.stages, results
        lifetimes: dict[str, Lifetime] = {}
        for at, stage in enumerate(group.stages):
            for value in (value for name, value in stage.outputs.items() if name not in stage.in_place):
                lifetimes[value.name] = Lifetime(times(element_bytes(value.dtype), *value.shape), at, at)
            for name in {group.memory_of(value).name for value in stage.inputs.values()} & lifetimes.keys():
                lifetimes[name] = lifetimes[name]._replace(last=at)
        kept = {value.name: lifetimes.pop(value.name)._replace(last=len(group.stages)) for value in results}
        buffers = planned(lifetimes, kept, graph.largest)
        self._buffers = [buffer for buffer in buffers if buffer.result is None]

        updated = {stage.inputs[name].name for stage in group.stages for name in stage.updated}
        self._operands = [value for value in group.operands if value.name not in updated]
        self._written = [*(value for value in group.operands if value.name in updated), *results]
        self._sizes = list(dict.fromkeys(number for stage in group.stages for number in _numbers_of(stage)))
        words: list[object] = [*(value.name for value in (*self._operands, *self._written)), *self._sizes]
        position = {word: at for at, word in enumerate(words, 1)}
        for buffer in buffers:
            at = position[buffer.result] if buffer.result else len(words) + 1 + self._buffers.index(buffer)
            position |= dict.fromkeys(buffer.tensors, at)
        self._words = len(words) + len(self._buffers)
        numbered = list(enumerate(self._buffers, len(words) + 1))  # the largest first
        self._idle = [next((n for n, it in numbered if it.is_free(at, at)), 0) for at in range(len(group.stages))]
        self._positions = [
            [position[group.memory_of(value).name] for value in (*stage.inputs.values(), *stage.outputs.values())]
            + [position[number] for number in _numbers_of(stage)]
            for stage in group.stages
        ]

    def definition(self, names: Mapping[str, str]) -> str:
        launches = list(zip((names[stage.key] for stage in self._stages), self._idle, self._positions, strict=True))
        return f"Launches({launches}, words={self._words}, buffers={len(self._buffers)})"

    def lines(self, name: str, rename: Mapping[str, str]) -> Iterator[str]:
        yield from (f"{value.name} = {allocation(value)}" for value in self.results)
        bytes_ = [Code(f"max({sizes})") if len(sizes := each.sizes) > 1 else sizes[0] for each in self._buffers]
        arguments = tuple(self._operands), tuple(self._written), (*self._sizes, *bytes_)
        yield f"{name}{literal(arguments, rename)}"
        for value in map(self._stages[-1].outputs.__getitem__, self._stages[-1].restrided):
            yield f"{value.name} = {allocation(value, as_traced=True)}.copy_({value.name})"
        for output, given in self._stages[-1].in_place.items():
            yield f"{self._stages[-1].outputs[output].name} = {self._stages[-1].inputs[given].name}"


def _numbers_of(stage: Stage) -> list[Size]:
    return [*stage.sizes.values(), *stage.flags.values()]


def _operands_of(steps: Sequence[Group | Op]) -> set[str]:
    return {value.name for step in steps if isinstance(step, Group) for value in step.operands}


def size_lines(graph: Graph) -> list[str]:
    """Names the run-time sizes that are no arguments."""
    return [
        f"{size} = {value.name}.shape[{dim}]"
        for value in values_in(graph.inputs)
        for dim, size in enumerate(value.shape)
        if isinstance(size, Expression) and size.name and size.name not in graph.inputs
    ]


def _as_traced(output: object, traced: object) -> str:
    if isinstance(traced, Value) and traced.shape and traced.strides and None not in traced.strides:
        return f"with_strides({literal(output)}, {traced.strides})"
    return literal(output)


def _unmet(plan: LivePlan) -> str:
    """What Dynamo may not guard: its integers can have any sign, and it does not look at cuDNN's flag."""
    graph = plan.tuned.graph
    conditions = [*(f"{name} > 0" for name in graph.sizes), *map(str, graph.conditions), *plan.live.flags]
    lines = [line for each in conditions for line in (f"if not ({each}):", f"    return {each!r}")]
    is_of_sizes = bool(graph.sizes)
    return function("unmet", list(graph.inputs) if is_of_sizes else ["*_"], [*size_lines(graph), *lines, "return None"])


def _replay_arguments(plan: LivePlan) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {"static": [], "copied": [], "sizes": []}
    for at, (name, given) in enumerate(plan.tuned.graph.inputs.items()):
        kind = "sizes" if not isinstance(given, Value) else "static" if name in plan.live.static else "copied"
        positions[kind].append(at)
    return positions
