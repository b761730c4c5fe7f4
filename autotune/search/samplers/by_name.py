"""The samplers by name."""

from autotune.search.samplers.base import GridSampler, RandomSampler, SpaceSampler
from autotune.search.samplers.gp import GPSampler
from autotune.search.samplers.tpe import TPESampler
from autotune.search.store.records import require_sampler

KINDS: dict[str, type[SpaceSampler]] = {
    "gp": GPSampler,
    "tpe": TPESampler,
    "random": RandomSampler,
    "grid": GridSampler,
}


def sampler_named(name: str) -> type[SpaceSampler]:
    require_sampler(name)
    return KINDS[name]
