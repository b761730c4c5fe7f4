"""Format 1 of studies, with the rows of its suites and tables. No other module knows of them.

There each stage of each run had an Optuna study of its own, with a copy of the run's record, and one of them held the
winner. Its trials stay where they are, untouched: a record of format 2 lists them by their numbers.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from autotune.digest import digest
from autotune.search.store.records import FORMAT_VERSION, require_known_format, run_name

if TYPE_CHECKING:  # Optuna is slow to import
    from autotune.search.store.rows import Attributes, Storage


def stored_runs(storage: "Storage") -> "Attributes":
    """Every run's record and winner in today's format. It writes nothing, so it also serves a read-only study."""
    stored = storage.attributes("run", "winner", "passes")
    old = _of_format_1(stored)
    return {name: found for name, found in stored.items() if name not in old} | _converted(storage, old)


def migrate(storage: "Storage") -> None:
    """Brings a study to today's format in one transaction, so that it has either the one format or the other."""
    if _of_format_1(storage.attributes("run")):
        old = _of_format_1(storage.attributes("run", "winner"))
        storage.write({name: dict.fromkeys(found) for name, found in old.items()} | _converted(storage, old))


def suite_row(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A suite's row with every field. One that does not say what made it counts as outdated."""
    unknown = dict.fromkeys(("peak_bytes", "eager_peak_bytes", "tf32_share", "made_by", "checksum"))
    return {"families": [], **unknown, **stored, "asked": {"each_stage": False, **stored["asked"]}}


def family_name(stored: str) -> str:
    """Today's name for the template in a table of best known configurations."""
    return "conv" if stored == "conv2d" else stored


def _of_format_1(stored: "Attributes") -> "Attributes":
    versions = {name: found["run"].get("format", 1) for name, found in stored.items()}
    for name, version in versions.items():
        require_known_format(f"The study of {stored[name]['run']['problem']}", version)
    return {name: stored[name] for name, version in versions.items() if version == 1}


def _converted(storage: "Storage", old: "Attributes") -> "Attributes":
    runs: Attributes = {}
    for study, found in old.items():
        about = found["run"]
        record = {name: about[name] for name in ("problem", "conditions", "last_used")}
        run = runs.setdefault(about["key"], {"run": record | {"format": FORMAT_VERSION, "stages": {}, "numbers": {}}})
        run["run"]["stages"][about["stage"]] = study
        run["run"]["numbers"][study] = {str(each.number): each.user_attrs["number"] for each in storage.trials(study)}
        if winner := found.get("winner"):
            rest = {name: value for name, value in winner.items() if name != "judgement"}
            run["winner"] = {"checksum": digest(winner["submission"]), **rest, "result": winner["judgement"]}
    return {run_name(run["run"]["conditions"], run["run"]["stages"]): run for run in runs.values()}
