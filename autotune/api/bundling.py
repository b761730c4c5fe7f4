"""export --format bundle."""

import platform
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.codegen.bundle import Bundle, BundledGraph, BundledStage, require_replaceable, write_bundle
from autotune.errors import InputError
from autotune.measure.build.cache import shared_study
from autotune.measure.build.portable import HOST, build_portable, cuda_runtime, parse_archs
from autotune.options import Options
from autotune.report import files
from autotune.report.files import DEFAULTS, PathLike
from autotune.report.summaries import Report
from autotune.runtime import is_among
from autotune.runtime.building import arch_name
from autotune.search.store.location import Location, name_of, open_study
from autotune.search.store.programs import StoredProgram, StoredStage, read_programs, read_steps

_OPTIONS = ("device", "storage")  # the only ones that apply
_FLAGS = {"library": "--no-library", "split": "--no-split", "knobs": "--knob"}  # not spelled as their options are


def export_bundle(
    output: Path,
    study: PathLike | None,
    model: str | None,
    arch: str | float | Sequence[str | float],
    options: Options,
    of_problems: Mapping[str, object],
) -> Report:
    """Builds the study's live programs whose names contain `model`: for their own GPU, and for `arch`.

    `of_problems` are the command's other arguments, which have to be None.
    """
    others = [flag for flag, value in of_problems.items() if value is not None]
    changed = (name for name, value in vars(options).items() if value != getattr(DEFAULTS, name))
    others += [_FLAGS.get(name, f"--{name.replace('_', '-')}") for name in changed if name not in _OPTIONS]
    if others:
        raise InputError(
            f"A bundle holds a study's live models as they were tuned, so it does not go with {others[0]}. "
            "Write `export --study PATH --format bundle -o DIR`."
        )
    location, archs = files.live_location(study, options), parse_archs(arch)
    if not study and not shared_study().exists():
        raise InputError(f"Name a --study: no live model has been tuned into {location} yet.")
    require_replaceable(output)
    with open_study(location, writing=False) as storage:
        stored, steps = read_programs(storage), read_steps(storage)
    programs = _named(stored, model or "")
    programs = [each for each in programs if options.device_type in (None, "cpu" if each.arch == HOST else "cuda")]
    _require_some(programs, stored, location)
    on_gpu = [each for each in programs if each.arch != HOST]
    if (set(archs) - {HOST} and not on_gpu) or (HOST in archs and on_gpu):
        raise InputError("--arch names further GPUs for a model that was tuned on one. The host has graphs of its own.")

    tuned = {(each.key, each.arch) for each in programs}
    jobs = [(each, each.arch) for each in programs]
    jobs += [(each, other) for each in on_gpu for other in archs if (each.key, other) not in tuned]
    models = {each.model for each in programs}
    verdicts = {each.key: each.miss for each in steps if not model or each.model in models}
    templates = {name: each for program in reversed(programs) for name, each in program.templates.items()}  # the latest
    bundle = Bundle(platform.machine(), steps=verdicts, templates=templates)
    for target in dict.fromkeys(target for _, target in jobs):
        chosen = [program for program, its_target in jobs if its_target == target]
        libraries = _libraries(chosen, target, bundle)
        bundle.graphs += [_graph(program, target, libraries, bundle) for program in chosen]
    if any(graph.launcher for graph in bundle.graphs if graph.arch != HOST):
        bundle.cuda_runtime = bundle.add_file("libcudart", ".so", cuda_runtime())
    write_bundle(output, bundle)
    return {
        "output": str(output),
        "format": "bundle",
        "study": name_of(location),
        "graphs": list(map(_summary, bundle.graphs)),
        "bytes": sum(map(len, bundle.files.values())),
        "warnings": _warnings(jobs, [each for each in stored if each not in programs]),
    }


def _named(programs: Sequence[StoredProgram], text: str) -> list[StoredProgram]:
    """Those with the text in their names, or in that of a module around them, each with its backward."""
    text = text.casefold()
    within = {each.model for each in programs if any(text in name.casefold() for name in each.within)}
    return [each for each in programs if text in each.name.casefold() or each.model in within]


def _require_some(programs: Sequence[StoredProgram], stored: Sequence[StoredProgram], location: Location) -> None:
    if not stored:
        raise InputError(
            f"{location} has no finished live model. "
            "Call the model once under torch.compile(backend='autotune'), with this file as the option `study`."
        )
    if not programs:
        held = "; ".join(dict.fromkeys(f"{each.name} on {each.gated['device']}" for each in stored))
        raise InputError(f"{location} has no live model with this --model and this --device. It holds: {held}.")


def _runs_on(stage: StoredStage, program: StoredProgram, arch: str) -> bool:
    return stage.source is None or arch == program.arch or is_among(int(arch), stage.runs_on)


def _libraries(programs: Sequence[StoredProgram], arch: str, bundle: Bundle) -> dict[str, str]:
    """Builds the programs' kernels into the bundle, and gives the file of each source."""
    stems: dict[str, str] = {}
    for program in programs:
        for name, stage in program.stages.items():
            if stage.source is not None and _runs_on(stage, program, arch):
                stems |= {stage.source: name.rpartition("_")[0], program.launcher: "launcher"}
    built = build_portable(stems, arch) if stems else {}
    tag = arch if arch == HOST else f"sm{arch}"
    return {source: bundle.add_file(f"{stem}_{tag}", ".so", built[source]) for source, stem in stems.items()}


def _graph(program: StoredProgram, arch: str, libraries: Mapping[str, str], bundle: Bundle) -> BundledGraph:
    stages = {
        name: BundledStage(stage.keys, stage.source and libraries[stage.source])
        for name, stage in program.stages.items()
        if _runs_on(stage, program, arch)
    }
    is_whole = len(stages) == len(program.stages)
    return BundledGraph(
        name=program.name,
        key=program.key,
        arch=arch,
        assumes=program.assumes,
        frozen=program.frozen,
        gated=program.gated,
        is_whole=is_whole,
        program=bundle.add_file(program.name, ".py", program.text.encode()) if is_whole and program.text else None,
        replayed=program.replayed,
        launcher=libraries[program.launcher] if any(stage.library for stage in stages.values()) else None,
        stages=stages,
    )


def _summary(graph: BundledGraph) -> Report:
    kernels = sum(stage.library is not None for stage in graph.stages.values())
    about = {"name": graph.name, "arch": graph.arch, "kernels": kernels, "whole": graph.is_whole}
    return {**about, "frozen": graph.frozen, **graph.gated}


def _warnings(jobs: Sequence[tuple[StoredProgram, str]], left_out: Sequence[StoredProgram]) -> list[str]:
    warnings = []
    for program, arch in jobs:
        if not program.is_final:
            warnings.append(f"The search of {program.name} was cut short. Call the model again to finish it.")
        if arch == HOST:
            warnings.append("Graphs that were tuned on the host only serve CPU tensors, for testing.")
        if arch != program.arch:
            warnings.append(f"The kernels for {arch_name(arch)} are only compiled: the gate ran on another GPU.")
        if lacking := [name for name, stage in program.stages.items() if not _runs_on(stage, program, arch)]:
            warnings.append(f"On {arch_name(arch)}, {program.name} lacks {', '.join(lacking)}: tune it there.")
    if left_out:
        warnings.append(f"Left out: {'; '.join(dict.fromkeys(each.name for each in left_out))}.")
    return list(dict.fromkeys(warnings))
