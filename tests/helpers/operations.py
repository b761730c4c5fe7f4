"""Every pointwise operation, in each of its spellings."""

from tests.helpers.harness import problem_of

_ACTIVATIONS = """
ELU(0.7) CELU(1.3) SELU() GELU() GELU('tanh') Hardshrink(0.4) Hardsigmoid() Hardswish() Hardtanh(-2,0.5)
LeakyReLU(0.2) LogSigmoid() Mish() PReLU() ReLU() ReLU6() Sigmoid() SiLU() Softplus(2,5) Softshrink(0.3) Softsign()
Tanh() Tanhshrink() Threshold(0.1,7) ReLU(True) ELU(2,True) Hardswish(True) SiLU(True) Mish(True) Dropout(0)
"""
ACTIVATIONS = _ACTIVATIONS.split()
FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
FUNCTIONS += (
    " erf erfc floor ceil trunc round frac abs neg sign square reciprocal logit sigmoid relu zeros_like ones_like"
)
EXPRESSIONS = [
    *(f"self.layers[{position}](x.clone())" for position in range(len(ACTIVATIONS))),
    *(f"torch.{name}(x)" for name in FUNCTIONS.split()),
    *(f"x ** {exponent}" for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7, 4, "y")),
    *(f"(x {symbol} y).float() + (x {symbol} 0.5)" for symbol in ("<", "<=", ">", ">=", "==", "!=")),
    *(f"((x > 0) {symbol} ~(y > 1)).to(x.dtype)" for symbol in "&|^"),
    *(
        f"torch.{name}(x, y)"
        for name in [
            "maximum",
            "minimum",
            "max",
            "min",
            "fmax",
            "fmin",
            "atan2",
            "hypot",
            "fmod",
            "remainder",
            "xlogy",
            "mul",
            "div",
        ]
    ),
    *("2 ** x", "1 - x", "3 / x", "x - -2", "torch.add(x, y, alpha=-2)", "torch.sub(x, 1, alpha=3)", "x / x.shape[0]"),
    *(
        "x.clamp(-1, 2)",
        "x.clamp(min=0.1)",
        "x.clamp_max(y)",
        "x.clip(max=1)",
        "x.clamp(2, 1)",
        "x * 1e39",
        "x * 1e-42",
    ),
    *("torch.where(x > y, x, 0.0)", "torch.where(x > 0, 1.0, y)", "x.masked_fill(y < 0, float('-inf'))"),
    *(
        "torch.addcmul(x, x, y, value=2)",
        "torch.addcdiv(x, x, y)",
        "x.isnan() * 1.0 + x.isinf() * 2.0 + x.isfinite() * 4.0",
    ),
    *("torch.min(x, torch.tensor(0.5, device=x.device))", "torch.full_like(x, 3)", "F.relu6(x)", "F.rrelu(x)"),
    *("(x * 2).add_(y).mul_(3).sub_(1).div_(2).clamp_(-4, 4).tanh_()", "F.leaky_relu_(x + 1)", "torch.lerp(x, y, 0.7)"),
]


def every_operation():
    """One kernel holds them all, and a third input picks one for each row."""
    lines = [f"out = torch.where(pick == {row}, {expression}, out)" for row, expression in enumerate(EXPRESSIONS)]
    shape = f"2, {len(EXPRESSIONS)}, 300"
    return problem_of(
        "\n".join(["out = x", *lines, "return out"]),
        f"3 * torch.randn({shape}), 2 * torch.randn({shape}), "
        f"torch.arange({len(EXPRESSIONS)}).view(1, -1, 1).repeat(2, 1, 1)",
        f"self.layers = nn.ModuleList([{', '.join(f'nn.{layer}' for layer in ACTIVATIONS)}])",
        "x, y, pick",
    )


NORM_BACKWARD = problem_of(
    "torch.ops.aten.native_layer_norm_backward(dy, x, [328], mean, scale, self.weight, self.weight, [True] * 3)",
    "*(torch.rand(4001, width) for width in (328, 328, 1, 1))",
    "self.weight = nn.Parameter(torch.rand(328))",
    "dy, x, mean, scale",
)
EMBEDDING_BACKWARD = problem_of(
    "torch.ops.aten.embedding_dense_backward(dy, ids, 50, 3, False)",
    "torch.randn(1200, 24), torch.randint(40, (1200,))",
    parameters="dy, ids",
)
DEPTHWISE_BACKWARD = problem_of(
    "torch.ops.aten.convolution_backward(dy.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2), self.weight, None, "
    "[2, 2], [1, 1], [1, 1], False, [0, 0], 200, [False, True, False])[1]",
    "*(torch.rand(3, side, side, 200, dtype=torch.bfloat16) for side in (9, 17))",
    "self.weight = nn.Parameter(torch.rand(200, 1, 3, 3, dtype=torch.bfloat16))",
    "dy, x",
)
