"""The Program: a plan with its kernels. Every format of export is rendered from it."""

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autotune.codegen.cuda import Candidate, platform_header, shared_header
from autotune.codegen.python import launch_code, step_lines, text_block
from autotune.codegen.user_code import names_bound_in
from autotune.frontend.plan import Plan
from autotune.fusion.cover import Cover
from autotune.fusion.space import Config, Target
from autotune.fusion.stage import PRODUCTS, Stage
from autotune.ir.graph import DEVICE, values_in
from autotune.kernels.families import architectures, space_of

_RUNTIME = Path(__file__).parents[1] / "runtime"
_USES = {
    "guards": "Guard(",
    "model_guard": "Guard(",
    "layouts": "Layouts(|dense_strides(|backward_by_cudnn(",
    "attention": "backward_by_cudnn(|PASSES = Passes(",
    "launches": "StageGroup(|PASSES = Passes(",
    "helpers": "HelperModules(",
    "live/native": "PASSES = Passes(",
    "live/program": "PASSES = Passes(",
    "defining": "Operator(",
    "operator": "Operator(",
    "passes": "PASSES = Passes(",
}


@dataclass(frozen=True)
class Program:
    """A plan and the kernels of its stages. A stage without a kernel runs in PyTorch."""

    plan: Plan
    kernels: Sequence[Candidate]
    device_type: str  # on which it was gated

    @classmethod
    def of(cls, plan: Plan, configs: Mapping[str, Config], device_type: str) -> "Program":
        stages = all_stages(plan)
        return cls(plan, [Candidate(name, stages[name], config) for name, config in configs.items()], device_type)

    @property
    def configs(self) -> dict[str, Config]:
        return {kernel.name: kernel.config for kernel in self.kernels}

    @property
    def global_names(self) -> set[str]:
        """The names that the runtime and the kernels may take."""
        names = {name for kernel in self.kernels for name in (kernel.function, kernel.name.upper())}
        return names | _runtime_names() | {"CUDA_HEADER", "CPU_HEADER", "COMMON_HEADER", "PRELUDES"}

    def kernels_source(self) -> str:
        """The headers, kernels and launches. An export from the host has the host's header too, and so runs there."""
        platforms = {platform: f"{platform.upper()}_HEADER" for platform in ("cuda", self.device_type)}
        preludes = ", ".join(f"{platform!r}: {name} + COMMON_HEADER" for platform, name in platforms.items())
        return "\n\n".join(
            [
                *(f"{name} = {text_block(platform_header(platform))}\n" for platform, name in platforms.items()),
                f"COMMON_HEADER = {text_block(shared_header('common.cuh'))}\n",
                f"PRELUDES = {{{preludes}}}\n",
                *(launch_code(kernel, architectures(kernel.stage, kernel.config)) for kernel in self.kernels),
            ]
        )

    def weights(self, cover: Cover) -> dict[str, str]:
        """The model's tensors that go straight to a kernel, from their names to their paths."""
        keys, state = {kernel.stage.key for kernel in self.kernels}, cover.graph.state
        operands = (value.name for stage in cover.stages if stage.key in keys for value in stage.inputs.values())
        return {name: state[name] for name in operands if name in state}

    def step_lines(self, cover: Cover, rename: Mapping[str, str] | None = None) -> list[str]:
        functions = {kernel.stage.key: kernel.function for kernel in self.kernels}
        return step_lines(cover.steps, functions, keep=list(values_in(cover.graph.outputs)), rename=rename)

    def constraints(self, cover: Cover) -> dict[str, str]:
        """Those of a user's template on the run-time sizes: as written, to as Python."""
        configs = {kernel.stage.key: kernel.config for kernel in self.kernels}
        own = (stage for stage in cover.stages if stage.template == "custom" and stage.key in configs)
        return dict(each for stage in own for each in stage.parameters["custom"].conditions(configs[stage.key]).items())

    def flag_lines(self, cover: Cover) -> list[str]:
        """Checks cuDNN's flags, whose defaults may change. Products round to TF32 only where the user asked for it."""
        of_cudnn = {stage.key for stage in cover.stages if stage.layer not in (None, PRODUCTS)}
        rounding = (each.stage for each in self.kernels if str(each.config.get("ARITHMETIC")).startswith("tf32"))
        templates = {stage.template for stage in rounding if stage.key in of_cudnn}
        lines = []
        if self.plan.tf32_convolutions and templates - {"recurrent"}:
            lines.append(f"require_tf32_convolutions({DEVICE.text})")
        if self.plan.tf32_recurrences and "recurrent" in templates:
            is_allowed = f"{DEVICE.text}.index is None or torch.backends.cudnn.rnn.fp32_precision == 'tf32'"
            lines.append(f"require({is_allowed}, 'TF32 to be allowed in recurrent layers, as it was in tuning')")
        return lines


