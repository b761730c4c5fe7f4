"""Where a suite stands: the rows that it has, those that it lacks, and its scoreboard."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autotune.errors import InputError
from autotune.report.files import PathLike, Settings, write
from autotune.report.summaries import Report
from autotune.search.known import Entry
from autotune.search.rig import Options
from autotune.search.store.location import name_of
from autotune.suite import board
from autotune.suite.problems import SuiteProblem
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Demand, Row, Status
from autotune.suite.score import scoreboard


class Standings:
    def __init__(
        self, entrants: Sequence[SuiteProblem], folder: Path, options: Options, settings: Settings, *, on_gpu: bool
    ) -> None:
        self.shelf = ResultStore(folder, options, on_gpu=on_gpu)
        self.warnings = self.shelf.warnings
        self._entrants, self._on_gpu = entrants, on_gpu
        self._about: Report = {
            "study": str(folder),
            **({"storage": self.shelf.url.public} if self.shelf.url else {}),
            "mode": options.mode,
            "tf32": options.tf32,
            "dtype": options.dtype,
            "vary": {name: list(ends) for name, ends in options.vary.items()},
            "settings": {name: repr(value) for name, value in (settings or {}).items()},
        }
        # Copies of one problem in several folders are measured once.
        self._distinct = {entrant.key: entrant for entrant in reversed(entrants) if entrant.problem}
        self._rows = {key: row for key in self._distinct if (row := self.shelf.read(key))}
        self._damaged = {key: why for key, row in self._rows.items() if (why := self._damage(key, row))}
        self.warnings += [f"{why} Its problem counts as not yet run." for why in self._damaged.values()]
        self._stem = folder / "-".join(filter(None, ["scoreboard", options.dtype, "host" * (not on_gpu)]))
        gpus = ResultStore(folder, options, on_gpu=True)
        if not on_gpu and (count := sum(gpus.row_file(key).exists() for key in self._distinct)):
            self.warnings.append(f"{count} rows from a GPU are kept apart: `--device cuda --timeout 0` shows them.")

    def unfinished(self, demand: Demand, *, retry: bool, refresh: bool = False) -> list[tuple[SuiteProblem, Demand]]:
        """A row that is measured again keeps what was asked of it before."""
        work = []
        for entrant in self._entrants:
            old = self._rows.get(entrant.key)
            is_void = entrant.key in self._damaged or (refresh and old and self.shelf.is_outdated(old))
            if self._distinct.get(entrant.key) is entrant and (is_void or not (old and old.meets(demand, retry=retry))):
                before = old.asked if old else demand
                trials, with_compile = max(demand.trials, before.trials), demand.compile or before.compile
                work.append((entrant, replace(demand, trials=trials, compile=with_compile)))
        return work

    def keep(self, entrant: SuiteProblem, row: Row, submission: str | None) -> None:
        old = self._rows.get(entrant.key)
        if row.status == Status.FAILED and old and old.status == Status.TUNED and entrant.key not in self._damaged:
            self.warnings.append(f"{entrant.name} keeps its earlier row, because it failed this time: {row.reason}")
            return
        self._rows[entrant.key] = self.shelf.keep(entrant.key, row, submission)
        self._damaged.pop(entrant.key, None)

    def entries(self) -> list[Entry]:
        return [Entry.of_cells(cells) for row in self._rows.values() for cells in row.known]

    def publish(self, csv: PathLike | None = None, markdown: PathLike | None = None) -> Report:
        """Writes the scoreboard into the folder, and to the given files too."""
        files = {"csv": f"{self._stem}.csv", "markdown": f"{self._stem}.md"}
        rows = {entrant.name: self._row_of(entrant) for entrant in self._entrants}
        stale = {key for key, row in self._rows.items() if self.shelf.is_outdated(row)} - self._damaged.keys()
        outdated = {entrant.name for entrant in self._entrants if entrant.key in stale}
        report: Report = (
            scoreboard(rows, on_gpu=self._on_gpu, outdated=outdated) | self._about | files | {"warnings": self.warnings}
        )
        for line, entrant in zip(report["rows"], self._entrants, strict=True):
            study, export = self.shelf.study(entrant.key), self.shelf.export(entrant.key)
            line["study"] = name_of(study) if (study.exists() if isinstance(study, Path) else line["trials"]) else None
            line["export"] = str(export) if line["status"] == Status.TUNED and export.exists() else None
        for form, given, text in (
            ("csv", csv, board.to_csv(report)),
            ("markdown", markdown, board.to_markdown(report)),
        ):
            for path in filter(None, (files[form], given)):
                write(Path(path), text)
        return report

    def _row_of(self, entrant: SuiteProblem) -> Row:
        if entrant.problem is None:
            return Row(status=Status.FAILED.value, reason=entrant.unreadable)
        return Row() if entrant.key in self._damaged else self._rows.get(entrant.key) or Row()

    def _damage(self, key: str, row: Row) -> str | None:
        """Why its export cannot be used."""
        try:
            if row.status == Status.TUNED:
                self.shelf.submission(key, row)
        except InputError as error:
            return str(error)
        return None
