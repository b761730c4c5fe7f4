"""Grouping a program's steps, so that stages that follow each other are launched by one native call."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from autotune.frontend.plan import stays_dense
from autotune.fusion.cover import Cover
from autotune.fusion.joins import EMPTY, joined_by
from autotune.fusion.stage import Stage
from autotune.ir.graph import Op, Value, values_in
from autotune.ir.sizes import times


@dataclass(eq=False)
class Group:
    stages: list[Stage] = field(default_factory=list)
    made: dict[str, Value] = field(default_factory=dict)  # by its own name, and by those of its reshaped views
    read: set[Value] = field(default_factory=set)  # the tensors behind its stages' operands
    updated: set[Value] = field(default_factory=set)
    empties: dict[Value, Op] = field(default_factory=dict)  # the joined tensors whose first piece it writes

    def memory_of(self, value: Value) -> Value:
        return self.made.get(value.name, value)

    @property
    def operands(self) -> list[Value]:
        given = (value for stage in self.stages for value in stage.inputs.values() if value.name not in self.made)
        return list({value.name: value for value in given}.values())

    @property
    def continued(self) -> list[Value]:
        """The joined tensors among its operands to which it adds pieces."""
        written = [joined_by(stage) for stage in self.stages]
        return [value for value in self.operands if value in written]

    def results(self, needed: Collection[str]) -> list[Value]:
        """Those of its tensors that outlive it, given the names that any step takes and the graph returns."""
        return [value for name, value in self.made.items() if name == value.name and name in needed]


def scheduled(cover: Cover, keys: Collection[str], starts: Iterable[Stage] = ()) -> list[Group | Op]:
    """The steps, with those stages in groups and the others as PyTorch's operations.

    A view is taken only when it is needed, so that it parts no group. Each of `starts` begins a new one.
    """
    firsts = set(map(id, starts))
    steps: list[Group | Op] = []
    views: dict[str, Op] = {}  # that have not been taken yet
    taken: set[str] = set()
    viewed = {op.result.name: op for op in cover.graph.ops if op.is_view}

    def behind(values: Iterable[Value]) -> Iterator[Op]:
        for value in values:
            if view := views.pop(value.name, None):
                taken.add(value.name)
                yield from (*behind(view.operands), view)

    def reaches(value: Value, group: Group) -> bool:
        view = views.get(value.name)
        return value.name in group.made or bool(view and any(reaches(each, group) for each in view.operands))

    def reshaped(value: Value, group: Group) -> Value | None:
        """The group's tensor that this is, but for its shape."""
        chain, source = [], value
        while source.name not in group.made:
            view = views.get(source.name)
            if not view or view.result.dtype != (source := view.operands[0]).dtype:
                return None
            if view.name in ("as_strided", "neg_view") or times(*view.result.shape) != times(*source.shape):
                return None
            chain.append(view)
        keeps_order = all(map(stays_dense, chain)) or (value.is_contiguous and source.is_contiguous)
        return group.made[source.name] if keeps_order else None

    def owner(value: Value) -> Value:
        view = viewed.get(value.name)
        return owner(view.operands[0]) if view else value

    def memory_of(stage: Stage) -> tuple[set[Value], set[Value]]:
        updated = {owner(stage.inputs[name]) for name in stage.updated} - {joined_by(stage)}  # which is never copied
        return set(map(owner, stage.inputs.values())), updated

    def is_apart(stage: Stage, group: Group) -> bool:
        """An operand that has to be copied is so before the first launch, and must not miss a later write.

        One that is written to cannot be copied, so no other stage may take it for aligned.
        """
        read, updated = memory_of(stage)
        return read.isdisjoint(group.updated) and updated.isdisjoint(group.read)

    def add(stage: Stage) -> None:
        inputs, group, joined = list(stage.inputs.values()), steps[-1] if steps else None, joined_by(stage)
        empty = views.pop(joined.name) if joined and getattr(views.get(joined.name), "function", "") == EMPTY else None
        if isinstance(group, Group) and id(stage) not in firsts and not _ends_a_group(group.stages[-1]):
            inner = {it.name: reshaped(it, group) for it in inputs if reaches(it, group)}
            if all(inner.values()) and is_apart(stage, group):
                group.made |= inner  # type: ignore[arg-type]
                steps[-1:] = [*behind(it for it in inputs if it.name not in inner), group]
            else:
                group = None
        else:
            group = None
        if group is None:
            steps.extend([*behind(inputs), group := Group()])
        group.stages.append(stage)
        read, updated = memory_of(stage)
        group.read |= read
        group.updated |= updated
        group.made |= {value.name: value for value in stage.outputs.values()}
        group.made |= {stage.outputs[name].name: stage.inputs[given] for name, given in stage.in_place.items()}
        if empty:
            group.empties[empty.result], group.made[empty.result.name] = empty, empty.result
        if joined:  # all its states are one tensor in the group, and get their own names only outside it
            memory = group.made[stage.output.name] = group.memory_of(joined)
            views[stage.output.name] = Op(stage.output, "aten.alias.default", {"self": memory}, 1, is_view=True)

    for step in cover.steps:
        if isinstance(step, Stage) and step.key in keys:
            add(step)
            continue
        for op in step.ops if isinstance(step, Stage) else [step]:
            if (op.is_view and not op.mutates) or op.function == EMPTY:
                views |= {} if op.result.name in taken else {op.result.name: op}
            else:
                steps.extend([*behind(op.operands), op])
    return [*steps, *behind(values_in(cover.graph.outputs))]


def _ends_a_group(stage: Stage) -> bool:
    return bool(stage.restrided or (stage.in_place and not joined_by(stage)))
