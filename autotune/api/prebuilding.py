"""export --prebuilt."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.codegen.prebuilt import gated_arch
from autotune.errors import InputError
from autotune.measure.build.portable import HOST
from autotune.report.summaries import Report
from autotune.workers.remote import ForkServer, LostError, Remote

PREBUILDER = "autotune.measure.build.prebuilder:Prebuilder"


def prebuilt_texts(texts: Mapping[Path, str], further: Sequence[str]) -> tuple[dict[Path, str], Report, list[str]]:
    """The exports with their binaries, by file; the architectures, for a report; and warnings."""
    with ForkServer() as fork_server, contextlib.closing(Remote(fork_server, PREBUILDER)) as prebuilder:
        try:
            built: dict[Path, str] = prebuilder.call("run", texts, further)
        except LostError as lost:
            raise InputError(f"While building the kernels: {lost}. Nothing was written.") from None
    gated = list(dict.fromkeys(map(gated_arch, texts.values())))
    never_run = [arch for arch in further if gated != [arch]]
    warnings = []
    if never_run:
        listed = ", ".join(f"sm_{arch}" for arch in never_run)
        warnings.append(f"The kernels for {listed} have never run. On such a GPU, `autotune eval` gates the file.")
    elif gated == [HOST]:
        warnings.append("It is prebuilt only for the host, on which it was tuned. --arch names GPUs.")
    return built, {"gated": gated, "never_run": never_run}, warnings
