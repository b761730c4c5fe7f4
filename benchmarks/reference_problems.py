"""Tunes problems from a cold cache, and times each export beside eager PyTorch and torch.compile.

    python benchmarks/reference_problems.py problems/87.py problems/73.py problems/23.py

Prints one JSON line a problem. All times of a line come from one process, interleaved.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from autotune.frontend.problem.loaded import LoadedProblem, tensors_in
from autotune.frontend.problem.source import Problem
from autotune.measure.timing import Timer


def autotune(cache: Path, *arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "autotune", *map(str, arguments), "--json"]
    done = subprocess.run(command, env={**os.environ, "AUTOTUNE_CACHE": str(cache)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout)


def tune(problem: Path, trials: int, folder: Path) -> dict[str, Any]:
    study = ["--study", folder / f"{problem.stem}.db"]
    with tempfile.TemporaryDirectory() as cache:
        began = time.monotonic()
        found = autotune(Path(cache), "search", problem, "--trials", trials, "--no-library", *study)
        seconds = time.monotonic() - began
        autotune(Path(cache), "export", problem, "-o", folder / f"{problem.stem}_export.py", *study)
    kept = {name: found[name] for name in ("device", "trials", "failures", "floor_ms")}
    return kept | {
        "search_seconds": round(seconds, 1),
        "error": found["best"]["error"],
        "config": found["best"]["config"],
    }


def load_submission(problem: LoadedProblem, path: Path) -> torch.nn.Module:
    namespace = dict(problem.namespace)
    exec(path.read_text(), namespace)
    return problem.construct(namespace["ModelNew"], seed=0)


def host_microseconds(models: dict[str, Any], inputs: list[Any], timer: Timer) -> dict[str, float]:
    """The host's time for each call, in a timing of its own, where the CPU's caches are as cold as in the other."""
    spent: dict[str, list[float]] = {name: [] for name in models}

    def call(name: str) -> Any:
        began = time.perf_counter()
        result = models[name](*inputs)
        spent[name].append(1e6 * (time.perf_counter() - began))
        return result

    timer.interleaved([functools.partial(call, name) for name in models])
    return {name: round(statistics.median(samples), 1) for name, samples in spent.items()}


@torch.no_grad()
def compare(path: Path, export: Path, others: list[Path]) -> dict[str, Any]:
    device = torch.device("cuda", 0)
    problem = LoadedProblem(Problem.read(path), device)
    inputs, ours = problem.inputs(), load_submission(problem, export)

    held_by_others = torch.cuda.memory_allocated() - sum(tensor.nbytes for tensor in tensors_in(inputs))
    torch.cuda.reset_peak_memory_stats()
    least_bytes = sum(tensor.nbytes for tensor in tensors_in((inputs, ours(*inputs))))
    memory_overhead = (torch.cuda.max_memory_allocated() - held_by_others) / least_bytes - 1

    models = {"ours": ours, "eager": problem.model(), "torch.compile": torch.compile(problem.model())}
    models |= {other.name: load_submission(problem, other) for other in others}
    for model in [*models.values()] * 3:
        model(*inputs)
    timer = Timer(device)
    times = timer.interleaved([lambda model=model: model(*inputs) for model in models.values()])
    return {
        "ms": {name: round(ms, 5) for name, ms in zip(models, times, strict=True)},
        "speedup": {name: round(ms / times[0], 2) for name, ms in zip(models, times, strict=True) if name != "ours"},
        "host_us": host_microseconds(models, inputs, timer),
        "memory_over_inputs_and_output": round(memory_overhead, 5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--against", action="append", type=Path, default=[], help="another submission to time")
    parser.add_argument("--keep", type=Path, help="an empty folder for the studies and exports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if any((folder / f"{problem.stem}.db").exists() for problem in options.problems):
            sys.exit(f"{folder} already holds a study, so the search would not be cold.")
        for problem in options.problems:
            tuned = tune(problem, options.trials, folder)
            compared = compare(problem, folder / f"{problem.stem}_export.py", options.against)
            print(json.dumps({"problem": str(problem)} | tuned | compared), flush=True)


if __name__ == "__main__":
    main()
