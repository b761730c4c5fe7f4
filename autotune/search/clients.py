"""The device workers on which one model is measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from autotune.measure.client import WorkerClient
from autotune.measure.results import Setup
from autotune.options import Options
from autotune.workers.device_pool import DeviceWorker
from autotune.workers.remote import NodeLostError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Clients:
    """Gives a client for each of the workers, which sets it up for the model."""

    workers: Sequence[DeviceWorker]
    setup: Setup
    options: Options

    def of(self, worker: DeviceWorker) -> WorkerClient:
        setup, options = replace(self.setup, device=worker.device.spec), self.options
        return WorkerClient(worker.process, setup, timeout=options.trial_timeout, build_timeout=options.build_timeout)

    @property
    def first(self) -> WorkerClient:
        """The client for all but trials: the same worker's, until its node is lost."""
        return self.of(next((each for each in self.workers if not each.is_lost), self.workers[0]))

    def on_one_device(self, work: Callable[[WorkerClient], Result]) -> Result:
        """Runs work whose timings must all be of one device. Where its node is lost, it starts again on the next."""
        while True:
            try:
                return work(self.first)
            except NodeLostError:
                if all(worker.is_lost for worker in self.workers):
                    raise
