"""Configurations as arrays, for a model to learn from."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.fusion.space import Config, KnobValue, Space

Codes = NDArray[np.int32]  # a row a configuration, a column a knob: the value's index, or -1 with no such knob
Floats = NDArray[np.float64]

ORDER_WEIGHT, BINARY_WEIGHT, OTHER_WEIGHT = 1.0, 0.4, 0.1
MAX_ONE_HOT = 64  # values


class Encoding:
    """A space's features. Each knob gives a few groups, and `priors` holds each group's likeliest weight."""

    def __init__(self, space: Space) -> None:
        names = dict.fromkeys(knob.name for variant in space.variants for knob in variant.knobs)
        self.values = {name: ordered(space.values(name)) for name in names}
        self._indices = {name: {value: i for i, value in enumerate(values)} for name, values in self.values.items()}
        self._tables: list[Floats] = []
        priors: list[float] = []
        widths: list[int] = []
        for name, values in self.values.items():
            is_optional = not all(any(knob.name == name for knob in variant.knobs) for variant in space.variants)
            groups = _groups(values, is_optional)
            self._tables.append(np.hstack([np.empty((len(values) + 1, 0)), *(table for _, table in groups)]))
            priors += [prior for prior, _ in groups]
            widths += [table.shape[1] for _, table in groups]
        self.priors = np.array(priors)
        self.group_of = np.repeat(np.arange(len(widths)), widths)

    def encode(self, configs: Iterable[Config]) -> Codes:
        columns = self._indices.items()
        flat = (indices[config[name]] if name in config else -1 for config in configs for name, indices in columns)
        return np.fromiter(flat, np.int32).reshape(-1, len(columns))

    def decode(self, code: Codes) -> Config:
        return {name: values[i] for (name, values), i in zip(self.values.items(), code.tolist(), strict=True) if i >= 0}

    def features(self, codes: Codes) -> Floats:
        return np.hstack([table[column] for table, column in zip(self._tables, codes.T, strict=True)])


def ordered(values: Iterable[KnobValue]) -> list[KnobValue]:
    """The values in order: numbers by size, then words as they came."""
    return sorted(values, key=lambda value: (1, 0) if isinstance(value, str) else (0, value))


def _groups(values: Sequence[KnobValue], is_optional: bool) -> list[tuple[float, Floats]]:
    """Tables with a row a value, and a last row for a variant that lacks the knob."""
    count, groups = len(values), []
    has_numbers = not all(isinstance(value, str) for value in values)
    order = np.append(np.linspace(0, 1, count), 0.5)[:, None]
    if count == 2:
        groups.append((BINARY_WEIGHT, order))
    elif count > 2 and (has_numbers or count > MAX_ONE_HOT):
        groups.append((ORDER_WEIGHT, order))
    if 2 < count <= MAX_ONE_HOT:
        # Two values are then one apart. Words have no order, so this is all that tells them apart.
        groups.append((OTHER_WEIGHT if has_numbers else BINARY_WEIGHT, np.eye(count + 1, count) * 0.5**0.5))
    is_power = [isinstance(value, int) and value > 0 and value.bit_count() == 1 for value in values]
    if count > 4 and any(is_power) and not all(is_power):
        groups.append((OTHER_WEIGHT, np.array([*is_power, 0.5])[:, None]))
    if is_optional:
        groups.append((OTHER_WEIGHT, np.append(np.zeros(count), 1.0)[:, None]))
    return groups
