"""Tunes training steps through torch.compile, and times them beside eager PyTorch and Inductor.

    python benchmarks/training.py --trials 1 [--small] [WORKLOAD...]

Prints one JSON line a workload, and then the geometric means. A step is a forward and a backward, with no optimizer.
The baselines compile side by side. Then, one at a time, each workload is tuned and timed. All share one new cache.
`gpt_200_steps` trains a small GPT on Python's manual, under autocast, from one seed.
"""

import argparse
import copy
import json
import multiprocessing.connection
import os
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import training_steps
import workloads

import autotune

ON_GPU = torch.cuda.is_available()
LEARNING = "gpt_200_steps"
MOST_WIDE_WEIGHTS = 5e8  # a larger model's step does not fit in float32
MEANS = {"models": ("llama_train", "gpt2_train"), "layers": [each.__name__ for each in training_steps.LAYERS]}


class Stepper:
    """Runs a step by any callable, with the same tangents each time."""

    def __init__(self, step):
        self._step, self._tangents = step, None
        self._leaves = [each for each in (*step.inputs.values(), *step.model.parameters()) if _is_leaf(each)]

    def forward(self, call):
        self.clear()
        return self._step.ends(call(**self._step.inputs))

    def backward(self, ends):
        if self._tangents is None:
            draws = torch.Generator(ends[0].device).manual_seed(0)
            self._tangents = [_tangent(each, draws) if each.dim() else None for each in ends]
        torch.autograd.backward(ends, self._tangents)

    def run(self, call):
        self.backward(self.forward(call))

    def gradients(self, call):
        self.run(call)
        return [each.grad for each in self._leaves]

    def clear(self):
        for each in self._leaves:
            each.grad = None


def _tangent(end, draws):
    """In the layout of `end`, with values that depend neither on that nor on its type."""
    return torch.empty_like(end).copy_(torch.randn(end.shape, dtype=torch.bfloat16, device=end.device, generator=draws))


def _is_leaf(value):
    return torch.is_tensor(value) and value.requires_grad


def in_float32(step):
    inputs = {name: it.detach().float().requires_grad_(it.requires_grad) for name, it in _floats(step.inputs)}
    return training_steps.Step(copy.deepcopy(step.model).float(), step.inputs | inputs, step.ends)


def _floats(inputs):
    return ((name, it) for name, it in inputs.items() if torch.is_tensor(it) and it.is_floating_point())


def distance(gradients, reference):
    """Over all gradients together, as a share of their size."""
    errors = sum(float((got.float() - wanted).norm()) ** 2 for got, wanted in zip(gradients, reference, strict=True))
    return float(f"{(errors / sum(float(each.float().norm()) ** 2 for each in reference)) ** 0.5:.3g}")


def sample(stepper, call, head_start_ms=0.0):
    """The ms of a step, and of its backward. With a head start, the GPU never waits for the host."""
    if not ON_GPU:
        began, ends, between = time.perf_counter(), stepper.forward(call), time.perf_counter()
        stepper.backward(ends)
        return [1e3 * (time.perf_counter() - start) for start in (began, between)]
    began, between, ended = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    torch.cuda.synchronize()
    torch.cuda._sleep(int(2e6 * head_start_ms))
    began.record()
    ends = stepper.forward(call)
    between.record()
    stepper.backward(ends)
    ended.record()
    ended.synchronize()
    return [start.elapsed_time(ended) for start in (began, between)]


def times(stepper, calls):
    """Medians of interleaved samples. `ms` starts on an idle GPU, so the host's time counts."""
    found = {column: {name: [] for name in calls} for column in ("ms", "gpu_ms", "backward_gpu_ms")}
    for _ in range(11 if ON_GPU else 1):
        for name, call in calls.items():
            ms, _ = sample(stepper, call)
            for column, value in zip(found.values(), (ms, *sample(stepper, call, 1 + min(ms, 30))), strict=True):
                column[name].append(value)
    return {key: {name: round(statistics.median(it), 3) for name, it in each.items()} for key, each in found.items()}


def peak_megabytes(stepper, call):
    """With the weights, the inputs and the gradients."""
    stepper.clear()
    torch.cuda.reset_peak_memory_stats()
    stepper.run(call)
    return round(torch.cuda.max_memory_allocated() / 1e6)


def tuning_report(options, since):
    """Of the graphs that have been tuned after the first `since`."""
    runs = runs_in(options)[: -since or None]
    in_pytorch = {op for run in runs for part in run["parts"] if part["reason"] for op in part["ops"]}
    return {
        "passed": {run["problem"]: bool(run["submission"]) for run in runs},
        "failures": [run["failures"] | run["rejected"] for run in runs],
        "in_pytorch": sorted(in_pytorch),
    }


def runs_in(options):
    return autotune.show(study=options["study"])["models"] if options["study"].exists() else []


