"""The settings of PyTorch that change what it computes, for a worker to follow the user's process."""

import operator

import torch

_ATTRIBUTES = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
_ATTENTIONS = ("flash", "mem_efficient", "math", "cudnn")


def flag_lines() -> list[str]:
    """The Python that sets them as they are now."""
    values = {name: operator.attrgetter(name)(torch.backends) for name in _ATTRIBUTES}
    attentions = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTIONS}
    return [
        *(f"torch.backends.{name} = {value!r}" for name, value in values.items()),
        *(f"torch.backends.cuda.enable_{name}_sdp({value})" for name, value in attentions.items()),
        f"torch.set_default_dtype({torch.get_default_dtype()})",
        *(_deterministic_lines() if torch.are_deterministic_algorithms_enabled() else ()),
    ]


def _deterministic_lines() -> list[str]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    return [
        f"torch._C._set_deterministic_algorithms(True, warn_only={warns})",  # the public one imports Inductor
        f"torch.utils.deterministic.fill_uninitialized_memory = {fills}",
    ]
