from bugs import Mutant, Subject

SUBJECTS = {
    "pointwise": Subject(
        "self.scale = nn.Parameter(torch.ones(7, 1))", "F.softplus(F.elu(x) * self.scale)", "3, 7, 401"
    ),
    "tiny": Subject("", "x * 1e-5", "3, 1001"),
    "huge": Subject("", "x > 0.5", "1, 2**31 + 4099", needs_gpu=True),
}
MUTANTS = (
    Mutant(
        "The ragged tail is not written",
        "pointwise",
        "i < count; i += THREADS)",
        "i < count / VEC * VEC; i += THREADS)",
    ),
    Mutant("One element is written past the end", "pointwise", "i < count; i += THREADS)", "i <= count; i += THREADS)"),
    Mutant("ELU is wrong below zero", "pointwise", "expm1f(", "expf("),
    Mutant(
        "Softplus is wrong below zero",
        "pointwise",
        "e = exp_approx(-fabsf(v));\n  const float high",
        "e = exp_approx(-v);\n  const float high",
    ),
    Mutant("A parameter is broadcast along the wrong dimension", "pointwise", ") / 401 % 7", ") % 7"),
    Mutant(
        "The result is written over the input",
        "pointwise",
        "out = uninitialised(",
        "out = in0  # ",
    ),
    Mutant("Zeros, where outputs are tiny", "tiny", "* 1e-05f;", "* 0.f;"),
    Mutant(
        "A 32-bit index",
        "huge",
        "(pointwise<N, uint64_t>, blocks, THREADS, 0, stream, args, uint64_t(count))",
        "(pointwise<N, int32_t>, blocks, THREADS, 0, stream, args, int32_t(count))",
    ),
)
