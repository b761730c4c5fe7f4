"""What made a row, so that one from other templates, or an export that has changed since, is noticed."""

from collections.abc import Sequence
from pathlib import Path

from autotune.codegen.cuda import template_digest
from autotune.digest import digest
from autotune.kernels.families import TEMPLATES

PACKAGE = Path(__file__).parents[1]


class Provenance:
    """Of a row that is made now."""

    def __init__(self) -> None:
        names = (path.parent.name for path in TEMPLATES.glob("*/kernel.cu.j2"))
        self._templates = {name: template_digest(name) for name in names}
        paths = sorted(PACKAGE.glob("runtime/*.py"))
        self._runtime = digest([path.read_text(encoding="utf-8-sig") for path in paths])

    def digest(self, families: Sequence[str]) -> str:
        """Of the families' CUDA and the runtime that exports carry. With none named, any might have given a kernel."""
        return digest(
            self._runtime, [(name, self._templates.get(name)) for name in sorted(families or self._templates)]
        )


def checksum(export: str) -> str:
    """Whatever line ends a copy to another machine has given it."""
    return digest(export.replace("\r\n", "\n").replace("\r", "\n"))
