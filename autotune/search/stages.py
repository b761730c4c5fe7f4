"""A plan's stages on one model of device: their keys, their spaces and their builds. It starts no process."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.codegen.cuda import Candidate, template_digest
from autotune.codegen.program import Program, with_untuned
from autotune.codegen.submission import forward_source
from autotune.digest import digest
from autotune.errors import NoKernelError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Plan
from autotune.fusion.space import Config, Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import values_in
from autotune.kernels.families import space_of
from autotune.measure.build.pool import Job
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import TrialResult
from autotune.options import Options
from autotune.search.knobs import with_knobs
from autotune.search.known import Workload
from autotune.workers.devices import Device

# Those of a run's conditions that change a stage's times or verdicts, whichever model it is part of.
_OF_ANY_STAGE = ("device_type", "device", "flags", "compiler", "torch", "tf32")


class Stages:
    """What a search of a plan works on. Raises NoKernelError where the plan has nothing to tune."""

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
        self.name, self.device, self.options, self.template = name, device, options, template
        self._arithmetic = arithmetic
        self._target = Target(device.shared_bytes, int(device.arch) if device.is_gpu else Target.capability)
        self.plan = plan = with_template(plan, template) if template else plan.on(self._target)
        self._require_something_to_tune()

        families = sorted({family for stage in plan.stages.values() for family in stage.by_template})
        self.conditions = {
            **conditions,
            "plan": plan_digest(plan),
            "templates": {family: template_digest(family) for family in families},
            "own_code": "--template" if template else None,
            **({"arithmetic": sorted(set(arithmetic.values()))} if arithmetic else {}),
        }
        self.keys = {name: self._key(stage) for name, stage in plan.stages.items()}
        spaces = {name: space_of(stage, self.target(stage)) for name, stage in plan.stages.items()}
        self.spaces = with_knobs(spaces, options.knobs)
        # For the table of best known configurations. A user's template is in none: its knobs mean what the user likes.
        built_in = {} if template else plan.stages
        self.workloads = {name: Workload.of(stage, plan.tuned.graph) for name, stage in built_in.items()}

    def target(self, stage: Stage) -> Target:
        reference = self._arithmetic.get(stage.layer or (), "float32")
        return replace(self._target, split=self.options.split, reference_arithmetic=reference)

    def candidate(self, stage: str, config: Config) -> Candidate:
        return Candidate(stage, self.plan.stages[stage], config)

    def program(self, configs: Mapping[str, Config]) -> Program:
        """The model with these kernels, and with kernels for the stages that only its other mode has."""
        return Program.of(self.plan, with_untuned(self.plan, configs, self.target), self.device.type)

    def job(self, stage: str, config: Config) -> Job:
        return self.job_of(self.candidate(stage, config))

    def job_of(self, candidate: Candidate) -> Job:
        return "build", candidate.source(self.device.type), self.device.arch, self.conditions["compiler"]

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult:
        return client.measure(self.plan, self.candidate(stage, config), build, best_ms)

    def _key(self, stage: Stage) -> str:
        """Names a stage's trials. It holds all that decides them, and nothing else of the model."""
        conditions = self.conditions
        sizes = _run_time_sizes(self.plan, conditions["shapes"])
        parts = [
            stage.key,
            [sizes[name] for name in stage.symbols],
            conditions.get("vary") if stage.symbols else None,
            dict(stage.flags),
            [conditions["templates"][family] for family in stage.by_template],
            self.target(stage).reference_arithmetic,
            [conditions.get(name) for name in _OF_ANY_STAGE],
        ]
        return f"{stage.template}-{digest(parts)}"

    def _require_something_to_tune(self) -> None:
        left = ", ".join(dict.fromkeys(self.plan.library_ops))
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


def _run_time_sizes(plan: Plan, shapes: Sequence[Sequence[int]]) -> dict[str, tuple[int, int | None]]:
    """Each run-time size at its largest, and in inputs of these shapes: on the host they are smaller."""
    inputs = zip(values_in(plan.tuned.graph.inputs), shapes, strict=False)
    given = {str(traced): size for value, shape in inputs for traced, size in zip(value.shape, shape, strict=False)}
    return {name: (largest, given.get(str(name))) for name, largest in plan.tuned.graph.sizes.items()}
