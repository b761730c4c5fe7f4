"""--vary: whether a constant can be a run-time size, and the sizes of its range at which to time and to gate."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from autotune.errors import InputError
from autotune.frontend.problem.loaded import META, LoadedProblem, shapes_of
from autotune.frontend.problem.source import Problem, blaming
from autotune.runtime import comparable

Sizes = Mapping[str, int]  # a value for each constant that varies

FARTHEST_STEP = 128  # to the next size that a model takes, where it needs a multiple of something


def timed_sizes(problem: LoadedProblem) -> list[Sizes]:
    """The sizes to time: the high ends, geometric middles and low ends. Without --vary, the problem as it is."""
    ranges = problem.source.vary.items()
    rows = [{name: _along(low, high, share) for name, (low, high) in ranges} for share in (1, 1 / 2, 0)]
    return _that_run(problem, rows) if ranges else [{}]


def gated_sizes(problem: LoadedProblem) -> list[Sizes]:
    """The sizes to gate: those that are timed, the corners, the ends' neighbours, and odd sizes between."""
    ranges = problem.source.vary
    if not ranges:
        return []
    corners = [dict(zip(ranges, ends, strict=True)) for ends in itertools.product(*ranges.values())]
    columns = []
    for column, (low, high) in enumerate(ranges.values()):  # rotated, so that a small size meets a large one
        inside = [low + 1, _along(low, high, 1 / 4), _along(low, high, 3 / 4), (low + high) // 2 | 1, high - 1]
        columns.append([inside[(row + 2 * column) % len(inside)] for row in range(len(inside))])
    between = [dict(zip(ranges, row, strict=True)) for row in zip(*columns, strict=True)]
    return _that_run(problem, [*timed_sizes(problem), *corners[:: 1 + len(corners) // 9], *between])


def described(points: Sequence[Sizes]) -> str:
    """The sizes as in "length=16, 257, 4096" or "(rows, length)=(1, 16), (8, 257)"."""

    def listed(items: Iterable[object]) -> str:
        text = ", ".join(map(str, items))
        return f"({text})" if len(points[0]) > 1 else text

    return f"{listed(points[0])}={', '.join(map(listed, sorted(tuple(sizes.values()) for sizes in points)))}"


def require_run_time_sizes(source: Problem) -> None:
    """Each constant must size an input, and be unknown to the model, which has to serve the whole range."""
    if not source.vary:
        return
    as_written = LoadedProblem(replace(source, vary={}), META)
    for name in source.vary:
        if type(as_written.namespace[name]) is not int:
            raise InputError(f"--vary needs an integer, and {name} is a {type(as_written.namespace[name]).__name__}.")
    problem = LoadedProblem(source, META)
    shapes = shapes_of(problem.inputs())
    for name, (low, high) in source.vary.items():
        flag, lowest = f"--vary {name}={low}:{high}", problem.at({name: low})
        if _weight_shapes(lowest) != _weight_shapes(problem):
            raise InputError(f"{flag}: {name} shapes the model's weights, so it cannot change at run time.")
        if model_signature(lowest) != model_signature(problem):
            raise InputError(f"{flag}: {name} goes into the model's constructor, so it cannot change at run time.")
        if all(shapes_of(problem.at({name: size}).inputs()) == shapes for size in (low, (low + high) // 2)):
            raise InputError(f"{flag}: {name} decides no size of an input.")
        if _failure(as_written):  # it needs real values, or is broken: the tracer will say which
            continue
        for size in (high, low):
            if failure := _failure(problem.at({name: size})):
                raise InputError(f"{flag}: the model itself fails at {name}={size}. {failure}")
        if failure := _failure(lowest, hidden=[name, *derived_constants(problem, [name])]):
            raise InputError(
                f"{flag}: the model reads a constant that follows {name}. Take it from an input's shape. {failure}"
            )


def derived_constants(problem: LoadedProblem, names: Iterable[str]) -> list[str]:
    """The other numbers of the file that change with those that vary."""
    lowest = problem.at({name: problem.source.vary[name][0] for name in names}).namespace
    numbers = (name for name, value in problem.namespace.items() if _is_numbers(value))
    return [name for name in numbers if name not in problem.source.vary and problem.namespace[name] != lowest.get(name)]


def model_signature(problem: LoadedProblem) -> object:
    """A value that is equal for problems that one instance of the model serves."""
    return comparable(problem.init_inputs()), _weight_shapes(problem)


def _weight_shapes(problem: LoadedProblem) -> object:
    model = problem.model()
    return shapes_of([*model.parameters(), *model.buffers()])


def _along(low: int, high: int, share: float) -> int:
    """A size on a logarithmic scale. It is odd between the ends, so that no tile or vector divides it."""
    if share in (0, 1):
        return high if share else low
    return min(high, int(low * (high / low) ** share) | 1)


def _that_run(problem: LoadedProblem, rows: Sequence[Sizes]) -> list[Sizes]:
    """Each size moves up to the next that the model takes. No row is given twice."""
    ranges = problem.source.vary

    def runs(sizes: Sizes) -> bool:
        return not _failure(problem.at(sizes, META))

    def next_taken(name: str, size: int) -> int:
        high = ranges[name][1]
        return next((each for each in range(size, high)[:FARTHEST_STEP] if runs({name: each})), high)

    if runs({}):  # or it cannot be asked without real values
        moved = ({name: next_taken(name, size) for name, size in row.items()} for row in rows)
        rows = list(filter(runs, moved))
    return list({tuple(row.values()): row for row in rows}.values())


def _failure(problem: LoadedProblem, hidden: Sequence[str] = ()) -> str | None:
    """Why the model does not run, once those of its file's globals are gone."""
    from autotune.frontend.fake_call import FakeCall  # with it comes dynamo, for which a worker would wait a second

    try:
        model, inputs = problem.model(), problem.inputs()
        for name in hidden:
            problem.namespace.pop(name, None)
        with blaming(problem.path), (call := FakeCall(model, inputs, "cpu", {})).running():
            model(*call.inputs)
    except InputError as error:
        return str(error)
    return None


def _is_numbers(value: object) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, tuple | list) else isinstance(value, int | float)
