"""What a search says on stderr while it runs, and what a live model's says when it has finished."""

import contextlib
import math
import shlex
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.table import Column

from autotune.report import parts, summaries
from autotune.report.summaries import Report
from autotune.report.terminal import console, say, say_command
from autotune.search.store.location import InDatabase, Location, name_of
from autotune.search.store.records import Run

LOG_EVERY_SECONDS = 10
LOG_A_GAIN_AFTER_SECONDS = 1


@contextlib.contextmanager
def live_progress(trials: int | None) -> Iterator[Callable[[Report], None]]:
    """Shows the states of `summaries.progress`: a bar on a terminal, and a line now and then in a log or a notebook."""
    out = console(stderr=True)
    elapsed = progress.TimeElapsedColumn(Column(no_wrap=True))  # so that only the bar gives way
    columns = progress.BarColumn(20), elapsed, progress.TextColumn("{task.description}")
    bar = progress.Progress(*columns, console=out, transient=True, disable=not out.is_terminal, redirect_stdout=False)
    task = bar.add_task("tracing", total=trials)
    logged_at, logged_ms, warned = -math.inf, None, 0

    def update(state: Report) -> None:
        nonlocal logged_at, logged_ms, warned
        say(out, *state["warnings"][warned:])
        warned = len(state["warnings"])
        status = f"{state['trials']}{f'/{trials}' if trials else ''} trials, {_time(state)}, {state['failed']} failed"
        bar.update(task, completed=state["trials"], description=status)
        pause = LOG_EVERY_SECONDS if state["best_ms"] == logged_ms else LOG_A_GAIN_AFTER_SECONDS if logged_ms else 0
        if not out.is_terminal and time.monotonic() - logged_at >= pause:
            logged_at, logged_ms = time.monotonic(), state["best_ms"]
            say(out, status)

    with bar if out.is_terminal else contextlib.nullcontext():
        yield update


def _time(state: Report) -> str:
    ms, eager_ms, on_host = state["best_ms"], state["eager_ms"], not state["on_gpu"]
    if not ms:
        return "no time yet"
    if eager_ms:
        return f"model {ms:.4g} ms ({'host; ' * on_host}eager {eager_ms:.4g})"
    return f"best {ms:.4g} ms{' on the host' * on_host}"


def print_summary(run: Run, study: Location) -> None:
    """Says in a few lines what came of a live model's graph, and where to read more."""
    report = summaries.of_run(run, study)
    storage = ["--storage", study.url.public] if isinstance(study, InDatabase) else []
    say(
        out := console(stderr=True),
        f"autotune: {run.problem} on {report['device']}",
        *(f"  {line}" for line in (*summaries.outcome(report), parts.left_to_pytorch(report["parts"]))),
    )
    say_command(out, "  Each part", f"autotune show {shlex.join(['--study', name_of(study), *storage])}")
