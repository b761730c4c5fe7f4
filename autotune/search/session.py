"""Tuning a plan's stages on a rig."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autotune.codegen.cuda import Candidate, template_digest
from autotune.codegen.program import Program
from autotune.codegen.submission import forward_source
from autotune.digest import digest
from autotune.errors import NoKernelError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Config, Space, Target
from autotune.fusion.stage import Stage
from autotune.kernels.families import space_of
from autotune.measure.build.pool import BuildPool, Job, build_all
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import TrialResult
from autotune.search.knobs import with_knobs
from autotune.search.known import Entry, Workload, entries_of, starts
from autotune.search.rig import PLANNER, Rig
from autotune.search.store.records import Run
from autotune.workers.calls import call_once, call_users_code
from autotune.workers.remote import ForkServer, Remote


@dataclass(frozen=True)
class Session:
    rig: Rig
    plan: Plan
    arithmetic: Mapping[tuple[int, ...], str]  # of the reference, by layer

    @classmethod
    def open(cls, rig: Rig, planner: Remote, template: Template | None) -> "Session":
        on_gpu = rig.device.is_gpu

        def plan_and_survey(client: WorkerClient) -> tuple[Plan, Mapping[tuple[int, ...], str]]:
            with client.surveying() if on_gpu else contextlib.nullcontext():
                plan = call_users_code(planner, rig.problem.path, "plan", rig.problem, not on_gpu)
            return plan, client.survey() if on_gpu else {}

        plan, arithmetic = rig.on_one_device(plan_and_survey)
        return cls(rig, with_template(plan, template) if template else plan.on(target_of(rig)), arithmetic)

    def require_something_to_tune(self) -> None:
        plan = self.plan
        left = ", ".join(dict.fromkeys(plan.library_ops))
        if not plan.stages:
            raise NoKernelError(
                f"No template covers any operation of {plan.problem.path} ({left or 'it has none'}), "
                "so there is no submission. `autotune new` starts one of your own."
            )
        if left and not self.rig.options.library:
            raise NoKernelError(f"--no-library forbids PyTorch calls, but no template covers: {left}.")

    def target(self, stage: Stage) -> Target:
        reference = self.arithmetic.get(stage.layer or (), "float32")
        return replace(target_of(self.rig), split=self.rig.options.split, reference_arithmetic=reference)

    @cached_property
    def spaces(self) -> dict[str, Space]:
        spaces = {name: space_of(stage, self.target(stage)) for name, stage in self.plan.stages.items()}
        return with_knobs(spaces, self.rig.options.knobs)

    @property
    def conditions(self) -> dict[str, Any]:
        families = sorted({stage.template for stage in self.plan.stages.values()})
        return self.rig.conditions | {
            "plan": plan_digest(self.plan),
            "templates": {family: template_digest(family) for family in families},
            "own_code": "--template" if self.rig.options.template else None,
        }

    def starts(self, table: Sequence[Entry]) -> dict[str, list[Config]]:
        """For each stage, the configurations to try first."""
        gpu = self.rig.device.name
        return {name: starts(table, gpu, work, self.spaces[name]) for name, work in self._workloads.items()}

    def entries(self, run: Run) -> list[Entry]:
        """What the run's winner adds to a table of best known configurations."""
        return entries_of(run, self._workloads)

    @property
    def _workloads(self) -> dict[str, Workload]:
        """A user's template is in no table: its knobs mean what the user likes."""
        stages = {} if self.rig.options.template else self.plan.stages
        return {name: Workload.of(stage, self.plan.tuned.graph) for name, stage in stages.items()}

    def candidate(self, stage: str, config: Config) -> Candidate:
        return Candidate(stage, self.plan.stages[stage], config)

    def pool(self) -> BuildPool[Any]:
        return self.rig.pool()

    def job(self, stage: str, config: Config) -> Job:
        return self.job_of(self.candidate(stage, config))

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult:
        return client.measure(self.plan, self.candidate(stage, config), build, best_ms)

    def build(self, candidates: Sequence[Candidate]) -> list[Build]:
        with self.pool() as pool:
            return build_all(pool, list(map(self.job_of, candidates)))

    def job_of(self, candidate: Candidate) -> Job:
        return "build", candidate.source(self.rig.device.type), self.rig.device.arch, self.rig.compiler


def target_of(rig: Rig) -> Target:
    return Target(rig.device.shared_bytes, int(rig.device.arch) if rig.device.is_gpu else Target.capability)


def plan_digest(plan: Plan) -> str:
    """Of the stages, and of all that an export says of the model: its wiring, arguments, guards and constructor."""
    return digest([stage.key for stage in plan.tuned.stages], forward_source(Program(plan, [], "")))


def plan_in_child(fork_server: ForkServer, problem: Problem, *, for_host: bool) -> Plan:
    plan: Plan = call_once(fork_server, PLANNER, problem.path, "plan", problem, for_host)
    return plan
