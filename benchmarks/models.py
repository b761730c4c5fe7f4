"""Tunes real models through torch.compile from empty caches, and times them beside eager PyTorch and Inductor.

    python benchmarks/models.py --trials 1 [--max-autotune WORKLOAD] [--bundle WORKLOAD]... [WORKLOAD...]

Prints one JSON line a workload. The workloads tune one at a time. Then, side by side, each starts in a second process
and compiles its baselines, and a third starts under `aot_eager`. Last, they are timed one at a time.
With --bundle, a fourth starts from an exported bundle, with no compiler on the PATH and an empty cache.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import workloads

import autotune

PRODUCTS_AND_NORMS = ("linear", "mm", "matmul", "conv", "norm")


def first_call_seconds(fast, inputs):
    began = time.monotonic()
    fast(**inputs)
    torch.cuda.synchronize()
    return round(time.monotonic() - began, 1)


def milliseconds(call):
    """The median of calls that each start on an idle GPU, so that the host's time counts."""
    samples = []
    for _ in range(24):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end))
    return round(statistics.median(samples[4:]), 3)


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def library_ms(replay):
    """The GPU's time in kernels and copies that are not ours. Ours overlap, so their own times do not add up."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        replay()
        torch.cuda.synchronize()
    return round(sum(each.device_time_total for each in profile.key_averages() if "Arguments" not in each.key) / 1e3, 3)


def reading_ms(model, inputs):
    """The time in which a copy moves as many bytes as the weights, and the filled part of a cache, hold."""
    cache = inputs.get("past_key_values")
    filled = [
        each[:, :, : int(cache.get_seq_length())]
        for it in (cache.layers if cache else ())
        for each in (it.keys, it.values)
    ]
    source, target = torch.ones(2, 1 << 28, device="cuda")
    bytes_per_ms = 8 * source.nbytes / milliseconds(lambda: [target.copy_(source) for _ in range(4)])
    return round(sum(each.nbytes for each in (*model.parameters(), *filled)) / bytes_per_ms, 3)


def peak_megabytes(model, inputs):
    model(**inputs)
    return round(torch.cuda.max_memory_allocated() / 1e6)


def tune(model, inputs, options, turns):
    turns.wait_for_all()
    with turns.alone:
        seconds = first_call_seconds(torch.compile(model, backend="autotune", options=options), inputs)
    [run] = autotune.show(study=options["study"])["models"]
    uncovered = [op for part in run["parts"] if not part["template"] for op in part["ops"]]
    return {
        "device": run["device"],
        "ready_s": seconds,
        "passed": run["submission"],
        "error": run["best"] and run["best"]["error"],
        "replayed": run["replayed"],
        "failures": run["failures"] | run["rejected"],
        "uncovered": [op for op in uncovered if any(word in op for word in PRODUCTS_AND_NORMS)],
    }


def start_under_aot_eager(model, inputs, options, turns):
    turns.wait_for_all()
    turns.tuned.wait()
    return {"aot_eager_start_s": first_call_seconds(torch.compile(model, backend="aot_eager"), inputs)}


def start_again_and_time(model, inputs, options, turns):
    turns.wait_for_all()
    turns.tuned.wait()
    models = {"eager": model, "ours": torch.compile(model, backend="autotune", options=options)}
    built = sorted(Path(os.environ["AUTOTUNE_CACHE"]).glob("*.so"))
    torch.cuda.reset_peak_memory_stats()
    row = {"second_start_s": first_call_seconds(models["ours"], inputs)}
    row["new_builds"] = len(list(Path(os.environ["AUTOTUNE_CACHE"]).glob("*.so"))) - len(built)
    row["peak_mb"] = peak_megabytes(models["ours"], inputs)  # with the call that records a CUDA graph
    turns.meet()  # or Inductor's compilers would slow the others' starts
    models |= {"compile": torch.compile(model), "reduce-overhead": torch.compile(model, mode="reduce-overhead")}
    for each in [*models.values()] * 3:
        each(**inputs)
    turns.meet()
    with turns.alone:
        calls = {name: lambda each=each: each(**inputs) for name, each in models.items()}
        row["ms"] = {name: milliseconds(call) for name, call in calls.items()}
        replays = {name: captured(calls[name]) for name in ("eager", "ours", "compile")}
        row["graph_ms"] = {name: milliseconds(replay) for name, replay in replays.items()}
        row["reading_ms"] = reading_ms(model, inputs)
        row["library_ms"] = library_ms(replays["ours"])
    return row


def tune_and_export(model, inputs, options, turns):
    row, began = tune(model, inputs, options, turns), time.monotonic()
    report = autotune.export(output=options["study"].with_name("bundle"), format="bundle", study=options["study"])
    return row | {"export_s": round(time.monotonic() - began, 1), "bundle_mb": round(report["bytes"] / 1e6, 1)}


def start_from_bundle(model, inputs, options, turns):
    nothing = options["study"].with_name("nothing")
    os.environ.update(dict.fromkeys(("PATH", "CUDA_HOME", "AUTOTUNE_CACHE"), str(nothing)))
    warnings.filterwarnings("error", "autotune")  # the bundle must have the graph whole
    turns.wait_for_all()
    turns.tuned.wait()
    fast = torch.compile(model, backend="autotune", options={"bundle": nothing.with_name("bundle")})
    row = {"bundle_start_s": first_call_seconds(fast, inputs)}
    assert not nothing.exists() and "optuna" not in sys.modules
    turns.timed.wait()
    with turns.alone:
        row["bundle_ms"] = milliseconds(lambda: fast(**inputs))
        row["bundle_graph_ms"] = milliseconds(captured(lambda: fast(**inputs)))
    return row


def beside_max_autotune(model, inputs, options, turns):
    """Inductor's own search, with the GPU and the cores to itself."""
    turns.timed.wait()
    with turns.alone:
        return max_autotune_times(model, inputs, options)


