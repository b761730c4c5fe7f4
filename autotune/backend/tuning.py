"""Tuning a segment, with the user's process as the coordinator. Kernels run only in its workers until they are gated."""

import atexit
import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import optuna
import torch
from torch.utils.serialization import config as serialization

from autotune.backend import ready
from autotune.backend.inheritance import Inheritance
from autotune.backend.ready import Ready
from autotune.backend.settings import Budget, Settings
from autotune.codegen.live_problem import problem_of
from autotune.digest import digest
from autotune.errors import InputError, NoKernelError
from autotune.frontend.live.flags import flag_lines
from autotune.frontend.live.plan import LiveGraph, LivePlan
from autotune.frontend.precision import products_use_tf32
from autotune.fusion.space import Target
from autotune.measure.build.cache import private_folder, writing_to_cache
from autotune.options import Options
from autotune.report import summaries
from autotune.report.progress import live_progress, print_summary
from autotune.report.terminal import console, say
from autotune.search import known
from autotune.search.builds import Builds, open_builders
from autotune.search.clients import Clients
from autotune.search.driver import Driver
from autotune.search.live import LiveStages
from autotune.search.problem import setup_of
from autotune.search.store.file import open_study
from autotune.search.store.lock import waiting_for_writer
from autotune.search.store.rows import Storage
from autotune.workers.calls import ask_about_machine
from autotune.workers.device_pool import DevicePool, DeviceWorker, cores_for_builds
from autotune.workers.remote import ForkServer, Remote

WORKER = "autotune.measure.live:LiveWorker"
RESERVE = 0.25  # of the time that is left: further trials leave it to the first trials of later graphs


def tune(live: LiveGraph, arguments: Sequence[Any], budget: Budget, key: str) -> Ready:
    """The best program that the budget allows. Raises NoKernelError where the graph cannot run in a worker."""
    settings, fork_server = budget.settings, _fork_server()
    plan = LivePlan.of(live, _target_of(live.device))
    if not plan.stages:
        return Ready(None, {})
    with contextlib.ExitStack() as stack:
        stack.enter_context(_keeping_optunas_verbosity())
        storage = stack.enter_context(open_study(settings.study, writing=True, waiting=_say_waiting))
        if found := ready.find(key, settings.study):  # another process has just tuned it
            return found
        began = time.monotonic()
        stack.callback(lambda: setattr(budget, "seconds", budget.seconds - (time.monotonic() - began)))
        process = stack.enter_context(contextlib.closing(Remote(fork_server, WORKER)))
        saved = _saved(arguments, stack.enter_context(private_folder()))
        worker = DeviceWorker(ask_about_machine(process, "describe", str(live.device)), process)
        pool = DevicePool([worker], [fork_server] * cores_for_builds(joblib.cpu_count(), [worker]), []).with_compiler()
        try:
            found, is_final = _search(plan, saved, pool, storage, settings, began + budget.seconds)
        except (RunawayError, ProblemError) as error:
            raise NoKernelError(str(error)) from None
        if is_final:
            ready.keep(key, found)
        return found
