"""Times a suite's exports beside eager and torch.compile, each with and without a CUDA graph, and eager with TF32.

    autotune suite KernelBench/level3 --each-stage --trials 1 --gate accuracy
    python benchmarks/whole_problems.py KernelBench/level3 --study studies/suite -o level3.csv

It takes the exports of both gates from the suite's folder. Each problem has a process. They compile side by side, and
are then timed one at a time, as KernelBench does it: each contender's calls in a row, and each after one flush of the
cache, so that the host's time counts.
"""

import argparse
import contextlib
import csv
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from autotune.frontend.precision import with_tf32_products
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import Problem
from autotune.measure.gate.state import attributes_of
from autotune.measure.timing import Timer
from autotune.options import GATES, Options
from autotune.suite.problems import SuiteProblem, find_problems
from autotune.suite.result_store import ResultStore
from autotune.workers.remote import ForkServer, LostError, Remote

BASELINES = ("eager", "eager_graph", "compile", "compile_graph")
TIMED = (*BASELINES, "eager_tf32", *GATES)
OF_EACH_GATE = ("status", "error", "launches", "library_ops")


class Contenders:
    """One problem's models. They share their weights, and hold no inputs until they are timed."""

    def start(self, problem: Problem, device: str) -> None:
        torch.set_grad_enabled(False)
        self._problem = LoadedProblem(problem, torch.device(device), weights_on_device=True)
        self._models: dict[str, Any] = {"eager": self._problem.model()}

    def compile(self) -> None:
        self._add("compile", torch.compile(self._models["eager"]))

    def load(self, gate: str, text: str) -> None:
        exec(text, namespace := dict(self._problem.namespace))
        model = self._problem.construct(namespace["ModelNew"], seed=0)
        model.load_state_dict(self._models["eager"].state_dict(), assign=True)
        self._add(gate, model)

    def time(self) -> dict[str, Any]:
        inputs, device = self._problem.inputs(), self._problem.device
        calls = {name: functools.partial(model, *inputs) for name, model in self._models.items()}
        calls["eager_tf32"] = with_tf32_products()(calls["eager"])
        for name in ("eager", "compile") if device.type == "cuda" and not self._rebinds(calls["eager"]) else ():
            with contextlib.suppress(KeyError, RuntimeError):  # not every model can be captured
                calls[f"{name}_graph"] = _captured(calls[name])
        timer = Timer(device)
        times = [timer.interleaved([call], budget_ms=40)[0] for call in calls.values()]
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        return {"device": card} | {f"{name}_ms": float(f"{ms:.4g}") for name, ms in zip(calls, times, strict=True)}

    def _add(self, name: str, model: Any) -> None:
        inputs = self._problem.inputs()
        for _ in range(3):
            model(*inputs)
        self._models[name] = model
        del inputs
        torch.cuda.empty_cache()

    def _rebinds(self, call: Callable[[], object]) -> bool:
        """A replay would then write to a tensor that has been freed."""
        before = attributes_of(self._models["eager"])
        call()
        now = attributes_of(self._models["eager"])
        return any(torch.is_tensor(value) and now[name] is not value for name, value in before.items())


def _captured(call: Callable[[], object]) -> Callable[[], None]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


class Entry:
    """A problem's row, and the process that fills it in."""

    def __init__(self, problem: SuiteProblem, fork_server: ForkServer, device: str) -> None:
        self._problem, self._device = problem, device
        self._process = Remote(fork_server, "whole_problems:Contenders")
        self.row: dict[str, Any] = {"problem": problem.name}

    def compile(self, timeout: float) -> None:
        self._process.call("start", self._problem.source, self._device)
        try:
            self._process.call("compile", timeout=timeout)
        except Exception as error:
            self.row["compile_failure"] = str(error).strip().partition("\n")[0][:100]
            self._process.close()
            self._process.call("start", self._problem.source, self._device)

    def load(self, study: Path) -> None:
        for gate in GATES:
            results = ResultStore(study, Options(gate=gate), on_gpu=self._device != "cpu")
            if row := results.read(self._problem.key):
                row.error = row.error and round(row.error, 3)
                self.row |= {f"{gate}_{name}": getattr(row, name) for name in OF_EACH_GATE}
                self.row[f"{gate}_library_ops"] = " ".join(row.library_ops)
                if row.status == "tuned":
                    self._process.call("load", gate, results.submission(self._problem.key, row))

    def time(self) -> None:
        with contextlib.closing(self._process):
            try:
                self.row |= self._process.call("time")
            except (LostError, RuntimeError) as error:
                print(f"{self._problem.name} was not timed: {error}", file=sys.stderr)


def write(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    of_gates = (f"{gate}_{name}" for gate in GATES for name in OF_EACH_GATE)
    columns = ["problem", "device", *(f"{name}_ms" for name in TIMED), *of_gates, "compile_failure"]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def summary(rows: Sequence[Mapping[str, Any]]) -> str:
    """Geometric means. A problem without an export counts as eager's time."""
    timed, lines = [row for row in rows if row.get("eager_ms")], []
    for gate in GATES:
        means = []
        for title, names in (("eager", ["eager"]), ("eager with TF32", ["eager_tf32"]), ("the best", BASELINES)):
            theirs = (min(filter(None, (row.get(f"{name}_ms") for name in names))) for row in timed)
            ours = (row.get(f"{gate}_ms") or row["eager_ms"] for row in timed)
            means.append(f"{geometric_mean(a / b for a, b in zip(theirs, ours, strict=True)):.2f}x {title}")
        exports = sum(bool(row.get(f"{gate}_ms")) for row in timed)
        lines.append(f"--gate {gate}, {exports} exports of {len(timed)} problems: {', '.join(means)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, help="problem files, and folders of them")
    parser.add_argument("--study", type=Path, default=Path("studies/suite"), help="the suite's folder")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--at-once", type=int, default=12, help="problems that the GPU's memory holds together")
    parser.add_argument("--compile-timeout", type=float, default=600)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a CSV file")
    given = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    problems, _ = find_problems(given.paths, {}, Options(), outside=given.study)
    with ForkServer() as fork_server, ThreadPoolExecutor(given.at_once) as threads:
        entries = [Entry(problem, fork_server, given.device) for problem in problems if problem.source]
        for start in range(0, len(entries), given.at_once):
            wave = entries[start : start + given.at_once]
            list(threads.map(lambda entry: (entry.compile(given.compile_timeout), entry.load(given.study)), wave))
            for entry in wave:
                entry.time()
    write(rows := [entry.row for entry in entries], given.output)
    print(summary(rows))


if __name__ == "__main__":
    main()
