"""Results as JSON-ready dictionaries, and the sentences that explain them."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from autotune.frontend.plan import Plan
from autotune.frontend.problem.source import vary_flags
from autotune.fusion.parts import parts_of
from autotune.fusion.space import Space
from autotune.measure.results import ModelResult
from autotune.options import GATES
from autotune.report import estimate, parts
from autotune.search.store.location import InDatabase, Location, name_of
from autotune.search.store.records import Run, Trial, Winner

Report = dict[str, Any]
TOP_TRIALS = 10
HOST_NOTICE = "The kernels ran on the host, so these times say nothing about a GPU."


def of_plan(plan: Plan, spaces: Mapping[str, Space], runs: Sequence[Run] = ()) -> Report:
    """A plan, with the times of the first of `runs` that has profiled these very parts, or else with estimates."""
    names = {stage.key: name for name, stage in plan.stages.items()}
    # Listing one space can take seconds, and a whole network has a hundred.
    most_listed = 150_000 if len(spaces) <= 2 else max(500, 20_000 // len(spaces))
    counts = {name: space.count(most_listed) for name, space in spaces.items()}
    variants = {
        name: [each.knobs[0].default for each in space.variants if each.knobs and each.knobs[0].name == "VARIANT"]
        for name, space in spaces.items()
    }
    stages = [
        {
            "name": names[stage.key],
            "template": stage.template,
            "variants": variants[names[stage.key]],
            "ops": stage.op_names,
            "replaces": [op.result.name for op in stage.ops],
            "output": [size if isinstance(size, int) else str(size) for size in stage.output.shape],
            "configs": counts[names[stage.key]],
            "launches": stage.launches,
        }
        for stage in plan.tuned.stages
    ]
    report: Report = {"stages": stages, "library_ops": plan.library_ops, "shrunk": dict(plan.shrunk)}
    planned = parts_of(plan.tuned)
    if run := next((run for run in runs if parts.is_profile_of(run.parts, planned)), None):
        rows = parts.table(run)
        report |= {"device": run.conditions["device"], "gate": gate_of(run)}
    else:
        rows = parts.estimated_table(planned, estimate.shares(plan.tuned))
    spaces_of = {name: {"configs": counts[name], "launches": stage.launches} for name, stage in plan.stages.items()}
    rows = [row | spaces_of.get(row["name"], {}) for row in rows]
    return report | {"parts": rows, "estimated": run is None, "run_time_sizes": list(plan.tuned.graph.sizes)}


def of_result(result: ModelResult) -> Report:
    verdict = result.verdict
    report: Report = {"correct": verdict.passed, "cause": verdict.cause, "detail": verdict.detail}
    report |= {name: _finite(getattr(verdict, name)) for name in ("ms", "error", "max_error", "mean_error")}
    return report | {"checks": list(result.checks), "notes": _notes(result)} | _baselines(result)


def of_run(run: Run, study: Location) -> Report:
    winner = run.winner
    rejected = winner.rejected if winner else {}
    report: Report = {
        "problem": run.problem,
        "name": run.problem if run.is_live else PurePath(run.problem).name,
        "study": name_of(study),
        **({"storage": study.url.public} if isinstance(study, InDatabase) else {}),
        "device": run.conditions["device"],
        "on_gpu": run.on_gpu,
        "mode": None if run.is_live else run.mode,
        "gate": gate_of(run),
        "live": run.is_live,
        "conditions": dict(run.conditions),
        "trials": len(run.trials),
        "new_trials": 0,
        "failures": run.failures(),
        "first_failures": {cause: _of_trial(run.first_failure(cause)) for cause in run.failures()},
        "top": [_of_trial(trial) for trial in run.passed() if trial.number not in rejected][:TOP_TRIALS],
        "rejected": {str(number): reason for number, reason in rejected.items()},
        "best": None,
        "submission": bool(winner and winner.submission),
        "replayed": bool(winner and winner.submission and winner.result and winner.result.replayed),
        "parts": parts.table(run),
    }
    if winner is None:
        remedy = "compiling the model again" if run.is_live else "`autotune search` or `export`"
        report["why"] = f"No trial has been through the whole gate yet: {remedy} does that."
        return report
    if winner.submission is None:
        report["why"] = why_no_submission(run, winner)
    report |= of_winner(run, winner)
    if later := len(run.trials) - winner.trials:
        report["notes"] = [*report.get("notes", []), f"{later} trials have finished since this winner was chosen."]
    return report


def gate_of(run: Run) -> str:
    return str(run.conditions.get("gate", GATES[0]))


def progress(run: Run, warnings: Sequence[str]) -> Report:
    """The state of a search. `best_ms` only falls: it is the whole model's time, or that of its only stage."""
    best, eager_ms = run.best_ms(), None
    stages = {part.name: part for part in run.parts if part.template}
    repeats = {name: part.repeats for name, part in stages.items()} or dict.fromkeys(best, 1)
    if sum(repeats.values()) > 1 and (eager_ms := parts.eager_total(run.parts)):
        gains = (max(0, (stages[name].eager_ms or 0) - ms) * repeats[name] for name, ms in best.items())
        best_ms = eager_ms - sum(gains)
    else:  # a sum over some of the stages would rise with each further one
        is_whole = best.keys() == stages.keys() if stages else len(best) == 1
        best_ms = sum(ms * repeats[name] for name, ms in best.items()) if is_whole else 0
    counts = {"trials": len(run.trials), "failed": sum(run.failures().values()), "on_gpu": run.on_gpu}
    return counts | {"best_ms": best_ms or None, "eager_ms": eager_ms or None, "warnings": warnings}


