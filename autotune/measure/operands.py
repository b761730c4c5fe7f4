"""The operands of all distinct stages of a model, kept from one pass of the reference, and their benches."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.arithmetic import Arithmetic, as_declared
from autotune.measure.bench import Bench, RangeBench, define
from autotune.measure.gate.compare import checksum
from autotune.measure.results import EVALUATOR
from autotune.measure.stage_reference import ReferencePass

HOST = torch.device("cpu")


def room_on(device: torch.device) -> float:
    """The bytes that may be held for stages that are not on the bench: a quarter of what others leave of a GPU."""
    if device.type != "cuda":
        return math.inf
    return (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 4


class OperandStore:
    """Holds operands on the device as far as `room` goes, and the rest on the host until their bench needs them."""

    def __init__(
        self, source: ReferencePass, device: torch.device, room: float, gate: str = EVALUATOR, in_series: bool = False
    ) -> None:
        self._how = gate, in_series
        self._source, self._device, self._room, self._held_bytes = source, device, room, 0
        self._operands: dict[str, dict[str, _Operands]] = {key: {} for key in source.stages}  # and then by sizes
        self._arithmetic: dict[str, Arithmetic] = {}  # by sizes
        self._benches: dict[str, RangeBench] = {}

    def gather(self, model: torch.nn.Module, inputs: Sequence[Any], sizes: str, arithmetic: Arithmetic) -> None:
        """Runs the pass. `sizes` names a point of a range, and `arithmetic` replaces the reference's own."""
        self._arithmetic[sizes], keys = arithmetic, iter(self._source.stages)

        def run_stage(*operands: Any) -> Any:
            self._keep(key := next(keys), sizes, operands, may_change=True)
            outputs = define(self._source.stages[key].code)["reference"](*operands)
            return outputs if len(outputs) > 1 else outputs[0]

        with as_declared(arithmetic):
            last = define(self._source.code)["run"](run_stage, model, *inputs)
        self._keep(next(keys), sizes, last, may_change=False)

    def bench(self, key: str) -> RangeBench | None:
        """The bench of the stage with that key. None where its operands are missing, or a kernel has spoiled them."""
        if key in self._operands and key not in self._benches:
            if self._device.type == "cuda" and torch.cuda.memory_allocated() > self._room:
                self._benches.clear()
            benches = {}
            for sizes, kept in self._operands[key].items():
                if (operands := kept.on_device()) is None:
                    return None
                with as_declared(self._arithmetic[sizes]):
                    benches[sizes] = Bench(self._source.stages[key], operands, self._device, *self._how)
            self._benches[key] = RangeBench(benches)
        return self._benches.get(key)

    def _keep(self, key: str, sizes: str, operands: Sequence[Any], *, may_change: bool) -> None:
        size = sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors_in(operands)})
        is_alone = len(self._operands) == 1  # then its bench is made at once, and stays
        fits = is_alone or self._held_bytes + size <= self._room
        self._held_bytes += size * fits
        self._operands[key][sizes] = _Operands(operands, copy=may_change, on_host=not fits, watch=not is_alone)


class _Operands:
    """One stage's operands while they wait. With `watch`, it notices a wild write by another stage's kernel."""

    def __init__(self, values: Sequence[Any], *, copy: bool, on_host: bool, watch: bool) -> None:
        self._values, self._on_host = tree_map_only(torch.Tensor, torch.Tensor.detach, list(values)), on_host
        self._devices = [tensor.device for tensor in tensors_in(values)]  # a 0-d tensor may be the host's
        self._checksum = checksum(self._values) if watch else None
        if copy or on_host:
            self._values = _copied(self._values, [HOST if on_host else device for device in self._devices])

    def on_device(self) -> list[Any] | None:
        values: list[Any] = _copied(self._values, self._devices) if self._on_host else self._values
        return values if self._checksum is None or self._checksum == checksum(values) else None


def _copied(values: Any, devices: Sequence[torch.device]) -> Any:
    """The tensors on those devices, with their strides, alignment and shared memory: a stage's time depends on all."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    remaining = iter(devices)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        tensor, device = tensor.resolve_conj().resolve_neg(), next(remaining)
        if (storage := tensor.untyped_storage()) not in storages:
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            storages[storage] = whole.to(device, copy=True).untyped_storage()
        empty = tensor.new_empty(0, device=device)
        return empty.set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    return tree_map_only(torch.Tensor, copy, values)