def timed(name, small, options, wait_for_turn):
    with torch.no_grad(), torch.device("cuda" if ON_GPU else "cpu"):
        step = training_steps.STEPS[name](small)
    stepper, calls = Stepper(step), {"eager": step.model, "compile": torch.compile(step.model)}
    stepper.run(calls["compile"])
    for rival in step.rivals.keys() - {"liger"}:
        stepper.run(step.rivals[rival])
    stepper.clear()
    wait_for_turn()

    since, began = len(runs_in(options)), time.monotonic()
    calls["ours"] = torch.compile(step.model, backend="autotune", options=options)
    stepper.run(calls["ours"])
    row = {"ready_s": round(time.monotonic() - began, 1), **tuning_report(options, since)}
    fits = sum(each.numel() for each in step.model.parameters()) < MOST_WIDE_WEIGHTS
    reference = Stepper(wide := in_float32(step) if fits else step).gradients(wide.model)
    row["error_from_float32" if fits else "error_from_eager"] = {
        name: distance(stepper.gradients(call), reference) for name, call in calls.items()
    }
    del reference, wide
    for name, call in [*calls.items()] * ON_GPU:
        row.setdefault("peak_mb", {})[name] = peak_megabytes(stepper, call)
    row |= times(stepper, calls)
    for name, rival in step.rivals.items():  # last, since Liger overwrites inputs and tangents
        try:
            for column, found in times(stepper, {name: rival}).items():
                row[column] |= found
        except Exception as error:  # another version of it, say
            row[f"{name}_failed"] = repr(error)[:300]
    return row


def learning(name, small, options, wait_for_turn):
    steps, batch, length, width = (4, 2, 16, 64) if small else (200, 32, 256, 256)
    text = torch.tensor(list("".join(topics.values()).encode()), device="cuda" if ON_GPU else "cpu")
    first = workloads.gpt2(vocab_size=256, n_positions=length, n_embd=width, n_head=width // 64, n_layer=width // 64)
    places = (torch.randint(len(text) - length, (steps, batch, 1)) + torch.arange(length)).to(text.device)

    def losses(compile_model):
        model = training_steps.LossOnly(copy.deepcopy(first)).to(text.device).train()
        call, optimizer, found = compile_model(model), torch.optim.AdamW(model.parameters(), 5e-4), []
        for ids in (text[each] for each in places):
            with torch.autocast(text.device.type, torch.bfloat16):
                loss = call(input_ids=ids, labels=ids, use_cache=False)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    found = {"eager": losses(lambda model: model), "compile": losses(torch.compile)}
    wait_for_turn()
    since = len(runs_in(options))
    found["ours"] = losses(lambda model: torch.compile(model, backend="autotune", options=options))
    ends = {"first_loss": 0, "final_loss": -1}
    row = {column: {name: round(each[at], 4) for name, each in found.items()} for column, at in ends.items()}
    return row | tuning_report(options, since)


def work(name, small, options, parent):
    def wait_for_turn():
        torch.cuda.empty_cache()
        parent.send("compiled")
        parent.recv()

    torch.manual_seed(0)
    parent.send((learning if name == LEARNING else timed)(name, small, options, wait_for_turn))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [LEARNING, *training_steps.STEPS]
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    parser.add_argument("--trials", type=int)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--small", action="store_true", help="sizes for the host, whose times mean nothing")
    parser.add_argument("--keep", type=Path, help="a folder for the study and the builds")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in known]:
        parser.error(f"there is no workload {unknown[0]}")
    names, context, children, rows = given.names or known, multiprocessing.get_context("spawn"), {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        cache = (given.keep or Path(scratch)).absolute()
        os.environ["AUTOTUNE_CACHE"] = str(cache)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(2, os.cpu_count() // len(names))))
        options = {"trials": given.trials, "timeout": given.timeout, "study": cache / "study.db"}
        for name in names:
            ours, theirs = context.Pipe()
            (process := context.Process(target=work, args=(name, given.small, options, theirs))).start()
            theirs.close()
            children[name] = process, ours
        compiled = {name: received(*child) for name, child in children.items()}
        for name, (process, pipe) in children.items():
            if compiled[name]:
                pipe.send("go")
            rows[name] = (compiled[name] and received(process, pipe)) or {"failed": True}
            print(json.dumps({"workload": name} | rows[name]), flush=True)
            process.join()
    for group, members in MEANS.items():
        if all("ms" in rows.get(name, ()) for name in members):
            means = {column: over_compile([rows[name][column] for name in members]) for column in ("ms", "gpu_ms")}
            print(json.dumps({"over_compile": group} | means))


def over_compile(times):
    return round(statistics.geometric_mean(each["compile"] / each["ours"] for each in times), 3)


def received(process, pipe):
    """A child's next message, or None if it has failed."""
    multiprocessing.connection.wait([pipe, process.sentinel])
    try:
        return pipe.recv() if pipe.poll() else None
    except EOFError:
        return None


if __name__ == "__main__":
    main()
