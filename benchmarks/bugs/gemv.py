from bugs import Mutant, Subject

SUBJECTS = {
    "gemv-gated": Subject(
        "self.f, self.g = (nn.Linear(328, 271, dtype=torch.bfloat16) for _ in range(2))",
        "F.silu(self.f(y := F.rms_norm(x, [328]))) * self.g(y)",
        "1, 328, dtype=torch.bfloat16",
        {"THREADS": 128, "PAIRS": 2, "UNROLL": 1, "BLOCKS": 132},
    ),
    "gemv-rows": Subject(
        "self.f = nn.Linear(72, 26, dtype=torch.float16)", "self.f(x)", "11, 72, dtype=torch.float16", {"PAIRS": 8}
    ),
}
MUTANTS = (
    Mutant(
        "No barrier before a norm's sums are merged", "gemv-gated", "__syncthreads();  // all warps have gathered", ""
    ),
    Mutant("Every tile's sums go to one buffer", "gemv-gated", "[turn % 2]", "[0]"),
    Mutant("The gate and the value are swapped", "gemv-gated", "return is_second ?", "return !is_second ?"),
    Mutant("Sums of different slices are mixed", "gemv-gated", "column % SLICES == g % SLICES && ", ""),
    Mutant("Weights are read past the end of k", "gemv-rows", "DEPTH % BATCH == 0 || k < DEPTH", "k <= DEPTH"),
    Mutant("The last tile stores its padding", "gemv-rows", " && pair < Part::COUNT;", ";"),
)
