"""The comment at the top of an export: what it is for, and what was measured."""

from collections.abc import Mapping

from autotune.frontend.problem.source import vary_flags
from autotune.measure.results import ModelResult
from autotune.search.session import Session
from autotune.search.store.records import Trial


def header(session: Session, choice: Mapping[str, Trial], judgement: ModelResult) -> list[str]:
    plan, verdict = session.plan, judgement.verdict
    lines = [f"Problem: {session.rig.problem.path.name}", *_settings("With", session.rig.problem.settings)]
    lines += [f"Range: {' '.join(vary_flags(session.rig.problem.vary))}"] * bool(session.rig.problem.vary)
    if session.rig.problem.mode == "eval":
        lines.append("Mode: tuned and timed after eval(). It is right in train() too.")
    if dtype := session.rig.problem.dtype:
        lines.append(f"Type: {dtype}. It takes inputs of that type, after model.to(torch.{dtype}).")
    if session.rig.problem.tf32:
        lines.append("TF32: checked and timed against PyTorch with torch.backends.cuda.matmul.allow_tf32 = True.")
    if session.rig.device.is_gpu:
        lines.append(f"Tuned on: {session.rig.device.name}; torch {session.rig.device.torch}; {session.rig.compiler}")
    else:
        lines.append("NOT TUNED ON A GPU: its kernels were only checked on the host.")
        lines += _settings("Checked with", plan.shrunk)
    if verdict.ms and judgement.eager_ms:
        lines.append(f"Time: {verdict.ms:.4g} ms, against {judgement.eager_ms:.4g} ms in eager PyTorch")
    if verdict.error is not None:
        lines.append(f"Error: {verdict.error:.2g} of the evaluator's tolerance")
    lines += [*filter(None, [judgement.shortfall]), *verdict.notes, ""]
    for name, stage in plan.stages.items():
        lines.append(f"{name}: {', '.join(stage.op_names)}")
        if trial := choice.get(name):
            lines.append(
                f"  trial {trial.number}: {' '.join(f'{knob}={value}' for knob, value in trial.config.items())}"
            )
        else:
            lines.append("  left to PyTorch")
    return [*lines, *([f"In PyTorch: {', '.join(plan.library_ops)}"] if plan.library_ops else [])]


def _settings(label: str, settings: Mapping[str, object]) -> list[str]:
    return [f"{label}: {' '.join(f'--set {name}={value!r}' for name, value in settings.items())}"] if settings else []
