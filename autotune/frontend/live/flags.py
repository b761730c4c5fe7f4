"""The settings of PyTorch that change what it computes, for a worker to follow the user's process."""

import operator
import re

import torch

from autotune.ir.graph import Graph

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
_PRODUCTS = "mm|mv|dot|linear|matmul|einsum|attention|conv"
# The values that allow coarser arithmetic, each with the operators and the type that it is about.
_COARSER = (
    ("cuda.matmul.fp32_precision", "tf32", _PRODUCTS, "float32"),
    ("cuda.matmul.allow_fp16_reduced_precision_reduction", True, _PRODUCTS, "float16"),
    ("cuda.matmul.allow_bf16_reduced_precision_reduction", True, _PRODUCTS, "bfloat16"),
    ("cuda.matmul.allow_fp16_accumulation", True, _PRODUCTS, "float16"),
    ("cudnn.conv.fp32_precision", "tf32", "conv", "float32"),
    ("cudnn.rnn.fp32_precision", "tf32", "lstm|gru|rnn", "float32"),
)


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


def allowances(graph: Graph | None = None) -> list[str]:
    """What the flags now allow, to that graph or to any. A program is right wherever all that it was gated under is.

    Bundles hold these very words.
    """
    found = [
        f"torch.backends.{name} = {value!r}"
        for name, value, operators, dtype in _COARSER
        if operator.attrgetter(name)(torch.backends) == value and (graph is None or takes(graph, operators, dtype))
    ]
    found += ["torch.use_deterministic_algorithms(False)"] * (not torch.are_deterministic_algorithms_enabled())
    return [*found, f"torch.set_default_dtype({torch.get_default_dtype()})"]


def takes(graph: Graph, operators: str, dtype: str) -> bool:
    """Whether an operator whose name has that pattern in it has an operand of that type, before or after the passes."""
    ops = (op for op in (*graph.as_traced.ops, *graph.ops) if re.search(operators, op.name))
    return any(value.dtype == dtype for op in ops for value in op.operands)


def _deterministic_lines() -> list[str]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    return [
        f"torch._C._set_deterministic_algorithms(True, warn_only={warns})",  # the public one imports Inductor
        f"torch.utils.deterministic.fill_uninitialized_memory = {fills}",
    ]
