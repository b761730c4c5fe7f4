from bugs import Mutant, Subject

_STATE = "self.h = nn.Parameter(torch.rand(2, 3, 12))"
SUBJECTS = {
    "lstm-wavefront": Subject(
        f"self.f = nn.LSTM(6, 12, 2); {_STATE}",
        "self.f(x, (self.h, self.h))[0]",
        "4, 3, 6",
        {"CLUSTER": 2, "TILES": 1, "INPUTS": "fused"},
    ),
    "gru-both-ways": Subject(
        f"self.f = nn.GRU(6, 12, bidirectional=True); {_STATE}", "self.f(x, self.h)[0]", "4, 3, 6", {"CLUSTER": 1}
    ),
}
MUTANTS = (
    Mutant(
        "A step does not wait for the state",
        "lstm-wavefront",
        "if (CLUSTER > 1 && step) shared.landed[now].wait(",
        "(void)(",
    ),
    Mutant("The state is sent before it is whole", "lstm-wavefront", "__syncthreads();  // the block's", "//"),
    Mutant("The reset gate is left out", "gru-both-ways", "fmaf(sigmoid(input[0] + hidden[0]),", "fmaf(0.5f,"),
    Mutant("Both directions start from one state", "gru-both-ways", "states = task.index() *", "states = task.layer *"),
)
