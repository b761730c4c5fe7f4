"""cuDNN's backward of attention, with plans that no other caller meets.

Before torch 2.14, each thread keeps those plans by the strides of Q, K and V alone. A later call then reads its
tangent in the layout of the first one's, and gives wrong gradients. A compiled step's layout need not be eager's.
"""

from typing import Any

import torch

from autotune.runtime.layouts import dense_strides, with_strides

PLANS_KNOW_TANGENTS = torch.__version__ >= "2.14"
GAP = 64  # elements, so that what follows one starts a cache line


def backward_by_cudnn(
    d_out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    log_sum_exp: torch.Tensor,
    *others: Any,
    gap: int = GAP,
    **keywords: Any,
) -> Any:
    """A copy of V with gaps has plans of its own. For those, Q's layout decides all that the key leaves out."""
    if not PLANS_KNOW_TANGENTS:
        like_q = dense_strides(out.shape, (*sorted(range(3), key=q.stride, reverse=True), 3))
        d_out, out, log_sum_exp = with_strides(d_out, like_q), with_strides(out, like_q), log_sum_exp.contiguous()
        strides = list(torch.empty_like(v).stride())
        strides[strides.index(max(strides))] += gap
        v = v.new_empty_strided(v.shape, strides).copy_(v)
    backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
    return backward(d_out, q, k, v, out, log_sum_exp, *others, **keywords)
