"""What training.py times: whole models, and single layers as a user would write them. All are in bfloat16."""

import functools
import importlib.util
from dataclasses import dataclass, field

import torch
import workloads
from torch import nn
from torch.nn import functional as F

CAP = 50.0


@dataclass
class Step:
    """Gradients flow back from `ends(model(**inputs))`, which lists tensors."""

    model: nn.Module
    inputs: dict
    ends: object = lambda result: list(result) if isinstance(result, tuple) else [result]
    rivals: dict = field(default_factory=dict)  # by name: a callable like the model, with the same weights


class Layer(nn.Module):
    """A function whose weights are given to it by name."""

    def __init__(self, function, **weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterDict(weights)

    def forward(self, **inputs):
        return self.function(**inputs, **self.weights)

    def with_function(self, function):
        return Layer(function, **self.weights)


class LossOnly(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs).loss


class Classifier(LossOnly):
    def forward(self, x, labels):
        return F.cross_entropy(self.model(x).float(), labels)


def of_language_model(build):
    return lambda small: Step(*build(small), lambda result: [result.loss])


def wrapped(wrapper, build):
    def step(small):
        model, inputs = build(small)
        return Step(wrapper(model), inputs)

    return step


def activations(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def weight(size):
    return nn.Parameter(torch.rand(size, dtype=torch.bfloat16) + 0.5)


def layer(function, inputs, weights, with_liger=None):
    """`with_liger` is the function again, given Liger's functional module first."""
    step = Step(Layer(function, **weights), inputs)
    if with_liger and torch.cuda.is_available() and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        step.rivals["liger"] = step.model.with_function(functools.partial(with_liger, liger))
    return step


def rms_norm_with_residual(small):
    def function(x, residual, scale):
        wide = (total := x + residual).float()
        return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype), total

    def with_liger(liger, x, residual, scale):  # not in place, which would overwrite the benchmark's tangents
        return liger.liger_fused_add_rms_norm(x, residual, scale, 1e-6, in_place=False)

    shape = (24, 64) if small else (8192, 4096)
    inputs = {"x": activations(*shape), "residual": activations(*shape)}
    return layer(function, inputs, {"scale": weight(shape[1])}, with_liger)


def layer_norm(small):
    shape = (24, 64) if small else (8192, 4096)
    return layer(
        lambda x, scale, bias: F.layer_norm(x, shape[1:], scale, bias),
        {"x": activations(*shape)},
        {"scale": weight(shape[1]), "bias": weight(shape[1])},
        lambda liger, x, scale, bias: liger.liger_layer_norm(x, scale, bias, 1e-5),
    )


def swiglu(small):
    shape = (24, 64) if small else (8192, 14336)
    inputs = {"gate": activations(*shape), "up": activations(*shape)}
    return layer(lambda gate, up: F.silu(gate) * up, inputs, {}, lambda liger, gate, up: liger.liger_swiglu(gate, up))


def rotary(small):
    def function(q, k, cos, sin):
        def rotated(x):
            first, second = (x := x.transpose(1, 2)).chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        return rotated(q), rotated(k)

    def with_liger(liger, q, k, cos, sin):
        return liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    batch, length, heads, size = (2, 12, 4, 16) if small else (4, 2048, 32, 128)
    angles = (torch.arange(length)[None, :, None] / 1e4 ** torch.linspace(0, 1, size // 2)).repeat(1, 1, 2)
    inputs = {"q": activations(batch, length, heads, size), "k": activations(batch, length, heads // 4, size)}
    return layer(function, inputs | {"cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16()}, {}, with_liger)


def cross_entropy(small):
    rows, classes = (24, 321) if small else (8192, 128256)
    return layer(
        lambda logits, labels: F.cross_entropy(logits.float(), labels),
        {"logits": activations(rows, classes), "labels": torch.randint(classes, (rows,))},
        {},
        lambda liger, logits, labels: liger.liger_cross_entropy(logits, labels),
    )


def group_norm_with_silu(small):
    shape, groups = ((2, 16, 4, 4), 4) if small else ((32, 320, 64, 64), 32)
    return layer(
        lambda x, scale, bias: F.silu(F.group_norm(x, groups, scale, bias)),
        {"x": activations(*shape)},
        {"scale": weight(shape[1]), "bias": weight(shape[1])},
        lambda liger, x, scale, bias: F.silu(liger.liger_group_norm(x, scale, bias, shape[1], groups, 1e-5)),
    )


def attention_operands(small):
    return {name: activations(*(1, 2, 32, 64) if small else (4, 16, 2048, 128)) for name in "qkv"}


def causal_attention(small):
    return layer(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), attention_operands(small), {})


def capped_attention(small):
    def function(q, k, v):
        scores = CAP * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / CAP)
        at = torch.arange(q.shape[-2], device=q.device)
        return scores.masked_fill(at[:, None] < at, -torch.inf).softmax(-1) @ v

    step = layer(function, inputs := attention_operands(small), {})
    if inputs["q"].is_cuda:  # on the host it has no backward
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        length, flex = inputs["q"].shape[-2], torch.compile(flex_attention)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length)
        step.rivals["flex"] = lambda q, k, v: flex(q, k, v, lambda score, *_: CAP * torch.tanh(score / CAP), mask)
    return step


LAYERS = (rms_norm_with_residual, layer_norm, swiglu, rotary, cross_entropy, group_norm_with_silu)
STEPS = {
    **{each.__name__: each for each in (*LAYERS, causal_attention, capped_attention)},
    "resnet50_train": wrapped(Classifier, workloads.resnet50_train),
    "gpt2_train": of_language_model(workloads.gpt2_train),
    "llama_train": of_language_model(workloads.llama_train),
    "llama_loss": wrapped(LossOnly, workloads.llama_train),
}
