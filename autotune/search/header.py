"""The comment at the top of an export: what it is for, and what was measured."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.frontend.plan import Plan
from autotune.frontend.problem.source import vary_flags
from autotune.measure.results import ACCURACY, FACTOR, ModelResult
from autotune.search.store.records import Trial

_ACCURACY_GATE = (
    f"Gate: accuracy. It is at most {FACTOR:g} times as far from a wider-precision result as eager is, "
    "and may miss KernelBench's tolerance."
)


def header(
    problem: str, plan: Plan, conditions: Mapping[str, Any], arch: str, choice: Mapping[str, Trial], result: ModelResult
) -> list[str]:
    def settings(label: str, *, shrunk: bool) -> str:
        flags = [f"--set {k}={value}" for k, value in conditions["settings"].items() if (k in plan.shrunk) == shrunk]
        return f"{label}: {' '.join(flags)}" if flags else ""

    dtype, vary, verdict = conditions.get("dtype"), conditions.get("vary"), result.verdict
    ms, eager_ms = verdict.ms, result.eager_ms
    by_accuracy = conditions.get("gate") == ACCURACY
    bound = "the accuracy gate's bound" if by_accuracy else "the evaluator's tolerance"
    about = [
        f"Problem: {Path(problem).name}",
        settings("With", shrunk=False),
        vary and f"Range: {' '.join(vary_flags(vary))}",
        conditions.get("mode") == "eval" and "Mode: tuned and timed after eval(). It is right in train() too.",
        dtype and f"Type: {dtype}. It takes inputs of that type, after model.to(torch.{dtype}).",
        conditions.get("tf32")
        and "TF32: checked and timed against PyTorch with torch.backends.cuda.matmul.allow_tf32 = True.",
        f"Tuned on: {conditions['device']} (sm_{arch}); torch {conditions['torch']}; {conditions['compiler']}"
        if conditions["device_type"] == "cuda"
        else "NOT TUNED ON A GPU: its kernels were only checked on the host.",
        settings("Checked with", shrunk=True),
        ms and eager_ms and f"Time: {ms:.4g} ms, against {eager_ms:.4g} ms in eager PyTorch",
        _ACCURACY_GATE if by_accuracy else "Gate: evaluator",
        verdict.error is not None and f"Error: {verdict.error:.2g} of {bound}",
        result.shortfall,
    ]
    lines = [*map(str, filter(None, about)), *verdict.notes, ""]
    for name, stage in plan.stages.items():
        lines.append(f"{name}: {', '.join(stage.op_names)}")
        if trial := choice.get(name):
            lines.append(f"  trial {trial.number}: {' '.join(f'{k}={value}' for k, value in trial.config.items())}")
        else:
            lines.append("  left to PyTorch")
    return [*lines, *([f"In PyTorch: {', '.join(plan.library_ops)}"] if plan.library_ops else [])]
