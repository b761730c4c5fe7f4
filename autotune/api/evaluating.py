"""eval and doctor."""

import contextlib
import importlib.util
from dataclasses import asdict, replace
from pathlib import Path

from autotune.api.arguments import checked
from autotune.codegen.prebuilt import is_prebuilt
from autotune.errors import InputError
from autotune.frontend.plan import Plan
from autotune.frontend.problem.source import Problem, read_python
from autotune.measure.build.toolchain import HOST_KERNEL
from autotune.measure.client import STANDALONE
from autotune.measure.results import ACCURACY, Cause, ModelResult, StandaloneResult, TrialResult
from autotune.measure.tour import audit_tour
from autotune.options import Options
from autotune.report import summaries
from autotune.report.files import DEFAULTS, PathLike, Settings
from autotune.report.summaries import Report
from autotune.search.clients import Clients
from autotune.search.problem import PLANNER, open_device_pool, setup_of, sized_for
from autotune.workers.calls import WORKER, call_once
from autotune.workers.remote import ForkServer, Remote

MODULE_GATE = "autotune.measure.gate.module:ModuleGate"

_EXTRAS = {"ray": "ray", "postgres": "psycopg"}  # and the module that each brings


@checked
def evaluate(
    problem: PathLike, submission: PathLike, *, settings: Settings = None, options: Options = DEFAULTS
) -> Report:
    """Gates and times any file that defines ModelNew, in a fresh process and with a fresh build."""
    return evaluate_text(options.problem(problem, settings), read_python(Path(submission)), Path(submission), options)


def evaluate_text(
    source: Problem,
    text: str,
    path: Path,
    options: Options,
    *,
    alone: bool = False,
    sanitize: bool = False,
    as_module: bool = False,
    against_compile: bool = False,
    plan: Plan | None = None,
) -> Report:
    """Gates and times a submission's text. With `alone` it first has to run where autotune cannot be imported.

    `plan` is that of our own export, whose stages the accuracy gate then audits.
    """
    options = replace(options, ray=None)  # a submission builds itself, and is gated, on this machine
    with ForkServer() as fork_server, contextlib.ExitStack() as stack:
        device_pool = open_device_pool(stack, fork_server, options)
        needs_compiler = "load_inline" in text and not is_prebuilt(text)
        device = (device_pool.with_compiler() if needs_compiler else device_pool).device
        with contextlib.closing(Remote(fork_server, PLANNER)) as planner:
            setup = setup_of(sized_for(device, source, planner)[0], device, options)
        client = Clients(device_pool.workers, setup, options).first
        standalone = (
            call_once(fork_server, STANDALONE, path, "run", setup, text, sanitize) if alone else StandaloneResult()
        )
        if standalone.failure:
            result = ModelResult(TrialResult(Cause.WRONG.value, standalone.failure))
        else:
            audit = audit_tour(plan.tuned) if plan and options.gate == ACCURACY else None
            result = client.gate(text, path, against_compile=against_compile, audit=audit)
        if as_module and result.verdict.passed:
            client.restart()  # which frees the device's memory
            result = call_once(fork_server, MODULE_GATE, path, "run", setup, text, result)
    if result.verdict.cause == Cause.MEMORY:
        raise InputError(f"{path} ran out of memory on {device.name}, so it has no verdict: {result.verdict.detail}")
    about: Report = {"device": device.name, "settings": dict(setup.problem.settings), "warnings": list(device.warnings)}
    about["gate"] = options.gate
    if sanitize:
        about |= {"sanitized": list(standalone.sanitized), "not_sanitized": standalone.skipped}
    return summaries.of_result(result) | about


def doctor() -> Report:
    """Checks what tuning needs, on the host and on a GPU."""
    with ForkServer() as fork_server:
        checks = call_once(fork_server, WORKER, Path("torch"), "examine")
    found = {check.name for check in checks if check.found}
    ready = {"cpu": HOST_KERNEL in found, "cuda": len(found) == len(checks)}
    extras = {extra: importlib.util.find_spec(module) is not None for extra, module in _EXTRAS.items()}
    return {"checks": [asdict(check) for check in checks], "ready": ready, "extras": extras}
