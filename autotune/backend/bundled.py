"""Running from a bundle: nothing is searched, built or written. A graph that it has whole is not even planned."""

import functools
import logging
import os
import platform
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from autotune.backend.keys import graph_key, stage_key
from autotune.backend.segment import Programs
from autotune.codegen.bundle import Bundle, BundledGraph, read_bundle, read_manifest
from autotune.errors import InputError
from autotune.frontend.live.flags import allowances
from autotune.frontend.live.plan import LiveGraph, LivePlan, target_of
from autotune.fusion.parts import parts_of
from autotune.runtime.building import arch_name, architecture
from autotune.runtime.live.native import LAUNCHER_NAME
from autotune.runtime.live.program import LiveProgram
from autotune.runtime.prebuilt import load_cuda_runtime, load_from_memory

MOST_NAMED = 8  # stages or graphs in a warning

_LOG = logging.getLogger("autotune")
_LATEST: dict[Path, "OpenBundle"] = {}  # what each folder held when it was last read


class OpenBundle:
    """What a process has loaded of a bundle, and what it has found lacking."""

    def __init__(self, folder: Path, bundle: Bundle) -> None:
        self.folder, self.steps, self._bundle = folder, bundle.steps, bundle
        self.templates = bundle.templates
        self._library = functools.cache(lambda name: load_from_memory(bundle.files[name]))
        self._gaps: dict[str, None] = {}
        self._has_warned = False

    def graphs_for(self, device: torch.device) -> list[BundledGraph]:
        """Those that are right on this device and under today's flags. The more one assumed, the faster it may be."""
        fitting = (graph for graph in self._bundle.graphs if not self._obstacle(graph, device))
        return sorted(fitting, key=lambda graph: -len(graph.assumes))

    def why_not(self, key: str, device: torch.device, *, frozen: bool, trains: bool) -> str:
        """Why none of `graphs_for(device)` is that graph, whole."""
        graphs, arch = self._bundle.graphs, architecture(device)
        same = sorted((graph for graph in graphs if graph.key == key), key=lambda graph: graph.arch != arch)
        if same:
            return self._obstacle(same[0], device) or f"some of its kernels do not run on {arch_name(arch)}"
        if graphs and not self.graphs_for(device):
            return self._obstacle(min(graphs, key=lambda graph: graph.arch != arch), device)
        if graphs and all(graph.frozen != frozen for graph in graphs):
            return f"it was tuned with the option frozen={not frozen}"
        if trains and not any(".backward" in graph.name for graph in graphs):
            return "this call needs gradients, and no backward was tuned. For inference, use torch.no_grad()"
        names = _listed(list(dict.fromkeys(graph.name for graph in graphs)))
        versions = {graph.gated["torch"] for graph in graphs}
        trace = f", or torch {min(versions)} traced it otherwise" if versions - {torch.__version__} else ""
        return f"it has {names}, so the model, its mode or its inputs are not those that were tuned{trace}"

    def program(self, graph: BundledGraph, device: torch.device) -> LiveProgram:
        assert graph.program
        kernels = {name: stage.library for name, stage in graph.stages.items() if stage.library}
        text = self._bundle.files[graph.program].decode()
        return self.loaded(text, kernels, graph.launcher, device, replayed=graph.replayed)

    def loaded(
        self, text: str, kernels: Mapping[str, str], launcher: str | None, device: torch.device, *, replayed: bool
    ) -> LiveProgram:
        files = {**kernels, **({LAUNCHER_NAME: launcher} if launcher else {})}
        try:
            libraries = {name: self._library(file) for name, file in files.items()}
        except OSError as error:  # such as an older C++ library than that of the machine that exported it
            raise InputError(f"The kernels of the bundle {self.folder} do not load here: {error}.") from None
        return LiveProgram.load(text, libraries, device, replayed=replayed)

    def note(self, gap: str) -> None:
        if gap not in self._gaps:
            self._gaps[gap] = None
            _LOG.info("The bundle %s lacks %s", self.folder, gap)

    def warn(self) -> None:
        """Once, of all gaps so far. Where a filter makes that an error, every call with a gap raises it."""
        if not self._has_warned:
            gaps = "\nIt also lacks ".join(self._gaps)
            later = "Later gaps only go to the logger 'autotune', at the level INFO."
            warnings.warn(f"autotune: the bundle {self.folder} lacks {gaps}\n{later}", stacklevel=1)
            self._has_warned = True

    def _obstacle(self, graph: BundledGraph, device: torch.device) -> str:
        if graph.arch != (arch := architecture(device)):
            built = sorted({arch_name(each.arch) for each in self._bundle.graphs if each.key == graph.key})
            return f"it was built for {' and '.join(built)}, and not for {arch_name(arch)}"
        if self._bundle.machine != platform.machine():
            return f"it was built for {self._bundle.machine}, and not for {platform.machine()}"
        if device.type == "cuda" and self._lack_of_driver:
            return f"its kernels cannot run, as {self._lack_of_driver}"
        present = allowances()
        return next((f"it was tuned with {each}" for each in graph.assumes if each not in present), "")

    @functools.cached_property
    def _lack_of_driver(self) -> str | None:
        name = self._bundle.cuda_runtime
        return name and load_cuda_runtime(self._bundle.files[name])


