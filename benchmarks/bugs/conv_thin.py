from bugs import Mutant, Subject

_THIN = {"VARIANT": "thin", "ARITHMETIC": "split_bf16", "PLANES": 1, "ROWS": 1, "STORES": "tile"}
SUBJECTS = {
    "thin-pooled": Subject(
        "self.conv = nn.ConvTranspose2d(16, 8, 3, 2, 1); self.norm = nn.GroupNorm(2, 8)",
        "F.max_pool2d(self.norm(self.conv(x)), 4)",
        "2, 16, 7, 11",
        _THIN,
    ),
}
MUTANTS = (
    Mutant(
        "A team reads its patch half written",
        "thin-pooled",
        "sync_threads(1 + team, TEAM_THREADS);  // the patch is whole",
        "//",
    ),
    Mutant(
        "A tile of results is stored before it is whole",
        "thin-pooled",
        "sync_threads(1 + team, TEAM_THREADS);  // nobody",
        "// nobody",
    ),
    Mutant("A window keeps only its last brick", "thin-pooled", "is_first ? total :", "true ? total :"),
    Mutant("Pixels beyond the edge count in a norm", "thin-pooled", "if (brick.holds(i)) count +=", "count +="),
)
