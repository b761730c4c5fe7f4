from bugs import Mutant, Subject

_LINEAR = "self.f = nn.Linear(172, 140)", "self.f(x)", "21, 172"
SUBJECTS = {
    "product-wgmma": Subject(*_LINEAR, {"VARIANT": "wgmma", "STAGES": 2, "CARRY": 128, "TILE_N": 32}),
    "product-fma": Subject(*_LINEAR, {"VARIANT": "fma", "COPIES": "threads", "SPLIT": 2}),
    "product-unpacked": Subject(*_LINEAR, {"VARIANT": "unpacked", "TILE_K": 64, "TEAMS": 8}),
    "product-half": Subject(
        "self.f = nn.Linear(72, 192, dtype=torch.bfloat16)",
        "self.f(x)",
        "21, 72, dtype=torch.bfloat16",
        {"VARIANT": "wgmma", "TILE_N": 192, "WARPGROUPS": 2, "PANELS": 1, "SPLIT": 1},
    ),
    "product-odd": Subject(
        "self.f = nn.Linear(24, 75, dtype=torch.bfloat16)",
        "self.f(x)",
        "21, 24, dtype=torch.bfloat16",
        {"VARIANT": "wgmma", "TILE_N": 64, "SPLIT": 1},
    ),
    "product-windows": Subject(
        "self.w = nn.Parameter(torch.randn(8, 3, 3, 32, dtype=torch.bfloat16) / 16)",
        "F.conv2d(x.permute(0, 3, 1, 2), self.w.permute(0, 3, 1, 2), None, 1, 1).permute(0, 2, 3, 1)",
        "2, 4, 5, 32, dtype=torch.bfloat16",
        {"VARIANT": "wgmma", "SPLIT": 1},
    ),
}
MUTANTS = (
    Mutant(
        "A split product drops high times low",
        "product-wgmma",
        "if constexpr (SPLIT) wgmma<ARITHMETIC>(sums[m], a[m].first, second);",
        "",
    ),
    Mutant(
        "A k-tile is read before it has landed", "product-wgmma", "ring.full[cursor.stage].wait(cursor.parity);", ""
    ),
    Mutant(
        "Carried sums are not given back",
        "product-wgmma",
        "++i) carried.give_back(product, i);",
        "++i) {}",
    ),
    Mutant(
        "The last, partial k-tile is left out",
        "product-fma",
        "return ceil_div(depth, TILE_K);",
        "return depth / TILE_K;",
    ),
    Mutant("Teams' sums are added before they are written", "product-unpacked", "__syncthreads();  // all teams", "//"),
    Mutant("Each part of a split sum gets the bias", "product-fma", "SPLIT > 1 ? sum : epilogue(", "epilogue("),
    Mutant(
        "A panel is overwritten before its epilogue",
        "product-half",
        "panels.empty[cursor.stage].wait(cursor.parity ^ 1);",
        "",
    ),
    Mutant("Each panel gets the first one's bias", "product-half", "bias[p], 4 * j", "bias[0], 4 * j"),
    Mutant("An odd row loses the element after its packs", "product-odd", "own < shift ?", "own <= shift ?"),
    Mutant(
        "A window's taps are transposed",
        "product-windows",
        "IS_BATCHED * tap,",
        "IS_BATCHED * (tap % 3 * 3 + tap / 3),",
    ),
)
