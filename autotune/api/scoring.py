"""suite."""

import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.api.arguments import checked
from autotune.errors import InputError
from autotune.options import SUITE_TRIALS, Options
from autotune.report import files
from autotune.report.files import DEFAULTS, STUDIES, PathLike, Settings
from autotune.report.summaries import Report
from autotune.search import known
from autotune.search.store.location import require_no_url, require_reachable
from autotune.suite.problems import SuiteProblem, find_problems
from autotune.suite.result_store import only_suite_in
from autotune.suite.row import Demand, Row
from autotune.suite.runner import Runner
from autotune.suite.score import scoreboard
from autotune.suite.standings import Standings


@checked
def suite(
    paths: PathLike | Sequence[PathLike],
    *,
    trials: int = SUITE_TRIALS,
    each_stage: bool = False,
    study: PathLike | None = None,
    settings: Settings = None,
    timeout: float | None = None,
    compile: bool = False,
    retry: bool = False,
    refresh: bool = False,
    record: PathLike | None = None,
    csv: PathLike | None = None,
    markdown: PathLike | None = None,
    options: Options = DEFAULTS,
    on_progress: Callable[[Report], None] = lambda progress: None,
) -> Report:
    """Tunes every problem in the files and folders, and returns the scoreboard.

    `study` is the suite's folder. A problem's finished row there is kept unless more is asked of it, its export has
    changed, it has no submission and `retry` is set, or older templates made it and `refresh` is set.
    With `each_stage`, `trials` come on top of one for each distinct stage. `on_progress` gets each new row.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    if trials < 1:
        raise InputError(f"trials must be at least 1, not {trials}.")
    if options.template or options.submission or options.knobs:
        raise InputError("A template, a submission and knobs belong to one problem, so a suite takes none.")
    folder = require_no_url(Path(study)) if study else STUDIES / "suite"
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    problems, skipped = find_problems(given, settings or {}, options, outside=folder)
    inputs = [*(problem.path for problem in problems), *skipped, options.known]
    outputs = [Path(path) for path in (csv, markdown, record) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError("--csv, --markdown and --record each need a file of their own.")
    for output in filter(None, (csv, markdown)):
        files.require_writable(Path(output), [*inputs, known.SHIPPED])

    with only_suite_in(folder), Runner(options) as runner:
        # A named device need not be here: its finished rows can be read anywhere.
        on_gpu = (options.device_type or runner.device_pool.device.type) == "cuda"
        files.require_recordable(record, options, on_gpu=on_gpu)
        standings = Standings(problems, folder, options, settings, on_gpu=on_gpu)
        if options.storage is not None:
            require_reachable(location := standings.results.study(""))
            for output in outputs:
                files.require_writable(output, [location])
        if skipped:
            standings.warnings.append(f"Left out, having neither Model nor get_inputs: {', '.join(map(str, skipped))}")
        if compile and not on_gpu:
            standings.warnings.append("--compile is left out on the host, where its time would say nothing.")
        demand = Demand(trials=trials, compile=compile and on_gpu, each_stage=each_stage)
        work = standings.unfinished(demand, retry=retry, refresh=refresh)
        left = {problem.key for problem, _ in work}

        def on_row(problem: SuiteProblem, row: Row, submission: str | None) -> None:
            standings.keep(problem, row, submission)
            left.remove(problem.key)
            [line] = scoreboard({problem.name: row}, on_gpu=on_gpu)["rows"]
            on_progress({"row": line, "finished": len(work) - len(left), "problems": len(work)})
            standings.publish()

        workers = []
        report = standings.publish(csv, markdown)  # a file that cannot be written is better found now
        if work and time.monotonic() < deadline:
            try:
                runner.run(work, standings.results, deadline, on_row)
                standings.warnings += [*runner.device_pool.left_out, *runner.device_pool.losses]
            finally:
                report = standings.publish(csv, markdown)
            workers = runner.device_pool.worker_reports
        report |= {"workers": workers, "new_rows": len(work) - len(left), "stopped": "timeout" if left else "done"}
        return report | files.record_entries(record, standings.entries())
