"""Where eager's time goes: each part by itself, on the values that the model hands it."""

from collections.abc import Sequence
from typing import Any

import torch

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.arithmetic import Probe
from autotune.measure.bench import define
from autotune.measure.interception import Interception
from autotune.measure.series import works_of
from autotune.measure.stage_check import scratch
from autotune.measure.timing import Timer
from autotune.measure.tour import Tour


def profile(
    tour: Tour, model: torch.nn.Module, inputs: Sequence[Any], timer: Timer, in_series: bool = False
) -> dict[str, tuple[float, float]]:
    """Eager's time and the floor of each part, by its name. On the host the floor is 0."""
    times = {}

    def time(position: int, *operands: Any) -> None:
        visit, probe = tour.visits[position], Probe(only_counts=True)
        eager, updated = define(visit.reference.code)["reference"], visit.reference.updated
        with Interception(probe.run):
            written = _bytes(eager(*scratch(operands, updated)))
        ms, floor_ms = timer.glance(*works_of([eager], scratch(operands, updated), updated, in_series)), 0.0
        if timer.device.type == "cuda":
            # A look-up reads only some of its table, which shows in a floor above eager's time.
            floors = (
                timer.floor(moved, probe.bfloat16_operations)[0] for moved in (written + _bytes(operands), written)
            )
            floor_ms = next((each for each in floors if each <= ms), 0.0)
        times[visit.name] = ms, floor_ms

    define(tour.code)["run"](time, model, *inputs)
    return times


def _bytes(values: Any) -> int:
    dense = (tensor for tensor in tensors_in(values) if tensor.layout == torch.strided)
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in dense)
