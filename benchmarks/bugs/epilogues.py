from bugs import Mutant, Subject

_SMALL = {"VARIANT": "plain", "WARPS": 4, "M_TILES": 1}
_CONV = "self.conv = nn.Conv3d(2, 8, 1)"
SUBJECTS = {
    "pooled": Subject(_CONV, "F.max_pool3d(self.conv(x), 2).logsumexp(1)", "2, 2, 4, 6, 14", _SMALL),
    "grouped": Subject(
        f"{_CONV}; self.norm = nn.GroupNorm(2, 8)",
        "self.norm(self.conv(x))",
        "2, 2, 3, 5, 13",
        _SMALL | {"NORM": "store"},
    ),
    "row-softmax": Subject(
        "self.f = nn.Sequential(nn.Conv2d(2, 5, 1), nn.BatchNorm2d(5), nn.Softmax(-1))",
        "self.f(x)",
        "2, 2, 3, 13",
        {"VARIANT": "plain"},
    ),
}
MUTANTS = (
    Mutant("Each lane subtracts its own maximum", "row-softmax", "largest = team.total<Largest>(largest);", ""),
    Mutant(
        "Pooled values overwrite a tile that is being read",
        "pooled",
        "tile_sync();  // the tile has",
        "// the tile has",
    ),
    Mutant("A window's maximum starts from zero", "pooled", "total = pack[e];", "total = Reducer::of(0.f, pack[e]);"),
    Mutant(
        "logsumexp does not subtract the maximum", "pooled", "fabsf(shifts[e]) == INFINITY ? 0.f : shifts[e]", "0.f"
    ),
    Mutant("A ragged box counts as a full one", "grouped", "count = view.filled().volume()", "count = View::PIXELS"),
    Mutant(
        "Every image is normalised as the first", "grouped", "return image * CHANNELS + channel;", "return channel;"
    ),
)
