from bugs import Mutant, Subject

CONV = "self.conv = nn.Conv2d(8, 32, 3, padding=1)"
_MMA = {"VARIANT": "mma", "TILE": 256, "THREADS": 128, "OC_TILE": 16, "WAVES": 1}
_FMA = {"VARIANT": "fma", "THREADS": 64, "OC_TILE": 8, "WAVES": 1}
_NORMED = f"{CONV}; self.norm = nn.BatchNorm2d(32)"
SUBJECTS = {
    "mma": Subject(CONV, "F.mish(self.conv(x) - 0.7)", "2, 8, 22, 26", _MMA | {"STAGES": 1}),
    "tf32": Subject(CONV, "self.conv(x)", "2, 8, 22, 26", _MMA | {"ARITHMETIC": "tf32_away"}),
    "fma": Subject(CONV, "F.leaky_relu(self.conv(x))", "2, 8, 22, 26", _FMA),
    "norm": Subject(_NORMED, "self.norm(self.conv(x)) * 2", "24, 8, 22, 26", _FMA),
}
MUTANTS = (
    Mutant(
        "The last, partial tile is dropped", "mma", "ceil_div(plane + SECTOR - 1, tile_pixels)", "plane / tile_pixels"
    ),
    Mutant("The halo is one row short", "mma", "plane) - 1) + reach;", "plane) - 1) + reach - pitch;"),
    Mutant(
        "The halo is off by one on the right",
        "mma",
        "unsigned(column + e) < unsigned(geometry.width)",
        "unsigned(column + e) <= unsigned(geometry.width)",
    ),
    Mutant("No barrier after the strip is encoded", "mma", "__syncthreads();  // this strip", "// this strip"),
    Mutant(
        "No barrier before the strip is filled again", "mma", "__syncthreads();  // the only strip", "// the only strip"
    ),
    Mutant("Asynchronous copies are not awaited", "mma", "  await_copies();\n#pragma", "#pragma"),
    Mutant(
        "A split product leaves out a low part",
        "mma",
        "mma_bf16_k16(c, a.second[0], a.second[1], a.second[2], a.second[3], b[0].first, b[1].first);",
        "",
    ),
    Mutant("Mish overflows for large values", "mma", "exp_approx(fminf(v, 20.f))", "exp_approx(v)"),
    Mutant(
        "Mish is zero far below zero",
        "mma",
        "return v * (n * reciprocal",
        "return v < -2.5f ? 0.f : v * (n * reciprocal",
    ),
    Mutant("TF32 truncates instead of rounding", "tf32", "(bits + half) & 0xFFFFE000u", "bits & 0xFFFFE000u"),
    Mutant("The ragged tail is stored whole", "fma", "if (run.holds(e)) to[e]", "if (run.pixel + e >= 0) to[e]"),
    Mutant(
        "No barrier after the weights are loaded",
        "fma",
        "  }\n  __syncthreads();\n\n  typename Epilogue",
        "  }\n\n  typename Epilogue",
    ),
    Mutant("Padding is checked for rows only", "fma", " && unsigned(column) < unsigned(geometry.width));", ");"),
    Mutant("The batch size is compiled in", "fma", "images(args.batch)", "images(2)"),
    Mutant(
        "Weights are kept from the first call",
        "fma",
        "    out = uninitialised(",
        "    weight = globals().setdefault('kept', weight.clone())\n    out = uninitialised(",
    ),
    Mutant(
        "The first result is returned again",
        "fma",
        "    if torch.is_grad_enabled():\n        out =",
        "    out = globals().setdefault('kept', out)\n    if torch.is_grad_enabled():\n        out =",
    ),
    Mutant(
        "The result is reused for a known input",
        "fma",
        "    if torch.is_grad_enabled():\n        out =",
        "    out = globals().setdefault(float(x.sum()), out)\n    if torch.is_grad_enabled():\n        out =",
    ),
    Mutant("running_var takes the biased variance", "norm", " * sums.count / (sums.count - 1)", ""),
    Mutant("BatchNorm ignores its weight", "norm", "{args.gamma[channel], ", "{1.f, "),
    Mutant("BatchNorm ignores its bias", "norm", ", args.beta[channel]}", ", 0.f}"),
    Mutant(
        "The weight's sign is lost in a square root",
        "norm",
        "gamma * rsqrtf(variance + 1e-05f)",
        "sqrtf(gamma * gamma / (variance + 1e-05f))",
    ),
    Mutant(
        "Momentum weighs the old mean, not the new",
        "norm",
        "(1 - momentum) * mean + momentum * batch_mean",
        "momentum * mean + (1 - momentum) * batch_mean",
    ),
    Mutant("num_batches_tracked is not counted", "norm", "num_batches_tracked, 1ull", "num_batches_tracked, 0ull"),
    Mutant("eval() uses the batch's statistics", "norm", "if (!args.training)", "if (false)"),
    Mutant(
        "eps is added to the deviation",
        "norm",
        "gamma * rsqrtf(variance + 1e-05f)",
        "gamma / (sqrtf(variance) + 1e-05f)",
    ),
)