def outcome(report: Report) -> list[str]:
    """Sentences on a run's time before and after, and on its gate."""
    best, lines = report["best"], [] if report["on_gpu"] else [HOST_NOTICE]
    if not (report["submission"] and best):
        return [report["why"], *lines]
    time = f"{best['ms']:.4g} ms" + ", replayed from a CUDA graph" * report["replayed"]
    if "speedup" in report:
        time += f": {report['speedup']:.2f}x eager's {report['eager_ms']:.4g} ms"
    floor = f" The floor is {report['floor_ms']:.4g} ms." if "floor_ms" in report else ""
    computing = f", computing in {' and '.join(best['arithmetic'])}" if best["arithmetic"] else ""
    error = "" if best["error"] is None else f", with an error of {best['error']:.2g} of the tolerance"
    return [f"{time}.{floor}", *lines, f"It passed the whole {report['gate']} gate{computing}{error}."]


def why_no_submission(run: Run, winner: Winner) -> str:
    shortfall = winner.result and winner.result.shortfall
    if run.is_live:
        time = f", in {winner.result.eager_ms:.4g} ms" if winner.result and winner.result.eager_ms else ""
        return f"PyTorch runs it as it is{time}: nothing faster passed the {gate_of(run)} gate."
    if shortfall:
        return f"{shortfall} So there is no submission; --no-library exports it anyway."
    if all(stage.fastest is not None for stage in winner.stages):
        kernels, eager = (sum(getattr(stage, name) or 0 for stage in winner.stages) for name in ("ms", "eager_ms"))
        return (
            f"Eager PyTorch is faster than every template ({eager:.4g} ms against {kernels:.4g}). "
            "--no-library exports the best kernel anyway."
        )
    if winner.rejected:
        number, reason = next(iter(winner.rejected.items()))
        return f"None of the fastest trials passed the whole gate. Trial {number}: {reason}"
    if failures := run.failures():
        cause, count = next(iter(failures.items()))
        trial = run.first_failure(cause)
        return (
            f"No correct kernel. The commonest cause is {cause} ({count} of {len(run.trials)} trials), "
            f"as in trial {trial.number}: {trial.verdict.detail}"
        )
    return "Not every stage has a finished trial that may be used. Search with more --trials or a longer --timeout."


def changed_conditions(previous: Run, run: Run) -> str:
    """Says why a search has started a new run."""
    changed = differences(previous.conditions, run.conditions) or "the keys of their stages"
    inherited = f"They are kept, and {len(run.trials)} trials of stages that are the same count here too."
    kept = inherited if run.trials else "They are kept, apart from the new ones."
    return f"The study's {len(previous.trials)} latest trials differ in: {changed}. {kept}"


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    return ", ".join(name for name in {**new, **old} if old.get(name) != new.get(name))


