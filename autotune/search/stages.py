"""A plan's stages on one model of device: their keys and spaces, and how they are built, measured and gated."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from autotune.codegen.cuda import Candidate, template_digest
from autotune.codegen.program import Program, all_stages, with_untuned
from autotune.codegen.submission import forward_source, split_header, submission_text, with_header
from autotune.digest import digest
from autotune.errors import InputError, NoKernelError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.fusion.parts import Part
from autotune.fusion.space import Config, Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import values_in
from autotune.kernels.families import space_of
from autotune.measure.build.pool import Job
from autotune.measure.build.result import Build
from autotune.measure.client import RETIMING_MS, WorkerClient
from autotune.measure.results import ACCURACY, ModelResult, TrialResult
from autotune.measure.stage_reference import stage_reference
from autotune.measure.tour import Tour, audit_tour
from autotune.options import Options
from autotune.search.builds import Builds
from autotune.search.header import header
from autotune.search.knobs import with_knobs
from autotune.search.known import Workload
from autotune.search.store.records import Trial, Winner
from autotune.workers.devices import Device

# Those of a run's conditions that change a stage's times or verdicts, whichever model it is part of.
_OF_ANY_STAGE = ("device_type", "device", "flags", "compiler", "torch", "tf32")
ALL_RETIMING_MS = 4000.0  # which the stages of a large model share


class Gated(NamedTuple):
    """A whole model that has been through the gate."""

    result: ModelResult
    text: str
    kernels: Mapping[str, Config]


class Stages:
    """A plan as a search's subject. It holds no process. Raises NoKernelError where the plan has nothing to tune."""

    hides_launches = False  # whether its fastest trials are timed again with the host's time left out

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
        """`conditions` are the model's and the machine's. `arithmetic` says how the reference rounds each layer."""
        self.name, self.options, self.template = name, options, template
        self._device, self._arithmetic = device, arithmetic
        self._target = Target(device.shared_bytes, int(device.arch) if device.is_gpu else Target.capability)
        self.plan = plan = with_template(plan, template) if template else plan.on(self._target)
        self.library_ops = plan.library_ops
        self.pytorch_competes = options.library and not template  # whoever brings one wants it, however it fares
        self._require_something_to_tune()

        families = sorted({stage.template for stage in plan.stages.values()})
        self.conditions = {
            **conditions,
            **options.gate_conditions,
            "plan": self.plan_digest(),
            "templates": {family: template_digest(family) for family in families},
            "own_code": "--template" if template else None,
            **({"arithmetic": sorted(set(arithmetic.values()))} if arithmetic else {}),
        }
        self.keys = {name: self._key(stage) for name, stage in plan.stages.items()}
        spaces = {name: space_of(stage, self._target_of(stage)) for name, stage in plan.stages.items()}
        self.spaces = with_knobs(spaces, options.knobs)
        # For the table of best known configurations. A user's template is in none: its knobs mean what the user likes.
        built_in = {} if template else plan.stages
        self.workloads = {name: Workload.of(stage, plan.tuned.graph) for name, stage in built_in.items()}

    def plan_digest(self) -> str:
        return plan_digest(self.plan)

    def renders(self, winner: Winner) -> bool:
        return renders_as_gated(self.plan, winner, self._device.type)

    def profile(self, client: WorkerClient) -> list[Part]:
        return client.profile(self.plan)

    def job(self, stage: str, config: Config) -> Job:
        return self._job(self._candidate(stage, config))

    def untuned_jobs(self) -> list[Job]:
        """The builds for stages that only the model's other mode has, which the gate will need."""
        return list(map(self._job, self._program({}).kernels))

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult:
        return client.measure(self.plan, self._candidate(stage, config), build, best_ms)

    def retime(self, client: WorkerClient, builds: Builds, stage: str, configs: Sequence[Config]) -> list[float] | None:
        """Fresh times of a stage's configurations, and last of PyTorch. None if one of them fails."""
        candidates = [self._candidate(stage, config) for config in configs]
        built = list(zip(candidates, builds.all(map(self._job, candidates)), strict=True))
        budget_ms = min(RETIMING_MS, ALL_RETIMING_MS / len(self.spaces))
        return client.retime(self.plan, built, budget_ms, crowded=self.hides_launches)

    def gate(self, client: WorkerClient, builds: Builds, choice: Mapping[str, Trial], **how: bool) -> Gated:
        """Puts the very text that would ship through the gate. A stage with no trial is left to PyTorch."""
        program = self._program({name: trial.config for name, trial in choice.items()})
        kernels, text = program.kernels, submission_text(program)
        built = dict(zip(program.configs, builds.all(map(self._job, kernels)), strict=True))
        if failed := [build for build in built.values() if build.library is None]:
            return Gated(ModelResult(TrialResult.of_failed(failed[0])), text, program.configs)
        declared = {each.stage.layer: str(each.config["ARITHMETIC"]) for each in kernels if each.stage.layer}
        # A user's template declares nothing, so it is held to the reference's arithmetic at the tuned shape.
        arithmetic = None if self.template else declared
        result = client.gate(text, Path("<submission>"), built, arithmetic=arithmetic, audit=self._audit, **how)
        lines = header(self.name, self.plan, self.conditions, choice, result)
        return Gated(result, with_header(lines, text), program.configs)

    @functools.cached_property
    def _audit(self) -> Tour | None:
        """Under the evaluator gate it only finds the stage that makes the whole fail, which takes several."""
        return audit_tour(self.plan.tuned) if self.options.gate == ACCURACY or len(self.spaces) > 1 else None

    def _candidate(self, stage: str, config: Config) -> Candidate:
        return Candidate(stage, self.plan.stages[stage], config)

    def _program(self, configs: Mapping[str, Config]) -> Program:
        return Program.of(self.plan, with_untuned(self.plan, configs, self._target_of), self._device.type)

    def _job(self, candidate: Candidate) -> Job:
        return "build", candidate.source(self._device.type), self._device.arch, self.conditions["compiler"]

    def _target_of(self, stage: Stage) -> Target:
        reference = self._arithmetic.get(stage.layer or (), "float32")
        return replace(self._target, split=self.options.split, reference_arithmetic=reference)

    def _key(self, stage: Stage) -> str:
        """Names a stage's trials. It holds all that decides them, and nothing else of the model."""
        conditions = self.conditions
        sizes = _run_time_sizes(self.plan, conditions["shapes"])
        parts = [
            stage.key,
            [None if value.is_contiguous else value.strides for value in stage.inputs.values()],  # they cost a copy
            [sizes[name] for name in stage.symbols],
            conditions.get("vary") if stage.symbols else None,
            dict(stage.flags),
            conditions["templates"][stage.template],
            self._target_of(stage).reference_arithmetic,
            [conditions.get(name) for name in _OF_ANY_STAGE],
            *self.options.gate_conditions.values(),
        ]
        if self.template:  # its CUDA does not follow from the operations that it is checked against
            parts += [stage_reference(stage).code, conditions.get("arithmetic")]
        return f"{stage.template}-{digest(parts)}"

    def _require_something_to_tune(self) -> None:
        left = ", ".join(dict.fromkeys(self.library_ops))
        if not self.plan.stages:
            raise NoKernelError(
                f"No template covers any operation of {self.name} ({left or 'it has none'}), "
                "so there is no submission. `autotune new` starts one of your own."
            )
        if left and not self.options.library:
            raise NoKernelError(f"--no-library forbids PyTorch calls, but no template covers: {left}.")


def plan_digest(plan: Plan) -> str:
    """A digest of the stages, and of all that an export says of the model: wiring, arguments, guards, constructor."""
    return digest([stage.key for stage in plan.tuned.stages], forward_source(Program(plan, [], "")))


def renders_as_gated(plan: Plan, winner: Winner, device_type: str) -> bool:
    """Whether a winner's kernels still render from the plan to the very text that was gated."""
    if winner.submission and winner.kernels and winner.kernels.keys() <= all_stages(plan).keys():
        with contextlib.suppress(KeyError, InputError):  # a template may have gained a knob since
            return submission_text(Program.of(plan, winner.kernels, device_type)) == split_header(winner.submission)[1]
    return False


def _run_time_sizes(plan: Plan, shapes: Sequence[Sequence[int]]) -> dict[str, tuple[int, int | None]]:
    """Each run-time size at its largest, and in inputs of these shapes: on the host they are smaller."""
    inputs = zip(values_in(plan.tuned.graph.inputs), shapes, strict=False)
    given = {str(traced): size for value, shape in inputs for traced, size in zip(value.shape, shape, strict=False)}
    return {name: (largest, given.get(str(name))) for name, largest in plan.tuned.graph.sizes.items()}
