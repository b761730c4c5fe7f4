"""What is said of a user's kernel that cannot be used. Without a GPU, nvcc checks one that the host cannot build."""

import re
import warnings
from collections.abc import Mapping, Sequence

from autotune.codegen.cuda import Candidate
from autotune.errors import InputError
from autotune.fusion.stage import Stage
from autotune.measure.build.toolchain import nvcc
from autotune.measure.results import Cause
from autotune.search.store.records import Run, Trial

ARCH = "90"
MOST_CONFIGS = 3  # each takes seconds


def require_own_kernels(run: Run, stages: Mapping[str, Stage]) -> None:
    """Whoever gives a live model a template wants it to run, so one that has failed is an error."""
    used, rejected = {trial.stage for trial in run.winning_trials()}, run.winner.rejected if run.winner else {}
    for name, stage in ((name, stage) for name, stage in stages.items() if name not in used):
        kernel, trials = stage.parameters["custom"], [it for it in run.trials if it.stage == name]
        what = f"{'The backward of ' * kernel.template.is_backward}{kernel.template.path}"
        shape = " x ".join(map(str, stage.output.shape))
        place = f"{stage.ops[0].module or 'a call'}, where {kernel.outputs[0]} is {shape}"
        if not trials:
            warnings.warn(
                f"autotune: {what} is not used at {place}: the search ended before its first trial.", stacklevel=1
            )
            continue
        first = min(trials, key=lambda trial: (trial.number not in rejected, trial.number))
        reason = rejected.get(first.number) or _with_names(first.verdict.detail, kernel.outputs)
        each = f", in each of its {len(trials)} trials" if trials[1:] else ""
        knobs = f". With {_label(first)}" if kernel.template.knobs else ""
        raise InputError(compile_check(run, name, stage) or f"{what} fails the gate at {place}{each}{knobs}: {reason}")


def _with_names(detail: str, outputs: Sequence[str]) -> str:
    """A trial's check only knows the outputs by their positions."""
    names = {f"output {at}": name for at, name in enumerate(outputs)} | {"the output": outputs[0]}
    return re.sub(r"\boutput \d+|\bthe output\b", lambda found: names.get(found[0], found[0]), detail)


def compile_check(run: Run, name: str, stage: Stage) -> str | None:
    """What nvcc makes of a template's stage, if no trial of it has compiled for the host."""
    trials = [trial for trial in run.trials if trial.stage == name]
    if run.on_gpu or not trials or any(trial.verdict.cause != Cause.COMPILE for trial in trials):
        return None
    path, on_host = stage.parameters["custom"].template.path, trials[0].verdict.detail
    if not nvcc().found:
        return f"{path} does not compile for the host, and there is no nvcc to check it for a GPU: {on_host}"
    from autotune.measure.build.portable import build_portable  # it imports torch

    labels = {_label(it): it for it in trials[:MOST_CONFIGS]}
    names = {Candidate(name, stage, it.config).source("cuda"): f"With {label}, {path}" for label, it in labels.items()}
    try:
        build_portable(names, ARCH)
    except InputError as error:
        return str(error)
    return (
        f"{path} compiles with nvcc for sm_{ARCH} ({'; '.join(labels)}). It was not run, gated or timed, so there is "
        f"nothing to export: tune it on a GPU. The host cannot run it: {on_host}"
    )


def _label(trial: Trial) -> str:
    return " ".join(f"{knob}={value}" for knob, value in trial.config.items())
