"""The options that commands share, and reading their values."""

import ast
import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from autotune.errors import InputError
from autotune.options import SAMPLERS, Options

# Each is named after a field of `Options` or its negation, or else after an argument of the API's functions.
FLAGS: dict[str, Any] = {
    "study": Annotated[
        Path | None, Option(help="The study's file, or its name in --storage.", show_default="studies/<problem>.db")
    ],
    "settings": Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Replaces a constant of the problem. Repeatable.")
    ],
    "as_json": Annotated[bool, Option("--json", help="One JSON object on stdout, and all else on stderr.")],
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
    "gate": Annotated[
        str, Option(help="evaluator: within KernelBench's tolerance of eager. accuracy: about as exact as eager is.")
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
CUSTOM_CODE = ("template", "submission", "knobs")
RULES = ("no_library", "no_split")
SEARCHING = ("sampler", "cold", "known", "jobs", "ray", "build_timeout", "trial_timeout")
CONDITIONS = ("settings", "mode", "tf32", "dtype", "vary", "gate", "device", "seed")


def default_of(flag: str) -> object:
    return False if flag.startswith(("no_", "as_")) else getattr(Options, flag, None)


def shared_arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags as the API's functions take them: `options`, `settings`, and `study` if it is among them."""
    chosen = {flag: given for flag, given in flags.items() if flag not in (*RULES, "study", "settings")}
    chosen |= {flag.removeprefix("no_"): not flags[flag] for flag in RULES if flag in flags}
    chosen["knobs"] = dict(map(_parse_knob, flags.get("knobs") or []))
    chosen["vary"] = dict(map(_parse_range, flags.get("vary") or []))
    shared = {"options": Options(**chosen), "settings": dict(map(_parse_setting, flags.get("settings") or []))}
    return shared | {"study": flags["study"]} if "study" in flags else shared


def _parse_setting(setting: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in setting.partition("="))
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        literals = "Its value is a Python literal: 16, 0.5, (3, 3), True or \"'same'\"."
        raise InputError(f"Cannot read --set {setting}. {literals if equals else 'Write NAME=VALUE.'}") from None


def _parse_range(text: str) -> tuple[str, tuple[int, int]]:
    if not (found := re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*:\s*([0-9]{1,18})\s*", text)):
        raise InputError(f"Cannot read --vary {text}. Write NAME=LOW:HIGH, as in length=16:4096.")
    return found[1], (int(found[2]), int(found[3]))


def _parse_knob(knob: str) -> tuple[str, list[int | float | str]]:
    name, _, text = (part.strip() for part in knob.partition("="))
    values = list(dict.fromkeys(_knob_value(word.strip()) for word in text.split(",") if word.strip()))
    if not name.isidentifier() or not values:
        raise InputError(f"Cannot read --knob {knob}. Write NAME=VALUE,VALUE, as in OC_TILE=8,16.")
    return name, values


def _knob_value(word: str) -> int | float | str:
    for number in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(value := number(word)):
                return value
    return word
