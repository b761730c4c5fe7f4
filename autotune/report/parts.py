"""A run's table of parts: where the time goes, what became of each part, and why it stayed in PyTorch."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from autotune.fusion.parts import Part
from autotune.measure.results import TIE, Cause
from autotune.search.store.records import Run, StageResult

Row = dict[str, Any]
REASONS = NO_TEMPLATE, SLOWER, WRONG, UNTRIED = "no template", "slower", "wrong", "untried"
NAMED = 3  # parts for each reason, in a sentence
_FAILURES: dict[str | None, str] = {
    Cause.COMPILE: "did not compile",
    Cause.LAUNCH: "did not launch",
    Cause.CRASH: "crashed",
    Cause.TIMEOUT: "timed out",
    Cause.MEMORY: "ran out of memory",
    Cause.WRONG: "gave a wrong result",
    Cause.STRAY_WRITE: "wrote outside its results",
}


def table(run: Run) -> list[Row]:
    """A row for each part, the largest share of eager's time first. Its times are those of all its repeats."""
    results = {stage.name: stage for stage in run.winner.stages} if run.winner else {}
    total_ms, rows = eager_total(run.parts), []
    for part in run.parts or _parts_by_name(run):
        result = results.get(part.name)
        outcome = _outcome(run, part, result)
        eager_ms = part.eager_ms or (result.eager_ms if result else None)
        times = {"eager_ms": eager_ms, "floor_ms": part.floor_ms, "best_ms": outcome.pop("best_ms", None)}
        times["ms"] = eager_ms if "reason" in outcome else times["best_ms"]
        row = _described(part) | {name: ms and ms * part.repeats for name, ms in times.items()}
        row["share"] = part.eager_ms * part.repeats / total_ms if part.eager_ms else None
        rows.append(row | outcome | ({} if run.parts or not part.template else {"repeats": None}))
    return sorted(rows, key=lambda row: (-(row["share"] or 0), -(row["ms"] or 0)))


def estimated_table(parts: Sequence[Part], shares: Mapping[str, float]) -> list[Row]:
    """The same rows for a plan, of which nothing is measured."""
    rows = [
        _described(part) | {"share": shares[part.name], "reason": None if part.template else NO_TEMPLATE}
        for part in parts
    ]
    return sorted(rows, key=lambda row: -row["share"])


def is_profile_of(stored: Sequence[Part], planned: Sequence[Part]) -> bool:
    """Whether the stored parts have times, and are the planned ones at the same sizes."""
    old, new = ({part.name: (list(part.ops), part.shape, part.repeats) for part in each} for each in (stored, planned))
    return old == new and eager_total(stored) > 0


def eager_total(parts: Iterable[Part]) -> float:
    return sum((part.eager_ms or 0) * part.repeats for part in parts)


def left_to_pytorch(rows: Sequence[Row]) -> str:
    """A sentence on what stays in PyTorch, by reason."""
    clauses: list[str] = []
    for reason in REASONS:
        if left := [row for row in rows if row["reason"] == reason]:
            names = list(dict.fromkeys(row["name"] if row["template"] else row["ops"][0] for row in left))
            more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
            share = sum(row["share"] or 0 for row in left)
            size = f", {percent(share)}" + " of eager's time" * (not clauses) if share else ""
            clauses.append(f"{', '.join(names[:NAMED])}{more} ({reason}{size})")
    return f"Left to PyTorch: {'; '.join(clauses) or 'nothing'}."


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def short_line(line: str) -> str:
    """A source line without the folders of an absolute path."""
    return line.rpartition("/")[2] if line.startswith("/") else line


def folded(paths: Iterable[str]) -> list[str]:
    """Module paths in as few patterns as a shell would expand to them: `layers.{0..15}.attn.{k_proj,v_proj}`."""
    patterns = [tuple(path.split(".")) for path in dict.fromkeys(paths) if path]
    depths = range(max(map(len, patterns), default=0))
    for numbers_only, depth in itertools.product((True, False), reversed(depths)):
        alike: dict[tuple[tuple[str, ...], ...], list[str]] = defaultdict(list)
        for pattern in patterns:
            word = pattern[depth] if depth < len(pattern) else ""
            if word.isdecimal() if numbers_only else word and not word.startswith("{"):
                alike[pattern[:depth], pattern[depth + 1 :]].append(word)
            else:
                alike[pattern,] = []
        patterns = [(*key[0], _braces(words), *key[1]) if words else key[0] for key, words in alike.items()]
    return [".".join(pattern) for pattern in patterns]


