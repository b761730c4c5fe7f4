"""`nn.LSTM`, `nn.GRU` and `nn.RNN` with all their layers and directions, and loops over a cell."""

from autotune.fusion.family import Family
from autotune.fusion.neighbourhood import Neighbourhood
from autotune.fusion.stage import PRODUCTS, Stage, StageBuilder
from autotune.ir.graph import Op, values_in
from autotune.ir.pointwise import FLOATS
from autotune.kernels.recurrent import knobs
from autotune.kernels.recurrent.layers import CELLS, GATES, whole_layers
from autotune.kernels.recurrent.loops import rolled_up

MOST_LAYERS = 32  # their pointers are a launch's parameters
_WEIGHTS = ("input", "hidden", "input_bias", "hidden_bias")  # as Problem::Weights names them


class _Rolled(Stage):
    @property
    def op_names(self) -> list[str]:
        """Those of one step: reports would list hundreds."""
        return list(dict.fromkeys(super().op_names))


def match(op: Op, around: Neighbourhood) -> Stage | None:
    found = whole_layers(op, around) or rolled_up(op, around)
    if not (found and found.results and found.is_consistent and found.layers <= MOST_LAYERS):
        return None
    x, tensors = found.x, values_in([found.states, found.weights])
    if x.dtype not in FLOATS or any(value.dtype != x.dtype for value in tensors):
        return None

    stage, fields = StageBuilder("recurrent", around.graph), {}
    features, hidden = x.shape[2], around.graph.largest(found.states[0].shape[-1])
    for name, state in zip(("x", "h0", "c0"), (x, *found.states), strict=False):
        stage.tensor(name, state)
        fields[name] = name
    for at, weights in enumerate(found.weights):
        for name, value in zip(_WEIGHTS, weights, strict=True):
            if value:
                stage.tensor(f"{name}{at}", value)
                fields[f"weights[{at}].{name}"] = f"{name}{at}"
    if found.joined == "input":
        fields["weights[0].hidden"] += " + FEATURES"
    if found.joined == "hidden":
        fields["weights[0].input"] += " + HIDDEN"
    steps, batch = x.shape[1::-1] if found.batch_first else x.shape[:2]
    parameters = {
        "cell": CELLS[found.kind],
        "features": features,
        "hidden": hidden,
        "layers": found.layers,
        "directions": found.directions,
        "batch_first": found.batch_first,
        "is_joined": bool(found.joined),
        "steps": stage.size(steps),
        "batch": stage.size(batch),
        "largest_batch": around.graph.largest(batch),
        "pointers": fields | {name: f"out{at or ''}" for at, name in enumerate(found.results)},
    }
    # A whole layer rounds as cuDNN does, and a loop as any matrix product.
    layer = (GATES[found.kind] * hidden, hidden) if op.name in CELLS else PRODUCTS
    return _Rolled(**vars(stage.finish(found.ops, parameters, outputs=list(found.results.values()), layer=layer)))


FAMILY = Family(match, knobs.space, rank=2, variables=knobs.variables, launches=knobs.launches)
