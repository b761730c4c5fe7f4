"""From a problem file to what the driver takes: a subject to search, and the workers that measure it."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.frontend.problem.helpers import helpers_digest, helpers_of
from autotune.frontend.problem.source import MODES, Problem
from autotune.kernels.families import families
from autotune.measure.build.cache import private_folder
from autotune.measure.client import WorkerClient
from autotune.measure.results import Setup
from autotune.options import Options
from autotune.search.clients import Clients
from autotune.search.constants import Constants
from autotune.search.problem_stages import ProblemStages
from autotune.workers.calls import call_once, call_users_code
from autotune.workers.cluster.discovery import cluster_device_pool
from autotune.workers.device_pool import DevicePool, local_device_pool
from autotune.workers.devices import Device
from autotune.workers.remote import ForkServer, Remote

PLANNER = "autotune.frontend.planner:Planner"


def prepare(
    stack: contextlib.ExitStack, problem: Problem, options: Options, meanwhile: Callable[[], object] = lambda: None
) -> tuple[ProblemStages | Constants, Clients, DevicePool]:
    """Starts the processes, which `stack` ends, and plans. `meanwhile` runs while the first of them is starting."""
    template = Template.read(Path(options.template), options.knobs) if options.template else None
    fork_server = stack.enter_context(ForkServer())
    meanwhile()
    families()  # for their imports
    with contextlib.closing(Remote(fork_server, PLANNER)) as planner:
        planner.start()
        device_pool = open_device_pool(stack, fork_server, options).with_compiler()
        name, device = str(problem.path), device_pool.device
        as_run = _as_run_on(device, problem, planner)
        clients = Clients(device_pool.workers, setup_of(as_run, device, options), options)

        def find_conditions() -> dict[str, Any]:
            return conditions_of(problem, as_run, call_users_code(planner, problem.path, "shapes", as_run), device_pool)

        if options.submission:
            constants = Constants(name, options, find_conditions(), stack.enter_context(private_folder()))
            return constants, clients, device_pool

        def plan_and_survey(client: WorkerClient) -> tuple[dict[str, Any], Plan, Mapping[tuple[int, ...], str]]:
            with client.surveying() if device.is_gpu else contextlib.nullcontext():
                conditions = find_conditions()
                plan = call_users_code(planner, problem.path, "plan", problem, not device.is_gpu)
            return conditions, plan, client.survey() if device.is_gpu else {}

        conditions, plan, arithmetic = clients.on_one_device(plan_and_survey)
    return ProblemStages(name, plan, device, options, conditions, arithmetic, template), clients, device_pool


def plan_in_child(problem: Problem, *, for_host: bool) -> Plan:
    with ForkServer() as fork_server:
        plan: Plan = call_once(fork_server, PLANNER, problem.path, "plan", problem, for_host)
    return plan


def open_device_pool(
    stack: contextlib.ExitStack, fork_server: ForkServer, options: Options, *, spare: bool = False
) -> DevicePool:
    if options.ray is not None:
        return cluster_device_pool(stack, options.ray, options.device, jobs=options.jobs)
    return local_device_pool(stack, fork_server, options.device, jobs=options.jobs, spare=spare)


def sized_for(device: Device, problem: Problem, planner: Remote) -> tuple[Problem, list[list[int]]]:
    """The problem as it is run, which on the host is shrunk, and the shapes of its inputs."""
    as_run = _as_run_on(device, problem, planner)
    return as_run, call_users_code(planner, problem.path, "shapes", as_run)


def _as_run_on(device: Device, problem: Problem, planner: Remote) -> Problem:
    as_run: Problem = problem if device.is_gpu else call_users_code(planner, problem.path, "shrink", problem)
    return as_run


def setup_of(as_run: Problem, device: Device, options: Options, *, in_suite: bool = False) -> Setup:
    helpers = helpers_of(as_run) if options.ray else {}
    return Setup(
        as_run,
        device.spec,
        options.seed,
        weights_on_device=in_suite,
        helpers=helpers,
        crowded=in_suite,
        gate=options.gate,
    )


def imports_of(problem: Problem) -> str | None:
    """The digest of the modules beside a problem that it imports, if there are any."""
    return helpers_digest(helpers) if (helpers := helpers_of(problem)) else None


def conditions_of(problem: Problem, as_run: Problem, shapes: list[list[int]], pool: DevicePool) -> dict[str, Any]:
    """A run's conditions, as far as the problem and the machine decide them."""
    unless_default = {
        "imports": imports_of(problem),
        "tf32": problem.tf32,
        "dtype": problem.dtype,
        "vary": {name: list(ends) for name, ends in problem.vary.items()},
        "mode": problem.mode != MODES[0] and problem.mode,
    }
    return {
        "problem": problem.digest,
        "settings": {name: repr(value) for name, value in sorted(as_run.settings.items())},
        "shapes": shapes,
        "flags": list(pool.device.flags),
        "device_type": pool.device.type,
        "device": pool.device.name,
        "compiler": pool.compiler,
        "torch": pool.device.torch,
        **{name: value for name, value in unless_default.items() if value},
    }
