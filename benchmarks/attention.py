"""The speed of attention, beside PyTorch's own and FlexAttention.

    python benchmarks/attention.py [--tune] [NAME ...]

Kernels are in their default configuration, or with `--tune` in the fastest of the defaults and their runners-up.
The times of a line are interleaved, with a cold L2. TFLOP/s count the work that the mask leaves. An error is the
largest against float64 on the first batch, in units of the evaluator's tolerance.

A backward goes through torch.compile, with its search and gate, and is timed as autograd calls it. Its error is the
largest of the three gradients' in rms, as a share of their size.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as aot_config
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import autotune
from autotune.codegen.cuda import Candidate
from autotune.codegen.program import Program
from autotune.codegen.submission import submission_text
from autotune.frontend.plan import Plan
from autotune.frontend.planner import Planner
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Config, Target
from autotune.kernels.families import space_of
from autotune.measure.machine import describe_device
from autotune.measure.timing import Timer
from autotune.runtime import building

PROBLEM = """import torch
from torch.nn import functional as F

class Model(torch.nn.Module):
    def forward(self, q, k, v, extra):
        {forward}

def get_inputs():
    shapes = {shapes}
    return [*(torch.randn(shape, dtype=torch.{dtype}) for shape in shapes), {extra}]

def get_init_inputs():
    return []
