"""Whether a prebuilt export ran its own binaries under the gate, or built others from its source."""

from collections.abc import Mapping
from typing import Any

from autotune.measure.results import RAN_PREBUILT, Cause, RejectedError


def require_whole_binaries(namespace: Mapping[str, Any]) -> None:
    """With a compiler at hand a damaged export would pass, and then fail on the machine that it is meant for."""
    if any(each.is_damaged() for each in _prebuilt_in(namespace)):
        raise RejectedError(Cause.COMPILE, "its prebuilt kernels are damaged. Export it again")


def note_binaries(namespace: Mapping[str, Any], checks: list[str], notes: list[str]) -> None:
    """Call it once the kernels have run."""
    found = [loaded for each in _prebuilt_in(namespace) for loaded in each.found.values()]
    if failure := next((each.failure for each in found if each.failure), None):
        checks[:] = [each for each in checks if each != RAN_PREBUILT]
        if (note := f"This verdict is not on its binaries: {failure}.") not in notes:
            notes.append(note)
    elif found and RAN_PREBUILT not in checks:
        checks.append(RAN_PREBUILT)


def _prebuilt_in(namespace: Mapping[str, Any]) -> list[Any]:
    return list(namespace.get("PREBUILT", ())) if "Prebuilt" in namespace else []
