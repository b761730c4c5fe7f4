"""The options that commands share, and reading their values."""

import ast
import math
import re
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from autotune.errors import InputError
from autotune.rig import Options
from autotune.study.records import SAMPLERS

ProblemFile = Annotated[
    Path, Argument(metavar="PROBLEM", help="A file with Model, get_inputs() and get_init_inputs().")
]
Study = Annotated[Path | None, Option(help="The study file.", show_default="studies/<problem>.db")]
Device = Annotated[
    str | None, Option(help="cuda, cuda:N, or cpu to run the kernels on the host.", show_default="a GPU if any")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the sampler, the weights and the inputs.")]
AsJson = Annotated[bool, Option("--json", help="One JSON object on stdout, and all else on stderr.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Replaces a constant of the problem. Repeatable.")
]
NoLibrary = Annotated[bool, Option("--no-library", help="Never leave a stage or an operation to PyTorch.")]
NoSplit = Annotated[bool, Option("--no-split", help="Leave out split bfloat16 products.")]
Tf32 = Annotated[bool, Option("--tf32", help="Let matrix products use TF32, in the reference and in kernels.")]
Dtype = Annotated[str | None, Option(help="Casts weights and inputs to float16, bfloat16 or float32.")]
Vary = Annotated[
    list[str] | None,
    Option(metavar="NAME=LOW:HIGH", help="Makes a constant a run-time size. Repeatable."),
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Build and measure on this Ray cluster.")]
Storage = Annotated[str | None, Option(metavar="URL", help="Keep studies in this database, and not in files.")]
TrialTimeout = Annotated[float, Option(min=0.1, max=3600, help="Seconds after which a trial counts as hung.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Template = Annotated[Path | None, Option(help="A template of your own, in place of the built-in ones.")]
Submission = Annotated[Path | None, Option(help="A ModelNew file whose constants --knob names.")]
Knobs = Annotated[list[str] | None, Option("--knob", metavar="NAME=A,B", help="The values of a knob. Repeatable.")]
Sampler = Annotated[str, Option(help=f"One of {', '.join(SAMPLERS)}.")]
Mode = Annotated[str, Option(help="train, as KernelBench runs a model, or eval for inference.")]
Jobs = Annotated[int | None, Option(min=1, max=256, help="Builds at a time.", show_default="one a core")]
BuildTimeout = Annotated[float, Option(min=0.1, max=86400, help="Seconds after which a build counts as hung.")]
Timeout = Annotated[float | None, Option(min=0, max=1e9, help="Seconds after which no more trials start.")]
Cold = Annotated[bool, Option("--cold", help="Ignore the table of best known configurations.")]
Known = Annotated[Path | None, Option(help="A table of best known configurations, in place of the built-in one.")]
Record = Annotated[Path | None, Option(help="Add a GPU's winners to this table of best known configurations.")]


def options_of(context: Context) -> Options:
    """From those of a command's parameters that are named after a field, or after its negation."""
    given = context.params
    chosen = {field.name: given[field.name] for field in fields(Options) if given.get(field.name) is not None}
    chosen |= {name: not given[f"no_{name}"] for name in ("library", "split") if f"no_{name}" in given}
    chosen |= {name: Path(chosen[name]) for name in ("template", "submission", "known") if name in chosen}
    chosen["knobs"] = _parse_knobs(given.get("knobs"))
    chosen["vary"] = dict(map(_parse_range, given.get("vary") or []))
    return Options(**chosen)


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    parsed = {}
    for setting in settings or []:
        name, equals, text = (part.strip() for part in setting.partition("="))
        try:
            parsed[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            advice = (
                "Its value is a Python literal: 16, 0.5, (3, 3), True or \"'same'\"." if equals else "Write NAME=VALUE."
            )
            raise InputError(f"Cannot read --set {setting}. {advice}") from None
    return parsed


def _parse_range(text: str) -> tuple[str, tuple[int, int]]:
    if not (found := re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*:\s*([0-9]{1,18})\s*", text)):
        raise InputError(f"Cannot read --vary {text}. Write NAME=LOW:HIGH, as in length=16:4096.")
    return found[1], (int(found[2]), int(found[3]))


def _parse_knobs(knobs: list[str] | None) -> dict[str, list[int | float | str]]:
    parsed = {}
    for knob in knobs or []:
        name, _, text = (part.strip() for part in knob.partition("="))
        values = list(dict.fromkeys(_knob_value(word.strip()) for word in text.split(",") if word.strip()))
        if not name.isidentifier() or not values:
            raise InputError(f"Cannot read --knob {knob}. Write NAME=VALUE,VALUE, as in OC_TILE=8,16.")
        parsed[name] = values
    return parsed


def _knob_value(word: str) -> int | float | str:
    for number in (int, float):
        try:
            if math.isfinite(value := number(word)):
                return value
        except (ValueError, OverflowError):
            continue
    return word