def all_stages(plan: Plan) -> dict[str, Stage]:
    """The stages that are tuned, and then those that only the other mode or cast inputs have."""
    known = {stage.key for stage in plan.stages.values()}
    untuned = {stage.key: stage for cover in plan.covers for stage in cover.stages if stage.key not in known}
    return plan.stages | {f"{stage.template}_{at}": stage for at, stage in enumerate(untuned.values(), len(known))}


def with_untuned(plan: Plan, tuned: Mapping[str, Config], target: Callable[[Stage], Target]) -> dict[str, Config]:
    """Adds a configuration for each stage that is not tuned: that of the same operations if it fits, or the default."""
    configs = dict(tuned)
    for name, stage in all_stages(plan).items():
        if name not in plan.stages:
            space = space_of(stage, target(stage))
            twins = [config for other, config in tuned.items() if plan.stages[other].op_names == stage.op_names]
            fitting = (config for config in twins if config in space and space.takes(config))
            if config := next(itertools.chain(fitting, space.defaults()), None):
                configs[name] = config
    return configs


def in_mode_order(covers: Iterable[Cover]) -> list[Cover]:
    """The cover of train(), and then that of eval()."""
    return sorted(covers, key=lambda cover: not cover.graph.training)


def by_mode(training: Sequence[str], evaluating: Sequence[str]) -> list[str]:
    """The lines of one forward for both. Each must end in a return."""
    if training == evaluating:
        return list(training)
    starts = [at for at, line in enumerate(training) if not line.startswith((" ", ")"))]
    shared = max(at for at in starts if training[:at] == evaluating[:at])
    return [*training[:shared], "if self.training:", *indented(training[shared:]), *evaluating[shared:]]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def runtime_source(user: str) -> str:
    """The modules of the runtime that this source uses, as one, with their imports on top."""
    wanted = [name for name, words in _USES.items() if any(word in user for word in words.split("|"))]
    imports = [
        f"import {module}" for module in ("math", "operator", "os", "warnings") if re.search(rf"\b{module}\.", user)
    ]
    bodies = []
    for name in ("building", "__init__", *wanted):
        own_imports, body = runtime_module(name)
        imports += own_imports
        bodies.append(body)
    if "ops.aten" in user.replace("torch.ops", ""):
        imports.append("from torch import ops")
    return "\n\n".join(["\n".join(_merged(imports)), *bodies])


def runtime_module(name: str) -> tuple[list[str], str]:
    """Its imports from outside the runtime, and all that follows them."""
    text = (_RUNTIME / f"{name}.py").read_text(encoding="utf-8")
    statements = ast.parse(text).body[1:]
    first = next(each for each in statements if not isinstance(each, ast.Import | ast.ImportFrom))
    imports = [line for each in statements[: statements.index(first)] if "autotune" not in (line := ast.unparse(each))]
    return imports, "".join(text.splitlines(keepends=True)[first.lineno - 1 :])


@cache
def _runtime_names() -> set[str]:
    imports, loader = runtime_module("prebuilt")
    return names_bound_in("\n".join([runtime_source(" ".join(_USES.values())), *imports, loader]))


def _merged(imports: Sequence[str]) -> list[str]:
    """The imports, with one line for each module."""
    names: dict[str, set[str]] = {}
    for start, _, listed in (line.partition(" import ") for line in imports):
        names.setdefault(start, set()).update(filter(None, listed.split(", ")))
    lines = [f"{start} import {', '.join(sorted(listed))}" if listed else start for start, listed in names.items()]
    return sorted(lines, key=lambda line: ("torch" in line, line.startswith("from"), line))