def open_bundle(folder: Path) -> OpenBundle:
    """Reads and checks all of it, once for each export that the folder has held."""
    if folder in _LATEST and not os.path.exists(folder):  # such as a download that was removed after the first call
        return _LATEST[folder]
    manifest = read_manifest(folder)
    try:
        _LATEST[folder] = _opened(folder, manifest)
        return _LATEST[folder]
    except InputError:
        if read_manifest(folder) == manifest:
            raise
    return open_bundle(folder)  # an export has just replaced it


@functools.cache
def _opened(folder: Path, manifest: bytes) -> OpenBundle:
    return OpenBundle(folder, read_bundle(folder, manifest))


class BundledSegment(Programs):
    """A graph's program from the bundle, or else one that is put together from the stages that the bundle has."""

    def __init__(
        self,
        model: str,
        bundle: OpenBundle,
        module: fx.GraphModule,
        device: torch.device,
        *,
        frozen: bool,
        trains: bool,
    ) -> None:
        super().__init__(model, module, device)
        self._bundle, self._has_gap = bundle, False
        key, graphs = graph_key(module), bundle.graphs_for(device)
        if whole := [graph for graph in graphs if graph.key == key and graph.is_whole]:
            if whole[0].program:  # or else PyTorch won. The others serve sizes that its conditions leave out
                self._programs = [bundle.program(graph, device) for graph in whole if graph.program]
            return
        why = bundle.why_not(key, device, frozen=frozen, trains=trains)
        try:  # while Dynamo is compiling, so that it guards whatever the passes assume of the sizes
            plan = LivePlan.of(LiveGraph.of(model, module, device), target_of(device))
        except Exception as error:  # the model still has to run
            self._note(f"a graph of {model}: {why}. It runs in PyTorch, as planning it failed with {error!r}.")
            return
        if plan.stages:
            self._note(f"{plan.live.name}: {why}. {self._assemble(plan, graphs)}")

    def __call__(self, arguments: list[Any]) -> Any:
        if self._has_gap:
            self._bundle.warn()
        return self._run(arguments)

    def _assemble(self, plan: LivePlan, graphs: Sequence[BundledGraph]) -> str:
        """Loads a program with the stages that those graphs have, and says what it is made of."""
        from autotune.codegen.live import live_text  # a whole graph needs no code to be generated

        found = _libraries_of(plan, graphs)
        if not (kernels := {name: library for name, library in found.items() if library}):
            return "It runs in PyTorch."
        launcher = next(graph.launcher for graph in graphs if graph.launcher)
        text = live_text(plan, list(kernels))
        self._programs = [self._bundle.loaded(text, kernels, launcher, self._device, replayed=False)]
        used = f"{len(kernels)} of its {len(plan.stages)} stages run from the bundle, gated singly but not together."
        lacking = [part for part in parts_of(plan.tuned) if part.template and part.name not in found]
        names = [f"{'+'.join(part.ops)} ({', '.join(filter(None, (part.modules[0], part.shape)))})" for part in lacking]
        return f"{used} It lacks these, which run in PyTorch: {_listed(names)}." if names else used

    def _note(self, gap: str) -> None:
        self._has_gap = True
        self._bundle.note(gap)

    def _refuse(self, unmet: str) -> None:
        self._bundle.note(f"a program of {self._model} for calls without {unmet}. They run in PyTorch.")
        self._bundle.warn()


def _libraries_of(plan: LivePlan, graphs: Iterable[BundledGraph]) -> dict[str, str | None]:
    """The library of each of the plan's stages that those graphs have, or None where PyTorch won it."""
    known: dict[str, str | None] = {}
    for stage in (stage for graph in graphs for stage in graph.stages.values()):
        known |= {key: stage.library for key in stage.keys if not known.get(key)}
    names = {stage.key: name for name, stage in plan.stages.items()}
    return {names[stage.key]: known[key] for stage in plan.tuned.stages if (key := stage_key(stage)) in known}


def _listed(names: Sequence[str]) -> str:
    return "; ".join(names[:MOST_NAMED]) + f"; and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
