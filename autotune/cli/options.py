"""The options that commands share, and reading their values."""

import ast
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from autotune.errors import InputError
from autotune.options import SAMPLERS, Options

ProblemFile = Annotated[
    Path, Argument(metavar="PROBLEM", help="A file with Model, get_inputs() and get_init_inputs().")
]
Study = Annotated[
    Path | None, Option(help="The study's file, or its name in --storage.", show_default="studies/<problem>.db")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Replaces a constant of the problem. Repeatable.")
]
AsJson = Annotated[bool, Option("--json", help="One JSON object on stdout, and all else on stderr.")]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Timeout = Annotated[float | None, Option(min=0, max=1e9, help="Seconds after which no more trials start.")]
Record = Annotated[Path | None, Option(help="Add a GPU's winners to this table of best known configurations.")]

# The flags that make up `Options`. Each is named after its field, or after the field's negation.
FLAGS: dict[str, Any] = {
    "template": Annotated[Path | None, Option(help="A template of your own, in place of the built-in ones.")],
    "submission": Annotated[Path | None, Option(help="A ModelNew file whose constants --knob names.")],
    "knobs": Annotated[
        list[str] | None, Option("--knob", metavar="NAME=A,B", help="The values of a knob. Repeatable.")
    ],
    "no_library": Annotated[bool, Option("--no-library", help="Never leave a stage or an operation to PyTorch.")],
    "no_split": Annotated[bool, Option("--no-split", help="Leave out split bfloat16 products.")],
    "sampler": Annotated[str, Option(help=f"One of {', '.join(SAMPLERS)}.")],
    "cold": Annotated[bool, Option("--cold", help="Ignore the table of best known configurations.")],
    "known": Annotated[Path | None, Option(help="A table of best known configurations, in place of the built-in one.")],
    "jobs": Annotated[int | None, Option(min=1, max=256, help="Builds at a time.", show_default="one a core")],
    "ray": Annotated[str | None, Option(metavar="ADDRESS", help="Build and measure on this Ray cluster.")],
    "build_timeout": Annotated[float, Option(min=0.1, max=86400, help="Seconds after which a build counts as hung.")],
    "trial_timeout": Annotated[float, Option(min=0.1, max=3600, help="Seconds after which a trial counts as hung.")],
    "mode": Annotated[str, Option(help="train, as KernelBench runs a model, or eval for inference.")],
    "tf32": Annotated[bool, Option("--tf32", help="Let matrix products use TF32, in the reference and in kernels.")],
    "dtype": Annotated[str | None, Option(help="Casts weights and inputs to float16, bfloat16 or float32.")],
    "vary": Annotated[
        list[str] | None, Option(metavar="NAME=LOW:HIGH", help="Makes a constant a run-time size. Repeatable.")
    ],
    "device": Annotated[
        str | None,
        Option(
            help="cuda, cuda:N, several as cuda:0,cuda:1 or all, or cpu to run the kernels on the host.",
            show_default="a GPU if any",
        ),
    ],
    "seed": Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the sampler, the weights and the inputs.")],
    "storage": Annotated[str | None, Option(metavar="URL", help="Keep studies in this database, and not in files.")],
}
OWN_CODE = ("template", "submission", "knobs")
RULES = ("no_library", "no_split")
SEARCHING = ("sampler", "cold", "known", "jobs", "ray", "build_timeout", "trial_timeout")
CONDITIONS = ("mode", "tf32", "dtype", "vary", "device", "seed")


def default_of(flag: str) -> object:
    return False if flag.startswith("no_") else getattr(Options, flag, None)


def options_of(flags: Mapping[str, Any]) -> Options:
    chosen = {flag: given for flag, given in flags.items() if flag not in RULES}
    chosen |= {flag.removeprefix("no_"): not flags[flag] for flag in RULES if flag in flags}
    chosen["knobs"] = _parse_knobs(flags.get("knobs"))
    chosen["vary"] = dict(map(_parse_range, flags.get("vary") or []))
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
