"""A problem's plan as a search's subject, which ships as a submission."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.codegen.groups import FEWEST_STAGES
from autotune.codegen.program import Program, all_stages, with_untuned
from autotune.codegen.submission import forward_source, has_groups, split_header, submission_text, with_header
from autotune.digest import digest
from autotune.errors import InputError, NoKernelError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.fusion.space import Config
from autotune.measure.build.pool import Job
from autotune.measure.client import WorkerClient
from autotune.measure.results import ACCURACY, ModelResult, TrialResult
from autotune.measure.tour import Tour, audit_tour
from autotune.options import Options
from autotune.search.builds import Builds
from autotune.search.header import header
from autotune.search.stages import Gated, Stages, target_of
from autotune.search.store.records import Trial, Winner
from autotune.workers.devices import Device

HOST_MS = 0.01  # for an operation of PyTorch's, and for one more group


class ProblemStages(Stages[Plan]):
    """Raises NoKernelError where the plan has nothing to tune."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        device: Device,
        options: Options,
        conditions: Mapping[str, Any],
        arithmetic: Mapping[tuple[int, ...], str],
        template: Template | None = None,
    ) -> None:
        plan = with_template(plan, template) if template else plan.on(target_of(device, options))
        _require_something_to_tune(name, plan, options)
        super().__init__(name, plan, device, options, conditions, arithmetic, template)

    def plan_digest(self) -> str:
        return plan_digest(self.plan)

    def renders(self, winner: Winner) -> bool:
        return renders_as_gated(self.plan, winner, self._device.type)

    def untuned_jobs(self) -> list[Job]:
        """The builds for stages that only the model's other mode has, which the gate will need."""
        return list(map(self._job, self._program({}).kernels))

    def gate(self, client: WorkerClient, builds: Builds, choice: Mapping[str, Trial], **how: bool) -> Gated:
        program = self._program({name: trial.config for name, trial in choice.items()})
        kernels, text = program.kernels, submission_text(program)
        jobs = {kernel.name: self._job(kernel) for kernel in kernels}
        jobs |= {"launcher": self.launcher_job()} if has_groups(text) else {}
        built = dict(zip(jobs, builds.all(jobs.values()), strict=True))
        if failed := [build for build in built.values() if build.library is None]:
            return Gated(ModelResult(TrialResult.of_failed(failed[0])), text, program.configs)
        declared = {each.stage.layer: str(each.config["ARITHMETIC"]) for each in kernels if each.stage.layer}
        # A user's template declares nothing, so it is held to the reference's arithmetic at the tuned shape.
        arithmetic = None if self.template else declared
        result = client.gate(text, Path("<submission>"), built, arithmetic=arithmetic, audit=self._audit, **how)
        lines = header(self.name, self.plan, self.conditions, self._device.arch, choice, result)
        return Gated(result, with_header(lines, text), program.configs)

    def library_overhead_ms(self, stage: str) -> float:
        is_grouped = len(self.plan.tuned.stages) >= FEWEST_STAGES
        return is_grouped * HOST_MS * (1 + sum(not op.is_view for op in self.plan.stages[stage].ops))

    @functools.cached_property
    def _audit(self) -> Tour | None:
        """Under the evaluator gate it only finds the stage that makes the whole fail, which takes several."""
        return audit_tour(self.plan.tuned) if self.options.gate == ACCURACY or len(self.spaces) > 1 else None

    def _program(self, configs: Mapping[str, Config]) -> Program:
        return Program.of(self.plan, with_untuned(self.plan, configs, self._target_of), self._device.type)


def plan_digest(plan: Plan) -> str:
    """A digest of the stages, and of all that an export says of the model: wiring, arguments, guards, constructor."""
    return digest([stage.key for stage in plan.tuned.stages], forward_source(Program(plan, [], "")))


def renders_as_gated(plan: Plan, winner: Winner, device_type: str) -> bool:
    """Whether a winner's kernels still render from the plan to the very text that was gated."""
    if winner.submission and winner.kernels and winner.kernels.keys() <= all_stages(plan).keys():
        with contextlib.suppress(KeyError, InputError):  # a template may have gained a knob since
            return submission_text(Program.of(plan, winner.kernels, device_type)) == split_header(winner.submission)[1]
    return False


def _require_something_to_tune(name: str, plan: Plan, options: Options) -> None:
    left = ", ".join(dict.fromkeys(plan.library_ops))
    if not plan.stages:
        raise NoKernelError(
            f"No template covers any operation of {name} ({left or 'it has none'}), "
            "so there is no submission. `autotune new` starts one of your own."
        )
    if left and not options.library:
        raise NoKernelError(f"--no-library forbids PyTorch calls, but no template covers: {left}.")