"""
SDPA = "return F.scaled_dot_product_attention(q, k, v{})"
PLAIN, CAUSAL, MASKED = map(SDPA.format, ("", ", is_causal=True", ", extra, enable_gqa=True"))
SCORED = """s = q @ k.mT * q.shape[-1] ** -0.5
        return ({}).masked_fill({}, -torch.inf).softmax(-1).to(v.dtype) @ v"""
BY_INDEX = "j = torch.arange(q.shape[2], device=q.device); i = j[:, None]; " + SCORED
PADDING = "torch.arange({1}).repeat({0}, 1, 1, 1) < {2}"

Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Case:
    bar: str
    dtype: str
    shape: tuple[int, int, int, int]  # batch, heads, keys, head size
    forward: str
    share: float = 1  # of the pairs, that the mask leaves
    extra: str = "torch.zeros(1)"  # a table or a mask
    # For FlexAttention: score_mod, with `extra` before its arguments, and mask_mod.
    flex: tuple[Callable[..., Tensor], Callable[..., Tensor]] | None = None
    shared_heads: int = 0  # of K and V, if they have fewer
    is_decoding: bool = False  # one token attends

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        batch, heads, keys, size = self.shape
        cache = (batch, self.shared_heads or heads, keys, size)
        return [(batch, heads, 1 if self.is_decoding else keys, size), cache, cache]

    @property
    def text(self) -> str:
        return PROBLEM.format(**vars(self), shapes=self.shapes)

    @property
    def operations(self) -> float:
        return 4 * torch.Size(self.shapes[0]).numel() * self.shape[2] * self.share

    @property
    def cache_bytes(self) -> float:
        return float(2 * torch.Size(self.shapes[1]).numel() * getattr(torch, self.dtype).itemsize * self.share)


def causal(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return i >= j


def flexible(score: str, score_mod: Callable[..., Tensor], extra: str = Case.extra) -> Case:
    return Case("flex", "bfloat16", LONG, BY_INDEX.format(score, "j > i"), 0.5, extra, (score_mod, causal))


LONG, CACHE = (4, 16, 4096, 128), (16, 32, 8192, 128)
CASES = {
    "3/43": Case("float32", "float32", (128, 8, 512, 96), CAUSAL, 0.5),
    "3/43, by a tril tensor": Case(
        "float32", "float32", (128, 8, 512, 96), SCORED.format("s", "extra == 0"), 0.5, "torch.ones(512, 512).tril()"
    ),
    "3/31": Case("float32", "float32", (2, 4, 16384, 32), PLAIN),
    "1/97": Case("wide", "float32", (32, 32, 512, 1024), PLAIN),
    "4096": Case("plain", "bfloat16", LONG, PLAIN),
    "4096, causal": Case("plain", "bfloat16", LONG, CAUSAL, 0.5),
    "2048, causal": Case("plain", "bfloat16", (1, 32, 2048, 64), CAUSAL, 0.5),
    "197": Case("plain", "bfloat16", (64, 12, 197, 64), PLAIN),
    "soft cap": flexible("30 * torch.tanh(s / 30)", lambda _, s, b, h, i, j: 30 * torch.tanh(s / 30)),
    "ALiBi": flexible(
        "s + extra[:, None, None] * (j - i)",
        lambda slopes, s, b, h, i, j: s + slopes[h] * (j - i),
        "2 ** (torch.arange(1, 17) / -2)",
    ),
    "window": Case(
        "flex",
        "bfloat16",
        LONG,
        BY_INDEX.format("s", "(j > i) | (i - j >= 512)"),
        (512 - 32) / 4096,
        flex=(lambda _, s, b, h, i, j: s, lambda b, h, i, j: (i >= j) & (i - j < 512)),
    ),
    "bias table": flexible(
        "s + extra[:, i - j + 4095]", lambda table, s, b, h, i, j: s + table[h, i - j + 4095], "torch.randn(16, 8191)"
    ),
    "decoding": Case("decoding", "bfloat16", CACHE, SDPA.format(", enable_gqa=True"), shared_heads=8, is_decoding=True),
    "decoding, half filled": Case(
        "decoding",
        "bfloat16",
        CACHE,
        MASKED,
        0.5,
        PADDING.format(16, 8192, 4096),
        shared_heads=8,
        is_decoding=True,
    ),
    # As transformers calls it.
    "Llama": Case("models", "bfloat16", (1, 32, 2048, 64), MASKED, 0.5, "torch.ones(1, 1, 2048, 2048).tril() > 0"),
    "Llama, decoding": Case(
        "models", "bfloat16", (1, 32, 1024, 64), MASKED, 1, "torch.ones(1, 1, 1, 1024) > 0", None, 8, True
    ),
    "BERT": Case("models", "bfloat16", (32, 12, 384, 64), MASKED, 1, PADDING.format(32, 384, 350)),
    "BERT, batch 1": Case("models", "bfloat16", (1, 12, 384, 64), MASKED, 1, PADDING.format(1, 384, 350)),
}
GROUPED = SDPA.format(", is_causal=True, enable_gqa=True")
BACKWARDS = {
    **{f"{name}, backward": CASES[name] for name in ("4096", "4096, causal", "197", "soft cap", "ALiBi", "window")},
    "Llama, backward": Case("plain", "bfloat16", (4, 32, 2048, 64), GROUPED, 0.5, shared_heads=8),
    "GPT-2, backward": Case("plain", "bfloat16", (8, 12, 1024, 64), CAUSAL, 0.5),
}


class Subject:
    """A case's model, its inputs, and the plan that makes one stage of it."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.namespace = case, device, dict[str, Any]()
        exec(case.text, self.namespace)

    @functools.cached_property
    def plan(self) -> Plan:
        return Planner().plan(Problem(Path("attention.py"), self.case.text), for_host=False)

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        with self.device:
            return list(self.namespace["get_inputs"]())

    def build(self, config: Config) -> str:
        """The text of an export whose kernel is built."""
        [(name, stage)] = self.plan.stages.items()
        candidate = Candidate(name, stage, config)
        building.library_for(candidate.source(self.device.type), self.device)
        return submission_text(Program(self.plan, [candidate], self.device.type))

    def ours(self, text: str) -> Call:
        namespace = dict(self.namespace)
        exec(text, namespace)
        return functools.partial(namespace["ModelNew"](), *self.inputs)

    def baseline(self) -> Call:
        q, k, v, extra = self.inputs
        if self.case.flex:
            score_mod, mask_mod = self.case.flex
            mask = create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], self.device)
            flex = torch.compile(flex_attention, dynamic=False)
            return lambda: flex(q, k, v, lambda s, b, h, i, j: score_mod(extra, s, b, h, i, j), mask)
        options = {"attn_mask": extra} if extra.dtype == torch.bool else {"is_causal": self.case.share < 1}
        return lambda: functional.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)

    @functools.cached_property
    def exact(self) -> Tensor:
        *tensors, extra = self.inputs
        model: Callable[..., Tensor] = self.namespace["Model"]()
        return model(*(each[:1].double() for each in tensors), extra[:1] if extra.ndim == 4 else extra)

    def error(self, call: Call) -> float:
        tolerance = 1e-4 if self.case.dtype == "float32" else 1e-2
        return float(((call()[:1] - self.exact).abs() / (tolerance + tolerance * self.exact.abs())).max())


