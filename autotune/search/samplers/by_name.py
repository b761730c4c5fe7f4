"""The samplers by name."""

from autotune.search.samplers.base import GridSampler, RandomSampler, SpaceSampler
from autotune.search.samplers.gp import GPSampler
from autotune.search.samplers.tpe import TPESampler

SAMPLER_CLASSES: dict[str, type[SpaceSampler]] = {
    "gp": GPSampler,
    "tpe": TPESampler,
    "random": RandomSampler,
    "grid": GridSampler,
}
