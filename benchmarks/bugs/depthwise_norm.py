from bugs import Mutant, Subject

SUBJECTS = {
    "depthwise-norm": Subject(
        "self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4)",
        "self.norm(self.conv(x)).relu()",
        "4, 4, 7, 12",
        {"ROWS": 2, "THREADS": 32, "CLUSTER": 2},
    ),
}
MUTANTS = (
    Mutant("Moments are read before a block has them", "depthwise-norm", "cluster_sync();  // all blocks have", "//"),
    Mutant("Rows below the image count in the moments", "depthwise-norm", "pivot; has(i / RUN))", "pivot; true)"),
)
