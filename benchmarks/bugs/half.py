from bugs import Mutant, Subject

SUBJECTS = {
    "bfloat16-sum": Subject("", "x.sum(1)", "3, 4096, dtype=torch.bfloat16", {"TEAM": 1, "UNROLL": 1}),
    "bfloat16-chain": Subject("", "(x * 7 + 3).square() * x", "3, 1000, dtype=torch.bfloat16"),
    "float16-softmax": Subject("", "x.softmax(1)", "2, 4096, dtype=torch.float16"),
}
MUTANTS = (
    Mutant(
        "A sum is kept in bfloat16", "bfloat16-sum", "{ sum += other.sum; }", "{ sum = BFloat16(sum + other.sum); }"
    ),
    Mutant("Rounding to bfloat16 truncates", "bfloat16-chain", "pack_bf16(0.f, v)", "__float_as_uint(v) & 0xFFFF0000u"),
    Mutant("The halves of a word are swapped", "float16-softmax", "return e % 2 ? T::high", "return ~e & 1 ? T::high"),
)
