"""Keeping a finished program in its study, with all that a bundle is built from."""

import traceback
from collections import defaultdict

import torch

from autotune.backend.keys import stage_key
from autotune.backend.ready import Ready
from autotune.backend.settings import Settings
from autotune.codegen.cuda import Candidate, launcher_source, prelude
from autotune.frontend.custom.layers.plan import stored_templates
from autotune.frontend.live.flags import allowances
from autotune.frontend.live.plan import LivePlan
from autotune.kernels.families import architectures
from autotune.search.store.programs import StoredProgram, StoredStage, store_program
from autotune.search.store.rows import Storage
from autotune.workers.devices import Device


def keep_program(
    storage: Storage, plan: LivePlan, key: str, found: Ready, device: Device, settings: Settings, *, is_final: bool
) -> None:
    keys, stages, graph = defaultdict(set), {}, plan.tuned.graph
    for stage in plan.tuned.stages:
        keys[stage.key].add(stage_key(stage))
    for name, stage in plan.stages.items():
        config = found.kernels.get(name) if found.text else None
        source = None if config is None else Candidate(name, stage, config).source(device.type)
        runs_on = [] if config is None else architectures(stage, config)
        stages[name] = StoredStage(sorted(keys[stage.key]), source, runs_on)
    program = StoredProgram(
        name=plan.live.name,
        model=plan.live.model.removesuffix(".backward"),
        within=_modules_being_called(),
        key=key,
        text=found.text,
        stages=stages,
        launcher=prelude(device.type) + launcher_source(),
        replayed=found.replayed,
        arch=device.arch,
        assumes=allowances(graph),
        frozen=settings.frozen,
        gated={"gate": settings.gate, "device": device.name, "torch": device.torch},
        is_final=is_final,
        templates=stored_templates(plan.live.graph),
    )
    store_program(storage, program, repr((graph.conditions, plan.live.ranges, plan.live.flags)))


def _modules_being_called() -> list[str]:
    """Behind a graph break, a graph is named after its own layer or function, and only these tell its model."""
    calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is torch.nn.Module._call_impl.__code__)
    modules = (frame.f_locals["self"] for frame in calls)
    return sorted({type(getattr(module, "_orig_mod", module)).__name__ for module in modules})
