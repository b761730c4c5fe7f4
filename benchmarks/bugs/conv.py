from bugs import Mutant, Subject

SMALL = {"WARPS": 4, "M_TILES": 1}
SUBJECTS = {
    "conv-chunks": Subject(
        "self.conv = nn.Conv1d(20, 8, 3, padding=1)",
        "self.conv(x)",
        "2, 20, 70",
        {"VARIANT": "single", "CHUNK": 16} | SMALL,
    ),
    "conv-borrowing": Subject(
        "self.conv = nn.Conv1d(16, 8, 1)", "self.conv(x)", "2, 16, 1100", {"VARIANT": "single"} | SMALL
    ),
    "conv-transposed": Subject(
        "self.conv = nn.ConvTranspose1d(4, 16, 3, stride=2, padding=1, groups=2)",
        "self.conv(x)",
        "2, 4, 40",
        {"VARIANT": "single"} | SMALL,
    ),
    "conv-flat": Subject(
        "self.f = nn.Sequential(nn.BatchNorm2d(16), nn.Sigmoid(), nn.Conv2d(16, 8, 3, padding=1), nn.BatchNorm2d(8))",
        "self.f(x)",
        "3, 16, 5, 6",
        {"VARIANT": "flat", "POSITIONS": 32, "CHUNK": 8, "SPLIT": 2},
    ),
}
MUTANTS = (
    Mutant("A patch is read before it has landed", "conv-chunks", "__syncthreads();  // this patch has landed", "//"),
    Mutant("The epilogue takes a tile half written", "conv-chunks", "__syncthreads();  // the tile is whole", ""),
    Mutant(
        "Padding takes the neighbouring row's values",
        "conv-chunks",
        "w < unsigned(geometry.width);",
        "w <= unsigned(geometry.width);",
    ),
    Mutant(
        "A block reads its partner's sums early",
        "conv-flat",
        "cluster_sync();  // all blocks' sums",
        "__syncthreads(); //",
    ),
    Mutant(
        "The padding is normalised too", "conv-flat", "[e] = is_present(turn, chunk, c) ? input", "[e] = true ? input"
    ),
    Mutant("Positions in the padding count as outputs", "conv-flat", "outputs.exist[r] ? of_run : 0.f", "of_run"),
    Mutant("A box overwrites the packed weights", "conv-borrowing", "view.holds(at) && index < end", "view.holds(at)"),
    Mutant(
        "A transposed kernel is not mirrored",
        "conv-transposed",
        "* Width::KERNEL + w;",
        "* Width::KERNEL + Width::KERNEL - 1 - w;",
    ),
    Mutant(
        "Every group reads the first one's input",
        "conv-transposed",
        "* GROUPS + group) * GROUP_INPUTS",
        "* GROUPS) * GROUP_INPUTS",
    ),
)
