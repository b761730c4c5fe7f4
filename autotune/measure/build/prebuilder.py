"""`export --prebuilt`: building the kernels that exports hold. It runs in a child process, and needs no GPU."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autotune.codegen.prebuilt import gated_arch, with_binaries
from autotune.errors import InputError
from autotune.frontend.problem.source import blaming
from autotune.measure.build.portable import HOST, build_portable, cuda_runtime
from autotune.runtime.building import arch_name


class _Job(NamedTuple):
    name: str
    source: str
    arch: str


class Prebuilder:
    def run(self, texts: Mapping[Path, str], further: Sequence[str]) -> dict[Path, str]:
        """The exports with their binaries, for the architecture that each was gated on and for the `further` ones."""
        jobs = {path: list(_jobs(path, text, further)) for path, text in texts.items()}
        built: dict[tuple[str, str], bytes] = {}
        every = [(f"{job.name} of {path.name}", job) for path, listed in jobs.items() for job in listed]
        for arch in dict.fromkeys(job.arch for _, job in every):
            names = {job.source: name for name, job in every if job.arch == arch}
            built |= {(source, arch): library for source, library in build_portable(names, arch).items()}
        runtime = cuda_runtime() if any(arch != HOST for _, arch in built) else None
        return {
            path: with_binaries(
                text,
                {(job.source, job.arch): built[job.source, job.arch] for job in jobs[path]},
                runtime if any(job.arch != HOST for job in jobs[path]) else None,
                _notes(text, further),
            )
            for path, text in texts.items()
        }


def _jobs(path: Path, text: str, further: Sequence[str]) -> Iterator[_Job]:
    """The sources come from running the very text, so they are those that it will ask for."""
    namespace: dict[str, Any] = {}
    with blaming(path):
        exec(text, namespace)
    gated, preludes = gated_arch(text), namespace["PRELUDES"]
    kernels = {name.lower(): each for name, each in namespace.items() if isinstance(each, namespace["Kernel"])}
    for arch in dict.fromkeys([gated, *further]):
        if (platform := "cpu" if arch == HOST else "cuda") not in preludes:
            raise InputError(f"--arch {arch}: {path.name} was tuned on a GPU, so its kernels are not for the host.")
        for name, kernel in kernels.items():
            if arch not in (HOST, gated) and (wanted := kernel.other_gpus_wanted(int(arch))):
                raise InputError(
                    f"--arch {arch}: as it was tuned, {name} of {path.name} needs {wanted}, for its instructions or "
                    f"its shared memory. Search on an sm_{arch} for kernels that fit it. Nothing was written."
                )
            yield _Job(name, preludes[platform] + kernel.body, arch)
    if passes := namespace.get("PASSES"):  # which take calls only on the architecture that they were tuned on
        yield _Job("the launcher", passes.launcher, HOST)
        prelude = preludes["cpu" if gated == HOST else "cuda"]
        for which in ("forward", "backward"):
            for name, body in getattr(passes, which).kernels.items():
                yield _Job(f"the {which}'s {name}", prelude + body, gated)


def _notes(text: str, further: Sequence[str]) -> list[str]:
    gated = gated_arch(text)
    notes = [f"Prebuilt for {arch_name(gated)}, where the gate ran its kernels."]
    if others := ", ".join(arch_name(arch) for arch in further if arch != gated):
        notes.append(f"Prebuilt, but NEVER RUN, gated or timed, for {others}. `autotune eval` gates it on such a GPU.")
    return [*notes, "On another GPU, or after an edit to a kernel, it builds from source, with ninja and nvcc."]
