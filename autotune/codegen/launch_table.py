"""The table from which one native call launches a group's stages."""

from collections.abc import Mapping, Sequence

from autotune.codegen.buffers import Lifetime, planned
from autotune.codegen.schedule import Group
from autotune.fusion.stage import Stage
from autotune.ir.graph import Code, Graph, Value
from autotune.ir.pointwise import element_bytes
from autotune.ir.sizes import Size, times


class LaunchTable:
    """The words of the call are pointers to the `operands`, the `updated` ones and the results, and then `numbers`."""

    def __init__(self, group: Group, results: Sequence[Value], graph: Graph) -> None:
        self._stages = group.stages
        lifetimes: dict[str, Lifetime] = {}
        for at, stage in enumerate(group.stages):
            made = (value for name, value in stage.outputs.items() if name not in stage.in_place)
            for value in (*made, *(value for value in stage.inputs.values() if value in group.empties)):
                lifetimes[value.name] = Lifetime(times(element_bytes(value.dtype), *value.shape), at, at)
            for name in {group.memory_of(value).name for value in stage.inputs.values()} & lifetimes.keys():
                lifetimes[name] = lifetimes[name]._replace(last=at)
        kept = {value.name: lifetimes.pop(value.name)._replace(last=len(group.stages)) for value in results}
        buffers = planned(lifetimes, kept, graph.largest)
        self._buffers = [buffer for buffer in buffers if buffer.result is None]

        updated = {stage.inputs[name].name for stage in group.stages for name in stage.updated}
        self.operands = [value for value in group.operands if value.name not in updated]
        self.updated = [value for value in group.operands if value.name in updated]
        self._sizes = list(dict.fromkeys(number for stage in group.stages for number in _numbers_of(stage)))
        words: list[object] = [*(value.name for value in (*self.operands, *self.updated, *results)), *self._sizes]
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

    @property
    def numbers(self) -> tuple[Size | Code, ...]:
        """The stages' sizes and flags, and the bytes of each buffer."""
        bytes_ = (Code(f"max({sizes})") if len(sizes := each.sizes) > 1 else sizes[0] for each in self._buffers)
        return *self._sizes, *bytes_

    def launches(self, kernels: Mapping[str, str]) -> list[str]:
        """The source of each launch. `kernels` has an expression for each stage's key."""
        rows = zip(self._stages, self._idle, self._positions, strict=True)
        return [f"({kernels[stage.key]}, {idle}, {positions})" for stage, idle, positions in rows]

    @property
    def counts(self) -> str:
        return f"words={self._words}, buffers={len(self._buffers)}"


def _numbers_of(stage: Stage) -> list[Size]:
    return [*stage.sizes.values(), *stage.flags.values()]
