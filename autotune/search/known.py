"""The table of best known configurations, and where it makes a search start."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError
from autotune.fusion.space import Config, Knob, KnobValue, Space, Variant
from autotune.fusion.stage import Stage
from autotune.ir.graph import Graph
from autotune.ir.pointwise import FLOATS, element_bytes
from autotune.kernels.families import TEMPLATES
from autotune.options import Options
from autotune.search.samplers.space_csv import decimal_mark, role_of, text_of, time_of, to_cell, value_of
from autotune.search.sheet import read_sheet
from autotune.search.store.migration import family_name
from autotune.search.store.records import Run

SHIPPED = TEMPLATES.parent / "studies" / "best_known.csv"
COLUMNS = ("gpu", "template", "ops", "shapes", "config", "time_ms", "version", "dtype")
NEAREST = 3  # entries that a search tries
MOST_RESET = 2  # knobs of an entry that may go back to their default, to make it allowed
# Distances, in doublings of one size.
OTHER_GPU, OTHER_OPS, MISSING_SIZE = 2.0, 4.0, 1.0

Shape = tuple[int, ...]


@dataclass(frozen=True, order=True)
class Workload:
    """What a stage does, as far as it decides which configuration is fast."""

    template: str
    ops: tuple[str, ...]
    shapes: tuple[Shape, ...]  # of its inputs
    dtype: str = "float32"  # of its main tensor

    @classmethod
    def of(cls, stage: Stage, graph: Graph) -> "Workload":
        shapes = tuple(tuple(map(graph.largest, value.shape)) or (1,) for value in stage.inputs.values())
        return cls(stage.template, tuple(stage.op_names), shapes, stage.dtype)

    def is_akin(self, other: "Workload") -> bool:
        """Whether the two can share configurations. Tiles go by bytes, so the two half-precision types can."""
        return self.template == other.template and element_bytes(self.dtype) == element_bytes(other.dtype)

    def distance(self, other: "Workload") -> float:
        ours, theirs = set(self.ops), set(other.ops)
        pairs = itertools.zip_longest(self.shapes, other.shapes, fillvalue=())
        unshared = len(ours ^ theirs) / max(1, len(ours | theirs))
        # The first input is the one that streams through a kernel.
        return OTHER_OPS * unshared + sum(_doublings(*pair) / rank for rank, pair in enumerate(pairs, 1))


@dataclass(frozen=True)
class Entry:
    gpu: str
    workload: Workload
    config: Config
    ms: float
    version: str  # of the template's CUDA: times of two versions do not compare

    def cells(self) -> dict[str, str]:
        work = self.workload
        shapes = " ".join("x".join(map(str, shape)) for shape in work.shapes)
        config = " ".join(f"{knob}={value}" for knob, value in self.config.items())
        texts = (self.gpu, work.template, " ".join(work.ops), shapes, config)
        return dict(
            zip(COLUMNS, (*map(to_cell, texts), f"{self.ms:g}", to_cell(self.version), work.dtype), strict=True)
        )

    @classmethod
    def of_cells(cls, cells: Mapping[str, str], mark: str = ".") -> "Entry":
        """Reads a row of the table, or raises ValueError. `mark` is the time's decimal mark."""
        gpu, template, ops, shapes, config, _, version = (text_of(cells[column]) for column in COLUMNS[:-1])
        dtype = text_of(cells.get("dtype", "")) or "float32"  # the column may be left out
        if dtype not in FLOATS:
            raise ValueError(f"the dtype is {dtype!r}, and should be one of {', '.join(sorted(FLOATS))}")
        if not re.fullmatch(r"(\d{1,19}(x\d{1,19})*(\s+|$))*", shapes, re.ASCII):
            raise ValueError(f"the shapes are {shapes!r}, and should read like 128x64 64")
        if not re.fullmatch(r"(\w+=[^\s=]+(\s+|$))+", config):
            raise ValueError(f"the config is {config!r}, and should read like THREADS=256 VEC=4")
        if not (gpu and template and (ms := time_of(cells["time_ms"], mark))):
            raise ValueError("it needs a gpu, a template and a time")
        sizes = tuple(tuple(map(int, shape.split("x"))) for shape in shapes.split())
        knobs = {knob: value_of(value, ".") for knob, value in (word.split("=") for word in config.split())}
        return cls(gpu, Workload(family_name(template), tuple(ops.split()), sizes, dtype), knobs, ms, version)


def table_of(options: Options) -> list[Entry]:
    return [] if options.cold else read_table(options.known)


def read_table(path: Path | None = None) -> list[Entry]:
    """Reads a table: by default the one that ships, which a copy of the package may do without."""
    if path is None:
        return read_table(SHIPPED) if SHIPPED.exists() else []
    separator, rows = read_sheet(Path(path), lambda cell: role_of(cell) == "config") or ("", [(1, [])])
    (line, header), *rows = rows
    columns = {role_of(cell): at for at, cell in enumerate(header) if cell.strip()}
    entries = []
    try:
        roles = [role_of(cell) for cell in header if cell.strip()]
        if sorted([*roles, *{"dtype"}.difference(roles)]) != sorted(COLUMNS):
            raise ValueError(f"a table of best known configurations has the columns {', '.join(COLUMNS)}")
        times = [cells[columns["time_ms"]].strip() for _, cells in rows if len(cells) > columns["time_ms"]]
        mark = decimal_mark(times, separator)
        for line, cells in rows:  # noqa: B007 (the message below names it)
            if len(cells) <= max(columns.values()) or any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            entries.append(Entry.of_cells({column: cells[at] for column, at in columns.items()}, mark))
    except ValueError as error:
        raise InputError(f"{path}, line {line}: {error}.") from None
    return entries