def max_autotune_times(model, inputs, options):
    models = {"max-autotune": torch.compile(model, mode="max-autotune-no-cudagraphs")}
    seconds = first_call_seconds(models["max-autotune"], inputs)
    models["ours"] = torch.compile(model, backend="autotune", options=options)
    for each in [*models.values()] * 2:
        each(**inputs)
    times = {name: milliseconds(captured(lambda each=each: each(**inputs))) for name, each in models.items()}
    return {"max_autotune_s": seconds, "max_autotune_graph_ms": times}


class Turns:
    def __init__(self, context, count, bundles):
        self.alone, self.tuned, self.timed = context.Lock(), context.Event(), context.Event()
        self._loaded, self._meeting = context.Barrier(3 * count + bundles), context.Barrier(count)
        self.loading = context.Semaphore(10)  # a model is made in float32, and all of those would not fit
        self.meetings_left = 2

    def wait_for_all(self):
        self._loaded.wait()

    def meet(self):
        self.meetings_left -= 1
        self._meeting.wait()


def work(role, name, options, cache, turns, rows):
    os.environ["AUTOTUNE_CACHE"] = str(cache)
    if role is not beside_max_autotune:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    torch.set_grad_enabled(False)
    try:
        with turns.loading:
            model, inputs = workloads.build(name)
            torch.cuda.reset_peak_memory_stats()
            row = {"eager_peak_mb": peak_megabytes(model, inputs)} if role is start_under_aot_eager else {}
            torch.cuda.empty_cache()
        rows.put((name, row | role(model, inputs, options, turns)))
    except BaseException as error:
        rows.put((name, {f"{role.__name__}_failed": repr(error)[:300]}))
        while role is start_again_and_time and turns.meetings_left:
            turns.meet()
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(workloads.WORKLOADS))
    parser.add_argument("--trials", type=int)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--max-autotune", metavar="WORKLOAD", help="one of them, to time beside that mode too")
    parser.add_argument("--bundle", metavar="WORKLOAD", action="append", default=[], help="one of them, to ship too")
    parser.add_argument("--keep", type=Path, help="an empty folder for the studies and builds")
    given = parser.parse_args()
    names, context = given.names or list(workloads.WORKLOADS), multiprocessing.get_context("spawn")
    bundled = set(given.bundle) & set(names)
    turns, rows, found = Turns(context, len(names), len(bundled)), context.Queue(), {name: {} for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            cache = (given.keep or Path(scratch)) / name
            options = {"trials": given.trials, "timeout": given.timeout, "study": cache / "study.db"}
            last = [beside_max_autotune] * (name == given.max_autotune)
            first = (tune_and_export, start_from_bundle) if name in bundled else (tune,)
            for role in (*first, start_under_aot_eager, start_again_and_time, *last):
                context.Process(target=work, args=(role, name, options, cache, turns, rows)).start()
        for count in range(3 * len(names) + len(bundled) + (given.max_autotune in names)):
            if count == len(names):
                turns.tuned.set()
            if count == 3 * len(names):
                turns.timed.set()
            name, row = rows.get()
            found[name] |= row
            print(name, row, file=sys.stderr)
    for name, row in found.items():
        print(json.dumps({"workload": name} | row))


if __name__ == "__main__":
    main()
