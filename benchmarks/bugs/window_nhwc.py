from bugs import Mutant, Subject

SUBJECTS = {
    "depthwise-norm": Subject(
        "self.conv, self.norm = nn.Conv2d(40, 40, 5, padding=2, groups=40), nn.LayerNorm(40)",
        "self.norm(self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))",
        "2, 9, 10, 40",
        {"VARIANT": "sliding", "VEC": 1, "RUN": 4, "ROWS": 5, "AHEAD": 1, "TEAM": 8, "BATCH": 2},
    ),
    "pool-by-channel": Subject(
        "", "F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)", "2, 9, 10, 8", {"VARIANT": "direct"}
    ),
}
MUTANTS = (
    Mutant(
        "A strip's halo is one line short", "depthwise-norm", "min(Down::reach(rows),", "min(Down::reach(rows) - 1,"
    ),
    Mutant("A pixel is normalised before it is whole", "depthwise-norm", "__syncthreads();  // the rows are whole", ""),
    Mutant("A pool of channels pads with zeros", "pool-by-channel", "IS_PADDED || present ?", "true ?"),
)
