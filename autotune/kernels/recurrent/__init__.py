"""`nn.LSTM`, `nn.GRU` and `nn.RNN`: all layers and directions of one call."""

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import Stage, StageBuilder
from autotune.ir.graph import Op, Value
from autotune.ir.pointwise import FLOATS
from autotune.kernels.recurrent import knobs

CELLS = {
    "aten.lstm.input": "Lstm",
    "aten.gru.input": "Gru",
    "aten.rnn_tanh.input": "Elman<true>",
    "aten.rnn_relu.input": "Elman<false>",
}
MOST_LAYERS = 32  # their pointers are a launch's parameters


def match(op: Op, around: Neighbourhood) -> Stage | None:
    if op.function not in CELLS:
        return None
    given = op.arguments
    x, weights, layers = given["input"], given["params"], given["num_layers"]
    states: list[Value] = given["hx"] if isinstance(given["hx"], list) else [given["hx"]]
    directions, each = 1 + given["bidirectional"], 2 + 2 * given["has_biases"]
    has_projections = len(weights) != layers * directions * each or states[0].shape != states[-1].shape
    drops_out = given["train"] and given["dropout"] and layers > 1
    if has_projections or drops_out or layers > MOST_LAYERS or None in around.users(op.result):
        return None
    if x.dtype not in FLOATS or any(value.dtype != x.dtype for value in op.operands):
        return None
    _, *picks = around.inseparable(op)
    used = {pick.arguments["1"]: pick.result for pick in picks if around.users(pick.result)}
    if not used or len({pick.arguments["1"] for pick in picks}) < len(picks):
        return None

    stage, operands = StageBuilder("recurrent", around.graph), dict(zip(("x", "h0", "c0"), (x, *states), strict=False))
    names = ("input_weights", "hidden_weights", "input_bias", "hidden_bias")[:each]
    layer_fields = [[f"{name}{at}" for name in names] for at in range(layers * directions)]
    for name, value in (*operands.items(), *zip(sum(layer_fields, []), weights, strict=True)):
        stage.tensor(name, value)
    results = {("out", "hn", "cn")[index]: f"out{at or ''}" for at, index in enumerate(used)}
    steps, batch = x.shape[1::-1] if given["batch_first"] else x.shape[:2]
    parameters = {
        "cell": CELLS[op.function],
        "features": weights[0].shape[1],
        "hidden": weights[1].shape[1],
        "layers": layers,
        "directions": directions,
        "batch_first": given["batch_first"],
        "steps": stage.size(steps),
        "batch": stage.size(batch),
        "largest_batch": around.graph.largest(batch),
        "layer_fields": layer_fields,
        "tensor_fields": {name: name for name in operands} | results,
    }
    return stage.finish([op, *picks], parameters, outputs=list(used.values()), layer=weights[1].shape)


FAMILY = Family(match, knobs.space, rank=2, variables=knobs.variables, launches=knobs.launches)