class Backward(Subject):
    @torch.enable_grad()
    def calls(self, trials: int) -> tuple[list[Callable[[], Sequence[Tensor]]], bool]:
        """The baseline's backward and ours, and whether our kernel won its stage."""
        *tensors, extra = self.inputs
        gradients = functools.partial(torch.autograd.grad, inputs=[each.requires_grad_() for each in tensors])
        with tempfile.TemporaryDirectory() as folder, aot_config.patch(donated_buffer=False):
            options = {"trials": trials, "study": Path(folder, "study.db")}
            ours = torch.compile(self.namespace["Model"](), backend="autotune", dynamic=False, options=options)
            calls = [
                functools.partial(gradients, out, grad_outputs=self.tangent, retain_graph=True)
                for out in (self.baseline()(), ours(*tensors, extra))
            ]
            for call in calls:
                call()
            parts = autotune.show(study=options["study"])["models"][0]["parts"]
        return [*calls], any(part["template"] == "attention" and not part["reason"] for part in parts)

    @functools.cached_property
    def tangent(self) -> Tensor:
        return torch.randn_like(self.inputs[0])

    @torch.enable_grad()
    def distance(self, call: Callable[[], Sequence[Tensor]]) -> float:
        *tensors, extra = self.inputs
        wide = [each[:1].detach().double().requires_grad_() for each in tensors]
        exact = torch.autograd.grad(self.namespace["Model"]()(*wide, extra), wide, self.tangent[:1].double())
        return max(float((got[:1] - it).norm() / it.norm()) for got, it in zip(call(), exact, strict=True))


def row(name: str, theirs: tuple[float, float], ours: tuple[float, float], rate: str) -> str:
    cells = (f"{ms:.3f} ({error:.2g})" for ms, error in (theirs, ours))
    return f"| {name} | {' | '.join(cells)} | {theirs[0] / ours[0]:.2f}x | {rate} |"


def summary(ratios: Sequence[tuple[str, float]]) -> str:
    bars = {bar: [ratio for name, ratio in ratios if name == bar] for bar, _ in ratios}
    lines = (
        f"{bar}: geometric mean {statistics.geometric_mean(of):.2f}x, least {min(of):.2f}x" for bar, of in bars.items()
    )
    return "\n".join(lines)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {'; '.join(CASES | BACKWARDS)}")
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    machine = describe_device("cuda")
    device, target = torch.device(machine.spec), Target(machine.shared_bytes, int(machine.arch))
    names = options.names or [*CASES, *BACKWARDS]
    subjects = {name: Subject(CASES[name], device) for name in names if name not in BACKWARDS}
    with ThreadPoolExecutor() as pool:
        builds = {
            name: [
                pool.submit(it.build, each)
                for stage in it.plan.stages.values()
                for each in space_of(stage, target).defaults()[: None if options.tune else 1]
            ]
            for name, it in subjects.items()
        }

    timer, ratios = Timer(device), []
    print(
        f"{machine.name}\n\n| Case | Baseline, ms (error) | Ours, ms (error) | Speedup | Rate |\n|---|---|---|---|---|"
    )
    for name, texts in builds.items():
        subject, case = subjects.pop(name), CASES[name]
        calls = [subject.baseline(), *(subject.ours(text.result()) for text in texts)]
        errors = list(map(subject.error, calls))
        theirs, *ours = zip(timer.interleaved(calls), errors, strict=True)
        ms, error = min(ours)
        rate = f"{case.operations / ms / 1e9:.0f} TFLOP/s"
        if case.is_decoding:
            rate = f"{timer.floor(int(case.cache_bytes), 0)[0] / ms:.0%} of the bandwidth"
        ratios.append((case.bar, theirs[0] / ms))
        print(row(name, theirs, (ms, error), rate), flush=True)
    for name in filter(BACKWARDS.__contains__, names):
        backward = Backward(case := BACKWARDS[name], device)
        passes, is_ours = backward.calls(trials=6 if options.tune else 1)
        theirs, best = zip(timer.interleaved(passes, crowded=True), map(backward.distance, passes), strict=True)
        ratios.append((f"{case.bar}, backward", theirs[0] / best[0]))
        rate = f"{2.5 * case.operations / best[0] / 1e9:.0f} TFLOP/s" + ", by PyTorch" * (not is_ours)
        print(row(name, theirs, best, rate), flush=True)
    print(f"\n{summary(ratios)}")


if __name__ == "__main__":
    main()