def to_csv(entries: Iterable[Entry]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(entry.cells() for entry in entries)
    return text.getvalue()


def entries_of(run: Run, workloads: Mapping[str, Workload]) -> list[Entry]:
    """The entries for the kernels of a GPU's winner. Times on the host say nothing, so it gives none."""
    if not run.on_gpu or run.winner is None:
        return []
    retimed_ms = {stage.name: stage.ms for stage in run.winner.stages}
    gpu, versions = run.conditions["device"], run.conditions["templates"]
    return [
        Entry(gpu, work, trial.config, float(f"{ms:.4g}"), versions[work.template])
        for trial in run.winning_trials()
        if (work := workloads.get(trial.stage)) and (ms := retimed_ms[trial.stage])
    ]


def merged(old: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
    """One entry for each GPU and workload: the faster, or the newer where the template has changed."""
    best: dict[tuple[Workload, str], Entry] = {}
    for entry in (*old, *new):
        present = best.get(key := (entry.workload, entry.gpu))
        if present is None or present.version != entry.version or entry.ms < present.ms:
            best[key] = entry
    return [best[key] for key in sorted(best)]


def starts(table: Sequence[Entry], gpu: str, workload: Workload, space: Space) -> list[Config]:
    """A stage's first trials: an entry for this very workload, the defaults, and then the nearest other entries."""

    def distance(entry: Entry) -> float:
        return workload.distance(entry.workload) + OTHER_GPU * (entry.gpu != gpu)

    defaults = space.defaults()
    configs, found, has_exact = list(defaults), 0, False
    for entry in sorted((entry for entry in table if workload.is_akin(entry.workload)), key=distance):
        config, is_exact = _mapped(entry.config, space, defaults), entry.workload == workload and not has_exact
        if config and (is_exact or config not in configs):
            has_exact |= is_exact
            configs = [config, *(other for other in configs if other != config)] if is_exact else [*configs, config]
            if (found := found + 1) == NEAREST:
                break
    return configs


def carried_over(config: Config, space: Space) -> Config | None:
    """A stored configuration in today's space, where its variant may have another name, and other knobs."""
    if space.takes(config):
        return config
    for variant in sorted(space.variants, key=lambda variant: -likeness(config, variant)):
        if likeness(config, variant) and (defaults := variant.defaults()):
            return _fitted(config, variant, defaults[0]) or defaults[0]
    return None


def likeness(config: Config, variant: Variant) -> float:
    """The share of their knobs that the two have in common, and a little more if the first names the variant."""
    names = {knob.name for knob in variant.knobs}
    is_named = config.get("VARIANT") == variant.knobs[0].default
    return len(names & config.keys()) / len(names | config.keys()) + 0.25 * is_named


def _mapped(known: Config, space: Space, defaults: Sequence[Config]) -> Config | None:
    """An entry's configuration in today's space, which depends on the shape, the options and the template's version."""
    variant = space.variant_of(known)
    default = next((config for config in defaults if space.variant_of(config) is variant), None)
    label = variant.knobs[0]
    if default is None or (len(space.variants) > 1 and known.get(label.name) not in label.values):
        return None
    return _fitted(known, variant, default)


def _fitted(known: Config, variant: Variant, default: Config) -> Config | None:
    """The variant's allowed configuration with the nearest values, if resetting a few knobs gives one."""
    wanted = {knob.name: _nearest_value(knob, known.get(knob.name), default[knob.name]) for knob in variant.knobs}
    if str(default.get("ARITHMETIC")).startswith("tf32"):  # only the reference's own rounding is likely to pass
        wanted["ARITHMETIC"] = default["ARITHMETIC"]
    moved = [name for name in wanted if wanted[name] != default[name]]
    resets = (names for count in range(MOST_RESET + 1) for names in itertools.combinations(moved, count))
    return next(filter(variant.allows, (wanted | {name: default[name] for name in names} for names in resets)), None)


def _nearest_value(knob: Knob, wanted: KnobValue | None, default: KnobValue) -> KnobValue:
    numbers = [value for value in knob.values if not isinstance(value, str)]
    if isinstance(wanted, int | float) and numbers:
        return min(numbers, key=lambda value: abs(value - wanted))
    return wanted if wanted is not None and wanted in knob.values else default


def _doublings(one: Shape, other: Shape) -> float:
    """The distance between two shapes, whose sizes are matched from the innermost."""
    pairs = zip(reversed(one), reversed(other), strict=False)
    return MISSING_SIZE * abs(len(one) - len(other)) + sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in pairs)
