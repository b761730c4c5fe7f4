"""Reading a user's template: a TOML head inside a Jinja comment, and then CUDA."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.frontend.problem.source import read_text
from autotune.fusion.space import Knob

_HEAD = re.compile(r"\A(?:\s*//.*\n)*\s*\{#(?P<toml>(?s:.*?))#\}[ \t]*\n?")
_KEYS = {"replaces": list, "constraints": list, "workspace": str | int, "knobs": dict, "launch": list}
_LAUNCH_KEYS = {
    "kernel": str,
    "grid": str | int | list,
    "block": str | int | list,
    "shared": str | int,
    "arguments": list,
}


@dataclass(frozen=True)
class Template:
    path: Path
    head: str  # with all that precedes it, so that its lines are the file's
    body: str
    declared: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Template":
        text = read_text(path)
        if "\0" in text:
            raise InputError(f"{path} holds a NUL character, so it is not text.")
        head = _HEAD.match(text)
        if head is None:
            raise InputError(f"{path}:1: a template begins with its declarations in {{# ... #}}. See `autotune new`.")
        try:
            declared = tomllib.loads("\n" * text.count("\n", 0, head.start("toml")) + head["toml"])
        except tomllib.TOMLDecodeError as error:
            line = re.search(r"at line (\d+)", str(error))
            where = line[1] if line else text.count("\n", 0, head.end("toml")) + 1
            raise InputError(f"{path}:{where}: the head is not valid TOML: {str(error).partition(' (at')[0]}") from None
        template = cls(path, head[0], text[head.end() :].rstrip() + "\n", declared)
        template._check()
        return template

    @property
    def first_body_line(self) -> int:
        return self.head.count("\n") + 1

    @property
    def knobs(self) -> tuple[Knob, ...]:
        """The knobs, each with its first value as the default."""
        return tuple(
            Knob(
                name, tuple(sorted(set(values)) if not isinstance(values[0], str) else dict.fromkeys(values)), values[0]
            )
            for name, values in self.declared["knobs"].items()
        )

    def line_of(self, text: object) -> int:
        """Where the head first has this string or key."""
        escaped = re.escape(str(text))
        found = re.search(rf"""["']{escaped}["']|^[ \t\[]*{escaped}\b""", self.head, re.MULTILINE)
        return self.head.count("\n", 0, found.start()) + 1 if found else 1

    def mistake(self, about: object, message: str) -> InputError:
        return InputError(f"{self.path}:{self.line_of(about)}: {message}")

    def _check(self) -> None:
        self._check_table(self.declared, _KEYS, ("knobs", "launch"), "the head")
        if not self.declared["knobs"] or not self.declared["launch"]:
            raise self.mistake("knobs", "a template needs at least one knob and one [[launch]].")
        for name, values in self.declared["knobs"].items():
            if name in _KEYS:
                raise self.mistake(name, f"{name} belongs above [knobs]: TOML takes it for a knob here.")
            kinds = {type(value) for value in values} if isinstance(values, list) else set()
            if not name.isidentifier() or not kinds or not (kinds <= {int, float} or kinds in ({str}, {bool})):
                raise self.mistake(name, f"the knob {name} needs a list of numbers, of strings or of booleans.")
        for launch in self.declared["launch"]:
            if not isinstance(launch, dict):
                raise self.mistake("launch", "write each launch as a [[launch]] table.")
            self._check_table(launch, _LAUNCH_KEYS, ("kernel", "grid", "block", "arguments"), "[[launch]]")

    def _check_table(
        self, table: Mapping[str, Any], kinds: Mapping[str, Any], needed: tuple[str, ...], name: str
    ) -> None:
        for key, value in table.items():
            if key not in kinds:
                raise self.mistake(key, f"{name} has no key {key}. It takes: {', '.join(kinds)}.")
            if not isinstance(value, kinds[key]):
                raise self.mistake(key, f"{key} cannot be a {type(value).__name__}.")
        for key in needed:
            if key not in table:
                raise self.mistake(name.strip("[]"), f"{name} lacks {key}.")
