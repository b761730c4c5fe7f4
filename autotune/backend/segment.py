"""What torch.compile calls in place of a graph: a tuned program, from the first call on."""

import importlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import torch
from torch import fx

from autotune.backend import ready
from autotune.backend.settings import Budget
from autotune.errors import NoKernelError
from autotune.frontend.live.plan import LiveGraph
from autotune.frontend.live.segments import Boxed, in_pytorch
from autotune.runtime.live.program import LiveProgram

_TUNING = threading.Lock()  # two searches would disturb each other's timings


class Programs:
    """A call runs the first program whose conditions it meets. With no program, PyTorch has won."""

    def __init__(self, model: str, module: fx.GraphModule, device: torch.device) -> None:
        self._model, self._device, self._in_pytorch = model, device, in_pytorch(module)
        self._programs: list[LiveProgram] = []

    def _run(self, arguments: list[Any]) -> Any:
        unmet = None
        for program in self._programs:
            if unmet := program.unmet(*arguments):
                continue
            if (index := self._device.index) is not None and index != torch._C._cuda_getDevice():
                with torch.cuda.device(index):
                    return program.boxed(arguments)
            return program.boxed(arguments)
        if unmet:
            self._refuse(unmet)
        return self._in_pytorch(arguments)

    def _refuse(self, unmet: str) -> None:
        warnings.warn(f"autotune: this call of {self._model} runs in PyTorch, as it lacks {unmet}.", stacklevel=1)


class Segment(Programs):
    """It is tuned at its first call, because only that has the real values of its operands."""

    def __init__(self, model: str, budget: Budget, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(model, module, device)
        self._budget, self._key = budget, ready.key_of(module, device, budget.settings)
        self._call: Boxed = self._first_call
        if found := ready.find(self._key, budget.settings.study):
            self._use(found)
            return
        try:  # while Dynamo is compiling, so that it guards whatever the passes assume of the sizes
            self._live = LiveGraph.of(model, module, device)
        except Exception as error:  # a pass's too: the model still has to run
            self._leave_to_pytorch(str(error) if type(error) is RuntimeError else repr(error))

    def __call__(self, arguments: list[Any]) -> Any:
        return self._call(arguments)

    def _first_call(self, arguments: list[Any]) -> Any:
        can_tune = all(size > 0 for size in arguments if isinstance(size, int))
        if not can_tune or (self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return self._in_pytorch(arguments)
        with _TUNING:
            if self._call == self._first_call:
                try:
                    self._use(import_tuning().tune(self._live, arguments, self._budget, self._key))
                except NoKernelError as error:
                    self._leave_to_pytorch(str(error))
        return self._call(arguments)

    def _use(self, found: ready.Ready) -> None:
        if found.text is not None:
            self._programs = [LiveProgram.load(found.text, found.libraries, self._device, replayed=found.replayed)]
        self._call = self._run

    def _leave_to_pytorch(self, reason: str) -> None:
        warnings.warn(f"autotune: a graph of {self._model} stays in PyTorch. {reason}", stacklevel=1)
        self._call = self._in_pytorch


def import_tuning() -> ModuleType:
    """It is slow to import. Optuna then keeps tracebacks for good, which must not reach the caller's tensors."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(importlib.import_module, "autotune.backend.tuning").result()