def assignments(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def one_line(run: Run) -> str:
    settings = "".join(f" {name}={shlex.quote(value)}" for name, value in run.conditions["settings"].items())
    mode = " with --mode eval" if run.mode == "eval" else ""
    tf32 = " with --tf32" * ("tf32" in run.conditions)
    flags = f" with {given}" if (given := size_and_type_flags(run.conditions)) else ""
    flags += f" with --gate {gate_of(run)}" * (gate_of(run) != GATES[0] and not run.is_live)
    return f"{len(run.trials)} trials of {run.problem}{settings}{mode}{tf32}{flags} on {run.conditions['device']}"


def size_and_type_flags(conditions: Mapping[str, Any]) -> str:
    dtype = conditions.get("dtype")
    return " ".join([f"--dtype {dtype}"] * bool(dtype) + vary_flags(conditions.get("vary", {})))


def of_winner(run: Run, winner: Winner) -> Report:
    is_whole = bool(winner.submission or winner.result)  # it was timed as one model
    shown = [stage for stage in winner.stages if (stage.trial if is_whole else stage.fastest) is not None]
    trials = {stage.name: trial for stage in shown if stage.fastest is not None and (trial := run.trial(stage.fastest))}
    # A winner that was gated again may have other knobs than its trials had.
    configs = {name: dict(winner.kernels.get(name, trial.config)) for name, trial in trials.items()}
    stages = [asdict(stage) | {"config": configs.get(stage.name)} for stage in winner.stages]
    report: Report = {"stages": stages, "library_ops": list(winner.library_ops)}
    if not (winner.result or (trials and (is_whole or len(trials) == len(stages)))):
        return report

    def key(stage: str, knob: str) -> str:
        return knob if len(winner.stages) == 1 else f"{stage}.{knob}"

    def arithmetic(stage: str) -> str:
        is_own = run.conditions.get("own_code") or stage.startswith("custom_")
        return str(configs[stage].get("ARITHMETIC", "its own arithmetic" if is_own else "float32"))

    best: Report = {
        "config": {key(name, knob): value for name, config in configs.items() for knob, value in config.items()},
        "trials": [trial.number for trial in trials.values()],
        "arithmetic": sorted(set(map(arithmetic, configs))),
    }
    repeats = {part.name: part.repeats for part in run.parts}
    replaced_ms = sum((stage.eager_ms or 0) * repeats.get(stage.name, 1) for stage in shown)
    if (result := winner.result) is None:  # PyTorch won every stage, so only their own times are known
        ms = sum((stage.ms or 0) * repeats.get(stage.name, 1) for stage in shown)
        return report | {
            "best": best | {"ms": ms},
            "eager_ms": replaced_ms,
            "speedup": replaced_ms / ms,
            "replaced_share": 0.0,
        }
    best |= {"ms": result.verdict.ms, "error": result.verdict.error, "checks": list(result.checks)}
    report |= {"best": best, "notes": _notes(result)} | _baselines(result)
    if result.eager_ms:
        everything = len(shown) == len(stages) and not winner.library_ops
        share = replaced_ms / result.eager_ms
        if profiled_ms := parts.eager_total(run.parts):
            share = parts.eager_total(part for part in run.parts if part.name in trials) / profiled_ms
        report["replaced_share"] = 1.0 if everything and shown else min(1.0, share)
    return report


def _notes(result: ModelResult) -> list[str]:
    return list(filter(None, (result.shortfall, *result.verdict.notes)))


def _baselines(result: ModelResult) -> Report:
    ms, eager_ms = result.verdict.ms, result.eager_ms
    if not (ms and eager_ms):
        return {}
    names = ("floor_ms", "floor_by", "compile_ms", "peak_bytes", "eager_peak_bytes")
    known = {name: value for name in names if (value := getattr(result, name))}
    return {"eager_ms": eager_ms, "speedup": eager_ms / ms, "slower_than_eager": bool(result.shortfall), **known}


def _of_trial(trial: Trial) -> Report:
    figures = {name: _finite(value) for name, value in asdict(trial.verdict).items()}
    return {"number": trial.number, "stage": trial.stage, "config": dict(trial.config), **figures}


def _finite(value: Any) -> Any:
    """A figure for JSON, which has no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
