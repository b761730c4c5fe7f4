"""The tuned forward and backward of a problem: `search --backward` stores them, and a module export carries them."""

import contextlib
from pathlib import Path

from autotune.codegen.module import module_text, passes_version
from autotune.codegen.program import Program
from autotune.errors import InputError
from autotune.report import files, summaries
from autotune.report.summaries import Report
from autotune.search.problem import setup_of
from autotune.search.problem_stages import ProblemStages
from autotune.search.store.location import open_study
from autotune.search.store.records import Run
from autotune.workers.devices import Device
from autotune.workers.remote import ForkServer, LostError, Remote

PASS_TUNER = "autotune.backend.problem:PassTuner"


def tune_passes(
    subject: ProblemStages, run: Run, device: Device, study: Path, trials: int, seconds: float
) -> list[Report]:
    """Stores them with the run, and reports on each."""
    from autotune.search.store.trials import set_passes

    module = module_text(Program.of(subject.plan, {}, device.type))
    setup = setup_of(subject.plan.problem, device, subject.options)
    settings = {"trials": trials, "timeout": seconds, "study": study.absolute(), "library": subject.options.library}
    with ForkServer() as fork_server, contextlib.closing(Remote(fork_server, PASS_TUNER)) as tuner:
        try:
            source, names = tuner.call("tune", setup, module, settings)
        except LostError as lost:
            raise InputError(f"While tuning the backward of {subject.name}: {lost}.") from None
    with open_study(study, writing=True) as storage:
        set_passes(storage, run, source, passes_version(device.type))
    latest = {each.problem: each for each in reversed(files.runs_in(study)) if each.is_live}
    return [summaries.of_run(latest[name], study) for name in names if name in latest]


def stored_passes(run: Run) -> tuple[str, list[str]]:
    """Their source, or else a warning if the run has some that no longer fit."""
    if not run.passes or run.passes["version"] == passes_version(run.conditions["device_type"]):
        return run.passes["source"] if run.passes else "", []
    return "", ["Another version of autotune tuned the backward, so it is left out. Run `search --backward` again."]
