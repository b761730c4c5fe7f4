"""The attention operators of training that take only halves, written out, so that a wide run can compute them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autotune.ir.graph import FUSED_ATTENTION


def compute_exactly(operation: Any, given: Mapping[str, Any], results: Sequence[Any]) -> None:
    """If it is one of them, overwrites its widened results with what they are in their own type."""
    fused = FUSED_ATTENTION.fullmatch(str(operation))
    if not fused or fused["kind"] == "efficient" or given.get("dropout_p") or given.get("compute_log_sumexp") is False:
        return
    queries, keys, dtype = given["query"].shape[-2], given["key"].shape[-2], results[0].dtype
    group, scale = given["query"].shape[1] // given["key"].shape[1], given.get("scale")
    scale = 1 / math.sqrt(given["query"].shape[-1]) if scale is None else scale
    bias = given.get("attn_bias", given.get("attn_mask"))
    shift = keys - queries if fused["kind"] == "flash" and not fused["cpu"] else 0
    is_hidden = torch.ones(queries, keys, dtype=torch.bool, device=results[0].device).triu(1 + shift)
    for batch, q in enumerate(given["query"].to(dtype)):
        k, v = (given[name][batch].to(dtype).repeat_interleave(group, 0) for name in ("key", "value"))
        scores = (q @ k.mT).mul_(scale)
        if bias is not None:
            scores += bias.expand(len(given["query"]), *scores.shape)[batch]
        if given.get("is_causal"):
            scores.masked_fill_(is_hidden, -math.inf)
        if not fused["backward"]:
            log_sum_exp = scores.logsumexp(-1, True).nan_to_num(math.nan, math.inf, 0)
            found = [scores.softmax(-1).masked_fill_(scores.isneginf(), 0) @ v, log_sum_exp]
        else:
            d_out, out = given["grad_out"][batch].to(dtype), given["out"][batch]
            log_sum_exp = given["logsumexp"][batch].reshape(-1, queries, 1).nan_to_num(math.nan, math.inf, 0)
            weights = scores.sub_(log_sum_exp).exp_()
            d_scores = (d_out @ v.mT).sub_((d_out * out).sum(-1, True)).mul_(weights).mul_(scale)
            by_head = d_scores.mT @ q, weights.mT @ d_out
            found = [d_scores @ k, *(each.unflatten(0, (-1, group)).sum(1) for each in by_head)]
        for result, exact in zip(results, found, strict=False):
            result[batch] = exact.reshape(result.shape[1:])
