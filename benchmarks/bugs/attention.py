from bugs import Mutant, Subject

SDPA = "F.scaled_dot_product_attention"
# Scores that lie so far apart that a lazy softmax has to rescale.
CAUSAL = f"{SDPA}(x[:, :2], x[:, 2:3], x[:, 3:], is_causal=True, scale=4, enable_gqa=True)"
PLAIN = f"{SDPA}(x[:, :1], x[:, 1:2], x[:, 2:])"
DECODING = f"{SDPA}(x[:, :2, :1], x[:, 2:3], x[:, 3:], enable_gqa=True)"
# The first 40 keys are padding, so the first 40 queries see none.
PADDED = "(x[:, 0] @ x[:, 1].mT).masked_fill(self.hidden, -1e30).softmax(-1) @ x[:, 2]"
PADDING = "self.register_buffer('hidden', torch.ones(70, 70).triu(1).bool() | (torch.arange(70) < 40))"
WGMMA = {"VARIANT": "wgmma", "WARPGROUPS": 1, "KEYS": 32, "STAGES": 2}
# Two heads share K and V. Any log-sum-exp will do.
BACKWARD = """torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            x[:, :2], x[:, 2:4], x[:, 4:5], x[:, 5:6], x[:, 6:], self.kept.expand(len(x), -1, -1), 0.0, True, scale=0.02
        )"""
KEPT = "self.register_buffer('kept', torch.full((1, 2, 70), 4.0))"

SUBJECTS = {
    "attention-backward": Subject(KEPT, BACKWARD, "1, 8, 70, 16, dtype=torch.bfloat16", {"WARPGROUPS": 1}),
    "attention-wgmma": Subject("", CAUSAL, "1, 4, 70, 16", WGMMA),
    "attention-mma": Subject("", PLAIN, "1, 3, 70, 16", {"VARIANT": "mma", "KEYS": 32, "SPLIT": 1}),
    "attention-decode": Subject("", DECODING, "1, 4, 70, 16", {"VARIANT": "decode", "KEYS": 16, "SPLIT": 4}),
    "attention-masked": Subject(PADDING, PADDED, "1, 3, 70, 16", {"VARIANT": "mma", "KEYS": 32, "SPLIT": 1}),
}
MUTANTS = (
    Mutant(
        "A task's sums start from the last task's",
        "attention-wgmma",
        "softmax_before), values.clear();",
        "softmax_before);",
    ),
    Mutant(
        "A task keeps the last task's softmax",
        "attention-wgmma",
        "if (is_first) softmax = {};",
        "",
    ),
    Mutant("Sums are not rescaled when the maximum rises", "attention-wgmma", "else rescaling.apply(values);", ""),
    Mutant("A tile on the diagonal is not masked", "attention-wgmma", "Coverage(note & COVERAGE)", "Coverage::all"),
    Mutant("Padding keys get a weight", "attention-mma", "first + column > last_key ? NO_KEY : score", "score"),
    Mutant(
        "A split product leaves out low * high",
        "attention-mma",
        "a[left_part(i / 2, LEFT_PARTS)], words",
        "i < 2 ? Words{} : a[HIGH], words",
    ),
    Mutant(
        "A tile is read before all warps have split it",
        "attention-mma",
        "__syncthreads();  // and all of this one",
        "// and all of this one",
    ),
    Mutant(
        "Parts are merged without their maxima",
        "attention-decode",
        "exp_approx(statistics[i][0] - base_of(top))",
        "1.f",
    ),
    Mutant(
        "A row that a finite fill hides is not computed again", "attention-masked", "return REDOES ?", "return false ?"
    ),
    Mutant(
        "A mask's bits are read for the wrong lane", "attention-masked", "[column / 32] >> own &", "[column / 32] &"
    ),
    Mutant("The backward leaves the mask out", "attention-backward", "= MASKED && Problem::HAS_MASK;", "= false;"),
    Mutant(
        "The softmax's gradient lacks its row sum", "attention-backward", "row_sum[row] = row_sum;", "row_sum[row] = 0;"
    ),
    Mutant(
        "A head overwrites its group's dK",
        "attention-backward",
        "start_product<false, true>(dk,",
        "if (note / STEP == 1) dk.clear(); start_product<false, true>(dk,",
    ),
    Mutant("dQ's sums do not start from zero", "attention-backward", "[i + threadIdx.x] = {};", "[0] = {};"),
)
