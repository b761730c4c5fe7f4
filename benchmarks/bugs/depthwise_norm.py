from bugs import Mutant, Subject

SUBJECTS = {
    "batch-norm-depthwise": Subject(
        "self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4)",
        "self.norm(self.conv(x)).relu()",
        "4, 4, 7, 12",
        {"ROWS": 2, "THREADS": 32, "CLUSTER": 2},
    ),
}
MUTANTS = (
    Mutant(
        "Sums are read before a block has them", "batch-norm-depthwise", "cluster_sync();  // all blocks have", "//"
    ),
    Mutant("Rows below the image count in the moments", "batch-norm-depthwise", "pivot; has(i / N))", "pivot; true)"),
)
