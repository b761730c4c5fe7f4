"""Without a GPU, nvcc checks a user's kernel that the host cannot build, such as one with cub, wmma or inline PTX."""

from autotune.codegen.cuda import Candidate
from autotune.errors import InputError
from autotune.fusion.stage import Stage
from autotune.measure.build.toolchain import nvcc
from autotune.measure.results import Cause
from autotune.search.store.records import Run

ARCH = "90"
MOST_CONFIGS = 3  # each takes seconds


def compile_check(run: Run, name: str, stage: Stage) -> str | None:
    """What nvcc makes of a template's stage, if no trial of it has compiled for the host."""
    trials = [trial for trial in run.trials if trial.stage == name]
    if run.on_gpu or not trials or any(trial.verdict.cause != Cause.COMPILE for trial in trials):
        return None
    path, on_host = stage.parameters["custom"].template.path, trials[0].verdict.detail
    if not nvcc().found:
        return f"{path} does not compile for the host, and there is no nvcc to check it for a GPU: {on_host}"
    from autotune.measure.build.portable import build_portable  # it imports torch

    labels = {" ".join(f"{knob}={value}" for knob, value in it.config.items()): it for it in trials[:MOST_CONFIGS]}
    sources = {
        f"With {label}, {path}": Candidate(name, stage, it.config).source("cuda") for label, it in labels.items()
    }
    try:
        build_portable(sources, [ARCH])
    except InputError as error:
        return str(error)
    return (
        f"{path} compiles with nvcc for sm_{ARCH} ({'; '.join(labels)}). It was not run, gated or timed, so there is "
        f"nothing to export: tune it on a GPU. The host cannot run it: {on_host}"
    )
