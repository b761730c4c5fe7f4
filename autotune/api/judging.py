"""eval and doctor."""

import importlib.util
from dataclasses import asdict, replace
from pathlib import Path

from autotune.errors import InputError
from autotune.frontend.problem.source import Problem, read_python
from autotune.measure.build.toolchain import HOST_KERNEL
from autotune.measure.client import STANDALONE
from autotune.measure.results import Cause, ModelResult, Solo, TrialResult
from autotune.report import summaries as reports
from autotune.report.files import DEFAULTS, PathLike, Settings
from autotune.report.summaries import Report
from autotune.search.rig import Options, open_rig
from autotune.workers.calls import WORKER, call_once
from autotune.workers.remote import ForkServer

MODULE_GATE = "autotune.measure.gate.module:ModuleGate"

_EXTRAS = {"ray": "ray", "postgres": "psycopg"}  # and the module that each brings


def evaluate(
    problem: PathLike, submission: PathLike, *, settings: Settings = None, options: Options = DEFAULTS
) -> Report:
    """Gates and times any file that defines ModelNew, in a fresh process and with a fresh build."""
    return judge_text(
        options.problem(problem, settings),
        read_python(Path(submission)),
        Path(submission),
        options,
    )


def judge_text(
    source: Problem,
    text: str,
    path: Path,
    options: Options,
    *,
    alone: bool = False,
    sanitize: bool = False,
    as_module: bool = False,
    against_compile: bool = False,
) -> Report:
    options = replace(options, ray=None)  # a submission builds itself, and is judged, on this machine
    with (
        ForkServer() as fork_server,
        open_rig(fork_server, source, options, compiles="load_inline" in text) as (rig, _),
    ):
        solo = call_once(fork_server, STANDALONE, path, "run", rig.setup, text, sanitize) if alone else Solo()
        if solo.failure:
            judgement = ModelResult(TrialResult(Cause.WRONG.value, solo.failure))
        else:
            judgement = rig.client.judge(text, path, against_compile=against_compile)
        if as_module and judgement.verdict.passed:
            rig.client.start_afresh()  # which frees the device's memory
            judgement = call_once(fork_server, MODULE_GATE, path, "run", rig.setup, text, judgement)
    device = rig.device
    if judgement.verdict.cause == Cause.MEMORY:
        raise InputError(f"{path} ran out of memory on {device.name}, so it has no verdict: {judgement.verdict.detail}")
    about: Report = {
        "device": device.name,
        "settings": dict(rig.setup.problem.settings),
        "warnings": list(device.warnings),
    }
    if sanitize:
        about |= {"sanitized": list(solo.sanitized), "not_sanitized": solo.skipped}
    return reports.of_judgement(judgement) | about


def doctor() -> Report:
    with ForkServer() as fork_server:
        checks = call_once(fork_server, WORKER, Path("torch"), "examine")
    found = {check.name for check in checks if check.found}
    ready = {"cpu": HOST_KERNEL in found, "cuda": len(found) == len(checks)}
    extras = {extra: importlib.util.find_spec(module) is not None for extra, module in _EXTRAS.items()}
    return {"checks": [asdict(check) for check in checks], "ready": ready, "extras": extras}
