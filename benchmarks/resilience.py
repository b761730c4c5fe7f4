"""What faults cost a search, and whether a long one stays flat.

    python benchmarks/resilience.py kills      20 kill -9s at random moments of one search
    python benchmarks/resilience.py crashes    problem 87 with one candidate in ten crashing, against a clean run
    python benchmarks/resilience.py long       memory and the coordinator's time a trial, up to 2,000 trials

Each prints one JSON line.
"""

import argparse
import contextlib
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from tests.helpers.sandbox import ROOT, Sandbox, wait_until


def kills(folder: Path, device: str, count: int = 20, trials: int = 240) -> dict[str, Any]:
    sandbox, rng = Sandbox(folder, device), random.Random(0)
    sandbox.faults(FAULT=["none", "slow", "crashes"], BUILD=range(100))
    strays = lost = landed = 0
    for _ in range(count):
        before = set(sandbox.finished())
        search = sandbox.start("search", "--trials", trials, "--no-library")
        if rng.random() < 0.8:  # most kills should fall among builds, trials and writes, not in the imports
            wait_until(lambda known=before: len(sandbox.finished()) > len(known))
        time.sleep(rng.uniform(0, 3))
        before = set(sandbox.finished())
        landed += search.poll() is None
        search.kill()
        search.communicate()  # ends when the last process that holds its pipes is gone
        time.sleep(0.5)
        strays += len(sandbox.processes())
        lost += len(before - set(sandbox.finished()))
    report = sandbox.run("search", "--trials", trials, "--no-library")
    return {
        "kills": landed,
        "asked": trials,
        "finished": report["trials"],
        "distinct": len(set(sandbox.finished())),
        "unfinished": len(sandbox.stored_trials()) - len(sandbox.finished()),
        "lost": lost,
        "stray_processes": strays + len(sandbox.processes()),
    }


def crashes(folder: Path, device: str, trials: int = 200) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in ("clean", "crashing"):
        sandbox = Sandbox(folder / name, device)
        sandbox.problem = ROOT / "problems" / "87.py"
        if name == "crashing":
            make_crash(sandbox, one_in=10)
        began = time.monotonic()
        report = sandbox.run("search", "--trials", trials)
        found[name] = {"seconds": round(time.monotonic() - began, 1), "failures": report["failures"]}
    return found | {
        "device": report["device"],
        "ratio": round(found["crashing"]["seconds"] / found["clean"]["seconds"], 2),
    }


def make_crash(sandbox: Sandbox, one_in: int) -> None:
    """Renders that share of the convolutions' candidates with a store to an address that does not exist."""
    for folder, sane in _RUN_BY_EVERY_KERNEL.items():
        template = sandbox.folder / "templates" / folder / "kernel.cu.j2"
        assert sane in template.read_text(), f"{template} has changed"
        template.write_text(template.read_text().replace(sane, sane + " {{ fault() }}"))
    renderer = sandbox.folder / "autotune" / "codegen" / "cuda.py"
    renderer.write_text(f"{renderer.read_text()}\n_ONE_IN = {one_in}\n{_FAULT}")


_RUN_BY_EVERY_KERNEL = {
    "conv/direct": "DEVICE float bias_at(const Arguments& args, int channel) {",
    "conv/gemm": "const Kind kind(blockIdx.x % KINDS);",
}
_FAULT = """
_order = {}

@jinja2.pass_context
def _fault(context):
    knobs = frozenset(item for item in context.parent.items() if item[0].isupper())
    number = _order.setdefault(knobs, len(_order))
    return "*reinterpret_cast<volatile float*>(8) = 1.f;" if number % _ONE_IN == _ONE_IN - 1 else ""

environment().globals["fault"] = _fault
"""


def long(folder: Path, device: str, marks: tuple[int, ...] = (200, 500, 1000, 1500, 2000)) -> dict[str, Any]:
    """A long search over eleven knobs, as the convolution has, with 250 libraries for the worker to load."""
    sandbox = Sandbox(folder, device)
    sandbox.faults(FAULT=["none"], BUILD=range(250), **{f"KNOB_{i}": range(4) for i in range(9)})
    search = sandbox.start("search", "--trials", marks[-1] + 40, "--no-library")
    coordinator, rows = psutil.Process(search.pid), {}

    wait_until(sandbox.finished)

    def watch_until(trials: int) -> tuple[int, float, int]:
        """Trials, the coordinator's CPU seconds, and the most private memory that its children held meanwhile."""
        peak = 0
        while (finished := sandbox.count()) < trials:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(child.memory_full_info().uss for child in fork_server.children()))
            time.sleep(0.5)
        return finished, sum(coordinator.cpu_times()[:2]), peak

    [fork_server] = coordinator.children()
    first, before, _ = watch_until(20)
    for mark in marks:
        last, after, peak = watch_until(mark)
        rows[mark] = {
            "coordinator_ms_a_trial": round(1e3 * (after - before) / (last - first), 1),
            "coordinator_mb": coordinator.memory_info().rss >> 20,
            "children_peak_mb": peak >> 20,
        }
        first, before = last, after
    search.communicate()
    return rows


def main() -> None:
    benchmarks = {function.__name__: function for function in (kills, crashes, long)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(benchmarks[options.benchmark](Path(folder), options.device)))


if __name__ == "__main__":
    main()
