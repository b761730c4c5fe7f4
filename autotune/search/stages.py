"""A plan's stages on one model of device: their keys and spaces, and how they are built, measured and gated."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from autotune.codegen.cuda import Candidate, launcher_source, prelude, template_digest
from autotune.digest import digest
from autotune.frontend.custom.template import Template
from autotune.frontend.plan import Covered
from autotune.fusion.parts import Part
from autotune.fusion.space import Config, Target
from autotune.fusion.stage import Stage
from autotune.ir.graph import values_in
from autotune.kernels.families import space_of
from autotune.measure.build.pool import Job
from autotune.measure.build.result import Build
from autotune.measure.client import RETIMING_MS, WorkerClient
from autotune.measure.results import ModelResult, TrialResult
from autotune.measure.stage_reference import stage_reference
from autotune.options import Options
from autotune.search.builds import Builds
from autotune.search.knobs import with_knobs
from autotune.search.known import Workload
from autotune.search.store.records import Trial, Winner
from autotune.workers.devices import Device

# Those of a run's conditions that change a stage's times or verdicts, whichever model it is part of.
_OF_ANY_STAGE = ("device_type", "device", "flags", "compiler", "torch", "tf32")
ALL_RETIMING_MS = 1200.0  # which the stages of a large model share

AnyPlan = TypeVar("AnyPlan", bound=Covered)


class Gated(NamedTuple):
    """A whole model that has been through the gate."""

    result: ModelResult
    text: str
    kernels: Mapping[str, Config]


class Stages(ABC, Generic[AnyPlan]):
    """A plan as a search's subject. It holds no process. A subclass says how the whole is written and gated."""

    def __init__(
        self,
        name: str,
        plan: AnyPlan,
        device: Device,
        options: Options,
        conditions: Mapping[str, Any],
        arithmetic: Mapping[tuple[int, ...], str],
        template: Template | None = None,
    ) -> None:
        """`conditions` are the model's and the machine's. `arithmetic` says how the reference rounds each layer."""
        self.name, self.options, self.template = name, options, template
        self._device, self._arithmetic = device, arithmetic
        self.plan, self.library_ops = plan, plan.library_ops
        self.pytorch_competes = options.library and not template  # whoever brings one wants it, however it fares
        self.own_stages = {name: stage for name, stage in plan.stages.items() if stage.template == "custom"}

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
        built_in = {name: stage for name, stage in plan.stages.items() if name not in self.own_stages}
        self.workloads = {name: Workload.of(stage, plan.tuned.graph) for name, stage in built_in.items()}

    @abstractmethod
    def plan_digest(self) -> str:
        """A digest of the stages, and of all else in the text that would ship."""

    @abstractmethod
    def renders(self, winner: Winner) -> bool:
        """Whether a winner's kernels still render to the very text that was gated."""

    @abstractmethod
    def gate(self, client: WorkerClient, builds: Builds, choice: Mapping[str, Trial], **how: bool) -> Gated:
        """Puts the very text that would ship through the gate. A stage with no trial is left to PyTorch."""

    def library_overhead_ms(self, stage: str) -> float:
        """What leaving a stage to PyTorch costs the host, and its timing hides."""
        return 0.0

    def profile(self, client: WorkerClient) -> list[Part]:
        return client.profile(self.plan)

    def job(self, stage: str, config: Config) -> Job:
        return self._job(self._candidate(stage, config))

    def launcher_job(self) -> Job:
        return "build", prelude(self._device.type) + launcher_source(), self._device.arch, self.conditions["compiler"]

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult:
        return client.measure(self.plan, self._candidate(stage, config), build, best_ms)

    def retime(self, client: WorkerClient, builds: Builds, stage: str, configs: Sequence[Config]) -> list[float] | None:
        """Fresh times of a stage's configurations, and last of PyTorch. None if one of them fails."""
        candidates = [self._candidate(stage, config) for config in configs]
        built = list(zip(candidates, builds.all(map(self._job, candidates)), strict=True))
        budget_ms = min(RETIMING_MS, ALL_RETIMING_MS / len(self.spaces))
        return client.retime(self.plan, built, budget_ms)

    def _candidate(self, stage: str, config: Config) -> Candidate:
        return Candidate(stage, self.plan.stages[stage], config)

    def _job(self, candidate: Candidate) -> Job:
        return "build", candidate.source(self._device.type), self._device.arch, self.conditions["compiler"]

    def _target_of(self, stage: Stage) -> Target:
        reference = self._arithmetic.get(stage.layer or (), "float32")
        return replace(target_of(self._device, self.options), reference_arithmetic=reference)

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
            *["deterministic"] * self.options.deterministic,
            *["in series"] * ("live" in conditions),
        ]
        if stage.template == "custom":  # its CUDA does not follow from the operations that it is checked against
            parts += [stage_reference(stage).code, conditions.get("arithmetic")]
        return f"{stage.template}-{digest(parts)}"


def target_of(device: Device, options: Options) -> Target:
    capability = int(device.arch) if device.is_gpu else Target.capability
    return Target(device.shared_bytes, capability, options.split, deterministic=options.deterministic)


def _run_time_sizes(plan: Covered, shapes: Sequence[Sequence[int]]) -> dict[str, tuple[int, int | None]]:
    """Each run-time size at its largest, and in inputs of these shapes: on the host they are smaller."""
    inputs = zip(values_in(plan.tuned.graph.inputs), shapes, strict=False)
    given = {str(traced): size for value, shape in inputs for traced, size in zip(value.shape, shape, strict=False)}
    return {name: (largest, given.get(str(name))) for name, largest in plan.tuned.graph.sizes.items()}