def _described(part: Part) -> Row:
    """A row with what a reader knows a part by, and nothing yet on its time or its outcome."""
    row = {"name": part.name, "template": part.template, "ops": list(part.ops), "shape": part.shape}
    unknown = ("share", "eager_ms", "ms", "best_ms", "floor_ms", "trial", "config", "reason", "detail")
    return row | {"modules": folded(part.modules), "line": part.line, "repeats": part.repeats} | dict.fromkeys(unknown)


def _braces(words: Sequence[str]) -> str:
    if len(words) == 1:
        return words[0]
    if not all(word.isdecimal() and word == str(int(word)) for word in words):
        return f"{{{','.join(words)}}}"
    numbers = sorted(map(int, words))
    first, last, step = numbers[0], numbers[-1], numbers[1] - numbers[0]
    if len(numbers) > 2 and numbers == list(range(first, last + 1, step)):
        return f"{{{first}..{last}{f'..{step}' * (step > 1)}}}"
    return f"{{{','.join(map(str, numbers))}}}"


def _parts_by_name(run: Run) -> list[Part]:
    """All that is known of the parts of a run that has stored none."""
    stages, others = (run.winner.stages, run.winner.library_ops) if run.winner else ((), ())
    names = dict.fromkeys([stage.name for stage in stages] + [trial.stage for trial in run.trials])
    parts = [Part(name, name.rpartition("_")[0] or name, (), "", [""], "") for name in names]
    return parts + [Part(name, None, [name], "", [""] * count, "") for name, count in Counter(others).items()]


def _outcome(run: Run, part: Part, result: StageResult | None) -> Row:
    """The kernel that runs a part, or else the reason why PyTorch does. `best_ms` is of one occurrence."""
    if part.template is None:
        return {"reason": NO_TEMPLATE}
    winner, whole = run.winner, run.winner and run.winner.result
    if winner and result and result.fastest is not None and (trial := run.trial(result.fastest)):
        ms = result.ms or trial.verdict.ms or 0.0
        if winner.submission and result.trial is not None:
            # A winner that was gated again may have other knobs than its trials had.
            return {"best_ms": ms, "trial": trial.number, "config": dict(winner.kernels.get(part.name, trial.config))}
        ours = f"our best takes {ms * part.repeats:.4g} ms"
        if result.trial is None and result.eager_ms and ms > TIE * result.eager_ms:
            return {"best_ms": ms, "reason": SLOWER, "detail": ours}
        if whole and not whole.verdict.passed:
            return {"reason": WRONG, "detail": f"the model failed the whole gate: {whole.verdict.detail}"}
        if whole or result.trial is None:
            return {"best_ms": ms, "reason": SLOWER, "detail": f"{ours}, but the whole model is faster without it"}
    trials = [trial for trial in run.trials if trial.stage == part.name]
    rejected = winner.rejected if winner else {}
    if number := [trial.number for trial in trials if trial.number in rejected][:1]:
        return {"reason": WRONG, "detail": f"trial {number[0]} failed the whole gate: {rejected[number[0]]}"}
    if times := [trial.verdict.ms for trial in trials if trial.verdict.ms]:
        detail = f"our best takes {min(times) * part.repeats:.4g} ms, but is in no verified model yet"
        return {"best_ms": min(times), "reason": UNTRIED, "detail": detail}
    if failed := next((trial for trial in trials if trial.verdict.cause), None):
        failure = _FAILURES.get(failed.verdict.cause, "failed")
        return {"reason": WRONG, "detail": f"trial {failed.number} {failure}: {failed.verdict.detail}"}
    return {"reason": UNTRIED, "detail": "the search ended before its first trial"}
