"""A model's builds, in a pool that it may share with other models."""

import contextlib
import functools
from collections.abc import Iterable

from autotune.measure.build.pool import BUILDS_PER_PROCESS, BuildPool, Job
from autotune.measure.build.result import Build
from autotune.options import Options
from autotune.workers.device_pool import DevicePool

REMEMBERED = 64  # of a model's latest builds; for an older one, a builder has to look in the cache


class Builds:
    """One model's builds. `start` gives a job's future, and the same one for a job that it has seen."""

    def __init__(self, pool: BuildPool, priority: int = 0) -> None:
        self.jobs = pool.jobs
        self.start = functools.lru_cache(REMEMBERED)(functools.partial(pool.submit, priority))

    def all(self, jobs: Iterable[Job]) -> list[Build]:
        return [future.result() for future in list(map(self.start, jobs))]


def open_builders(device_pool: DevicePool, options: Options) -> contextlib.AbstractContextManager[BuildPool]:
    """Starts the builders. Leaving the block ends them, and whatever they are still building."""
    limit = 1 if options.submission else BUILDS_PER_PROCESS  # a process can import an extension's name only once
    return contextlib.closing(BuildPool(device_pool.builders, timeout=options.build_timeout, builds_per_process=limit))
