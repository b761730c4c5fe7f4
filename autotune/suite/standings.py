"""Where a suite stands: the rows that it has, those that it lacks, and its scoreboard."""

from collections.abc import Sequence
from pathlib import Path

from autotune.errors import InputError
from autotune.options import Options
from autotune.report.files import PathLike, Settings, write
from autotune.report.summaries import Report
from autotune.search.known import Entry
from autotune.search.store.location import name_of
from autotune.suite import board
from autotune.suite.problems import SuiteProblem
from autotune.suite.result_store import ResultStore
from autotune.suite.row import Demand, Row, Status
from autotune.suite.score import scoreboard


class Standings:
    def __init__(
        self, problems: Sequence[SuiteProblem], folder: Path, options: Options, settings: Settings, *, on_gpu: bool
    ) -> None:
        self.results = ResultStore(folder, options, on_gpu=on_gpu)
        self.warnings = self.results.warnings
        self._problems, self._on_gpu = problems, on_gpu
        self._about: Report = {
            "study": str(folder),
            **({"storage": self.results.url.public} if self.results.url else {}),
            "mode": options.mode,
            "gate": options.gate,
            "tf32": options.tf32,
            "dtype": options.dtype,
            "vary": {name: list(ends) for name, ends in options.vary.items()},
            "settings": {name: repr(value) for name, value in (settings or {}).items()},
        }
        # Copies of one problem in several folders are measured once.
        self._distinct = {problem.key: problem for problem in reversed(problems) if problem.source}
        self._rows = {key: row for key in self._distinct if (row := self.results.read(key))}
        self._damaged = {key: why for key, row in self._rows.items() if (why := self._damage(key, row))}
        self.warnings += [f"{why} Its problem counts as not yet run." for why in self._damaged.values()]
        self._stem = folder / "-".join(
            filter(None, ["scoreboard", options.dtype, *options.gate_conditions.values(), "host" * (not on_gpu)])
        )
        gpus = ResultStore(folder, options, on_gpu=True)
        if not on_gpu and (count := sum(gpus.row_file(key).exists() for key in self._distinct)):
            self.warnings.append(f"{count} rows from a GPU are kept apart: `--device cuda --timeout 0` shows them.")

    def unfinished(self, demand: Demand, *, retry: bool, refresh: bool = False) -> list[tuple[SuiteProblem, Demand]]:
        """The problems to measure. One that is measured again keeps what was asked of it before."""
        work = []
        for problem in self._problems:
            old = self._rows.get(problem.key)
            is_void = problem.key in self._damaged or (refresh and old and self.results.is_outdated(old))
            if self._distinct.get(problem.key) is problem and (is_void or not (old and old.meets(demand, retry=retry))):
                work.append((problem, demand.with_all_of(old.asked) if old else demand))
        return work

    def keep(self, problem: SuiteProblem, row: Row, submission: str | None) -> None:
        old = self._rows.get(problem.key)
        if row.status == Status.FAILED and old and old.status == Status.TUNED and problem.key not in self._damaged:
            self.warnings.append(f"{problem.name} keeps its earlier row, because it failed this time: {row.reason}")
            return
        self._rows[problem.key] = self.results.keep(problem.key, row, submission)
        self._damaged.pop(problem.key, None)

    def entries(self) -> list[Entry]:
        return [Entry.of_cells(cells) for row in self._rows.values() for cells in row.known]

    def publish(self, csv: PathLike | None = None, markdown: PathLike | None = None) -> Report:
        """Writes the scoreboard into the folder, and to the given files too."""
        files = {"csv": f"{self._stem}.csv", "markdown": f"{self._stem}.md"}
        rows = {problem.name: self._row_of(problem) for problem in self._problems}
        stale = {key for key, row in self._rows.items() if self.results.is_outdated(row)} - self._damaged.keys()
        outdated = {problem.name for problem in self._problems if problem.key in stale}
        report: Report = (
            scoreboard(rows, on_gpu=self._on_gpu, outdated=outdated) | self._about | files | {"warnings": self.warnings}
        )
        for line, problem in zip(report["rows"], self._problems, strict=True):
            study, export = self.results.study(problem.key), self.results.export(problem.key)
            line["study"] = name_of(study) if (study.exists() if isinstance(study, Path) else line["trials"]) else None
            line["export"] = str(export) if line["status"] == Status.TUNED and export.exists() else None
        for paths, text in (((files["csv"], csv), board.to_csv), ((files["markdown"], markdown), board.to_markdown)):
            for path in filter(None, paths):
                write(Path(path), text(report))
        return report

    def _row_of(self, problem: SuiteProblem) -> Row:
        if problem.source is None:
            return Row(status=Status.FAILED.value, reason=problem.unreadable)
        return Row() if problem.key in self._damaged else self._rows.get(problem.key) or Row()

    def _damage(self, key: str, row: Row) -> str | None:
        """Why a row's export cannot be used, if it cannot."""
        try:
            if row.status == Status.TUNED:
                self.results.submission(key, row)
        except InputError as error:
            return str(error)
        return None
