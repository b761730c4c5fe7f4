from bugs import Mutant, Subject

SUBJECTS = {
    "norm_backward": Subject(
        "self.weight, self.mean, self.scale = (nn.Parameter(torch.rand(size)) for size in (128, 64, 64))",
        "torch.ops.aten.native_layer_norm_backward(x, x, [128], self.mean[: x.shape[0]], self.scale[: x.shape[0]], "
        "self.weight, self.weight, [True] * 3)",
        "27, 128",
        {"THREADS": 256, "VEC": 2},
    ),
    "embedding_backward": Subject(
        "self.register_buffer('ids', torch.arange(256) * 7 % 11)",
        "torch.ops.aten.embedding_dense_backward(x, self.ids[: x.shape[0]], 12, 3, False)",
        "200, 8",
    ),
    "depthwise_backward": Subject(
        "self.weight = nn.Parameter(torch.rand(8, 1, 3, 3, dtype=torch.bfloat16))",
        "torch.ops.aten.convolution_backward(x.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2), "
        "self.weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 8, [False, True, False])[1]",
        "2, 5, 6, 8, dtype=torch.bfloat16",
    ),
}
MUTANTS = (
    Mutant(
        "A column's sum keeps only a team's last row",
        "norm_backward",
        "    Row r;\n    Kept",
        "    Row r;\n    columns[0][0] = {};\n    Kept",
    ),
    Mutant(
        "No barrier between two sums of columns",
        "norm_backward",
        "__syncthreads();  // the last sum",
        ";  // the last sum",
    ),
    Mutant("The padding's row gets a gradient", "embedding_backward", " && row != 3;", ";"),
    Mutant("A row's last token is left out", "embedding_backward", "&span.to_last, token + 1", "&span.to_last, token"),
    Mutant("A tap reads across the left edge", "depthwise_backward", "(c >= Across::PAD || left + c >= 0) && ", ""),
    Mutant("A block adds up only its first teams", "depthwise_backward", "other < TEAMS", "other < 2"),
)
