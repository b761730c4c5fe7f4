"""cuDNN's attention operators for the host, with the plan cache that their backward has before torch 2.14."""

from contextlib import contextmanager

import torch


@contextmanager
def cudnn_on_host():
    plans = {}

    def forward(q, k, v, bias, with_log_sum_exp, dropout=0.0, is_causal=False, debug=False, *, scale=None):
        seed = torch.randint(1 << 30, ()) if dropout else torch.tensor(0)
        scores = _scores(q, k, is_causal, scale)
        out = torch.empty_like(q).copy_((scores.softmax(-1) * _kept(scores, dropout, seed)) @ v.float())
        return out, scores.logsumexp(-1, True), None, None, q.shape[2], k.shape[2], seed, torch.tensor(0), None

    def backward(d_out, q, k, v, out, log_sum_exp, seed, *others, scale=None):
        *_, dropout, is_causal = others
        thread = torch._C._is_multithreading_enabled()  # on a GPU that decides it, and each has its own plans
        key = thread, dropout, is_causal, *((each.shape, each.stride()) for each in (q, k, v))
        strides = plans.setdefault(key, (d_out.stride(), out.stride()))
        d_out, out = (each.as_strided(each.shape, it).float() for each, it in zip((d_out, out), strides, strict=True))
        weights = (_scores(q, k, is_causal, scale) - log_sum_exp).exp()
        kept = _kept(weights, dropout, seed)
        d_scores = weights * (d_out @ v.float().mT * kept - (d_out * out).sum(-1, True)) * (scale or q.shape[3] ** -0.5)
        weights, d_scores = (each.to(q.dtype).float() for each in (weights * kept, d_scores))  # as tensor cores need
        found = d_scores @ k.float(), d_scores.mT @ q.float(), weights.mT @ d_out
        return tuple(torch.empty_like(like).copy_(each) for like, each in zip((q, k, v), found, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")
        yield


def _scores(q, k, is_causal, scale):
    scores = q.float() @ k.float().mT * (scale or q.shape[3] ** -0.5)
    return scores.masked_fill(torch.ones(scores.shape[2:]).triu(1).bool() & is_causal, -torch.inf)


def _kept(weights, dropout, seed):
    draws = torch.Generator().manual_seed(int(seed) if dropout else 0)
    return (torch.rand(weights.shape, generator=draws) >= dropout) / (1 - dropout)
