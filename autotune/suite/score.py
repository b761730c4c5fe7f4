"""The scoreboard's figures. Every problem counts, and one without a submission counts as eager's time."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePath
from statistics import geometric_mean

from autotune.measure.results import TIE
from autotune.report.summaries import Report
from autotune.suite.row import Row, Status

_GPU_ONLY = ("fast_1", "fast_2", "speedup", "over_tf32", "over_compile", "compile_speedup", "floor_speedup")
_NOT_SHOWN = ("asked", "known", "families", "made_by", "checksum", "tf32_share")


def scoreboard(rows: Mapping[str, Row], *, on_gpu: bool, outdated: Collection[str] = ()) -> Report:
    """The rows' figures, with a summary of all, of each folder and of each card. Problems go by their names."""
    lines = [_line(name, row, on_gpu) | {"outdated": name in outdated} for name, row in rows.items()]

    def summaries(groups: Sequence[str | None]) -> Report:
        names = list(dict.fromkeys(filter(None, groups)))
        members = {name: [line for line, group in zip(lines, groups, strict=True) if group == name] for name in names}
        return {name: _summary(members[name], on_gpu) for name in names} if len(names) > 1 else {}

    return {
        "on_gpu": on_gpu,
        "rows": lines,
        "summary": _summary(lines, on_gpu),
        "by_folder": summaries([f"{PurePath(name).parent}/" for name in rows]),
        "by_device": summaries([row.device for row in rows.values()]),
    }


def _line(name: str, row: Row, on_gpu: bool) -> Report:
    is_tuned = row.status == Status.TUNED
    speedup = row.eager_ms / row.ms if is_tuned and row.eager_ms and row.ms else 1.0
    stored = {key: value for key, value in asdict(row).items() if key not in _NOT_SHOWN}
    return {
        "problem": name,
        **stored,
        "eager_tf32_ms": row.eager_ms and row.tf32_share and row.eager_ms * row.tf32_share,
        "library_call": None if row.status == Status.PENDING else not is_tuned or bool(row.library_ops),
        "speedup": speedup if on_gpu else None,
        "slower_than_eager": TIE * speedup < 1 if on_gpu else None,
    }


def _summary(lines: Sequence[Report], on_gpu: bool) -> Report:
    statuses = Counter(line["status"] for line in lines)
    compiled = [line for line in lines if line["compile_ms"] and line["eager_ms"]]
    floored = [line for line in lines if line["floor_ms"] and line["eager_ms"]]
    with_tf32 = [line for line in lines if line["eager_tf32_ms"]]
    counts = {
        "problems": len(lines),
        **{status.value: statuses[status] for status in Status},
        "no_library_call": sum(line["library_call"] is False for line in lines),
        "constant_output": sum(bool(line["constant_output"]) for line in lines),
        "outdated": sum(line["outdated"] for line in lines),
        "devices": sorted({line["device"] for line in lines if line["device"]}),
        "with_tf32": len(with_tf32),
        "with_compile": len(compiled),
        "with_floor": len(floored),
    }
    if not on_gpu:
        return counts | dict.fromkeys(_GPU_ONLY)
    return counts | {
        **{f"fast_{bar}": sum(line["speedup"] > bar for line in lines) / len(lines) for bar in (1, 2)},
        "speedup": _mean(line["speedup"] for line in lines),
        "over_tf32": _mean(line["speedup"] * line["eager_tf32_ms"] / line["eager_ms"] for line in with_tf32),
        "over_compile": _mean(line["speedup"] * line["compile_ms"] / line["eager_ms"] for line in compiled),
        "compile_speedup": _mean(line["eager_ms"] / line["compile_ms"] for line in compiled),
        "floor_speedup": _mean(line["eager_ms"] / line["floor_ms"] for line in floored),
    }


def _mean(ratios: Iterable[float]) -> float | None:
    return geometric_mean(listed) if (listed := list(ratios)) else None
