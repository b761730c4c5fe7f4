"""Reading a user's template: a TOML head in a comment, CUDA with or without Jinja, and the headers beside it."""

import copy
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.frontend.custom.cpp import Code, Constants, without_comments
from autotune.frontend.custom.headers import headers_of, read_source
from autotune.fusion.space import Knob, KnobValue

_JINJA_HEAD = re.compile(r"\A(?:\s*//.*\n)*\s*\{#(?P<toml>(?s:.*?))#\}[ \t]*\n?")
_PLAIN_HEAD = re.compile(r"^[ \t]*/\*[ \t]*autotune[ \t]*$(?P<toml>(?s:.*?))\*/[ \t]*\n?", re.MULTILINE)
_OF_A_PASS = {"constraints": list, "workspace": str | int, "knobs": dict, "launch": list}
_KEYS = {"replaces": list, **_OF_A_PASS, "saved": dict, "backward": dict}
_OF_A_KERNEL = {
    "kernel": str,
    "grid": str | int | list,
    "block": str | int | list,
    "shared": str | int,
    "arguments": list,
}
_OF_A_FUNCTION = {"function": str, "arguments": list}
AS_WRITTEN = Knob("VARIANT", ("as_written",), "as_written")  # stands in where a file has no knob


@dataclass(frozen=True)
class Template:
    path: Path
    head: str  # with all that precedes it, so that its lines are the file's
    body: str
    declared: Mapping[str, Any]
    headers: Mapping[str, str] = field(default_factory=dict)  # by their paths from the file's folder
    is_plain: bool = False  # CUDA as nvcc takes it, which Jinja never sees
    is_backward: bool = False  # which of its two passes is meant

    @classmethod
    def read(cls, path: Path, knobs: Mapping[str, Sequence[KnobValue]] | None = None) -> "Template":
        """In a plain file, `knobs` may name constants that the head does not list."""
        text = read_source(path)
        if (head := _JINJA_HEAD.match(text) or _PLAIN_HEAD.search(text)) is None:
            raise InputError(f"{path}:1: {_lack_of_head(text)}")
        try:
            declared = tomllib.loads("\n" * text.count("\n", 0, head.start("toml")) + head["toml"])
        except tomllib.TOMLDecodeError as error:
            line = re.search(r"at line (\d+)", str(error))
            where = line[1] if line else text.count("\n", 0, head.end("toml")) + 1
            raise InputError(f"{path}:{where}: the head is not valid TOML: {str(error).partition(' (at')[0]}") from None
        body, is_plain = text[head.end() :].rstrip() + "\n", head.re is _PLAIN_HEAD
        template = cls(path, text[: head.end()], body, declared, headers_of(path, text), is_plain)
        template._check()
        return template._with_knobs(knobs) if is_plain and knobs else template

    @classmethod
    def of_stored(cls, fields: Mapping[str, Any]) -> "Template":
        return cls(**{**fields, "path": Path(fields["path"])})

    def stored(self) -> dict[str, Any]:
        """As JSON takes it."""
        return asdict(self) | {"path": str(self.path)}

    @property
    def backward(self) -> "Template | None":
        return replace(self, is_backward=True) if "backward" in self.declared else None

    @property
    def table(self) -> Mapping[str, Any]:
        """What the head says of this pass."""
        return self.declared["backward"] if self.is_backward else self.declared  # type: ignore[no-any-return]

    @property
    def tables(self) -> list[Mapping[str, Any]]:
        return [self.declared, *([self.declared["backward"]] if "backward" in self.declared else [])]

    @property
    def opening(self) -> str:
        """The CUDA above the head of a plain file."""
        found = _PLAIN_HEAD.search(self.head) if self.is_plain else None
        return self.head[: found.start()] if found else ""

    @property
    def sources(self) -> tuple[str, ...]:
        """All its CUDA."""
        return self.opening, self.body, *self.headers.values()

    @property
    def first_body_line(self) -> int:
        return self.head.count("\n") + 1

    @property
    def knobs(self) -> tuple[Knob, ...]:
        """The knobs, each with its first value as the default. Those of the other pass have no other."""
        listed = {name: values[:1] for table in self.tables for name, values in table.get("knobs", {}).items()}
        listed |= self.table.get("knobs", self.declared.get("knobs", {}))
        return tuple(
            Knob(
                name, tuple(sorted(set(values)) if not isinstance(values[0], str) else dict.fromkeys(values)), values[0]
            )
            for name, values in listed.items()
        )

    def narrowed(self, given: Mapping[str, Sequence[KnobValue]]) -> "Template":
        """With these values for its knobs, in both passes."""
        known = [knob.name for knob in self.knobs]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"{self.path} has no knob {unknown[0]}. It has: {', '.join(known) or 'none'}.")
        template = replace(self, declared=copy.deepcopy(self.declared))
        for knobs in (table.get("knobs", {}) for table in template.tables):
            knobs |= {it: sorted(given[it], key=lambda value: value != knobs[it][0]) for it in knobs if it in given}
        template._check()
        return template

    def has_text_of(self, other: "Template") -> bool:
        return (self.head, self.body, self.headers) == (other.head, other.body, other.headers)

    def constants(self) -> Constants:
        return Constants("\n".join(self.sources))

    def line_of(self, text: object) -> int:
        """Where the head first has this string or key."""
        escaped, start = re.escape(str(text)), len(self.opening)
        pattern = re.compile(rf"""["']{escaped}["']|^[ \t\[]*{escaped}\b""", re.MULTILINE)
        of_pass = max(start, self.head.find("[backward", start)) if self.is_backward else start
        found = pattern.search(self.head, of_pass) or pattern.search(self.head, start)
        return self.head.count("\n", 0, found.start() if found else start) + 1

    def mistake(self, about: object, message: str) -> InputError:
        return InputError(f"{self.path}:{self.line_of(about)}: {message}")

    def _with_knobs(self, given: Mapping[str, Sequence[KnobValue]]) -> "Template":
        """The value that the file has is tried first."""
        knobs, constants = dict(self.declared.get("knobs", {})), self.constants()
        listed = [knob.name for knob in self.knobs]
        for name in (name for name in given if name not in listed):
            if not name.isidentifier() or not Code("\n".join(self.sources), name).mentions(name):
                known = ", ".join(dict.fromkeys([*listed, *constants.names()])) or "none"
                raise InputError(f"{self.path} has no #define or constant {name} to vary. It has: {known}.")
            own = constants.number(name)
            knobs[name] = sorted(given[name], key=lambda value: value != own)
        template = replace(self, declared={**self.declared, "knobs": knobs})
        template._check()
        return template

    def _check(self) -> None:
        self._check_table(self.declared, _KEYS, ("launch",), "the head")
        self._check_pass()
        for name, expression in self.declared.get("saved", {}).items():
            if not name.isidentifier() or not isinstance(expression, str):
                raise self.mistake(name, f"{name} needs the PyTorch expression that it equals, as a string.")
        if backward := self.backward:
            self._check_table(backward.table, _OF_A_PASS, ("launch",), "[backward]")
            backward._check_pass()

    def _check_pass(self) -> None:
        if not self.table["launch"]:
            raise self.mistake("launch", "a template needs at least one [[launch]].")
        for name, values in self.table.get("knobs", {}).items():
            if name in _KEYS:
                raise self.mistake(name, f"{name} belongs above [knobs]: TOML takes it for a knob here.")
            kinds = {type(value) for value in values} if isinstance(values, list) else set()
            if not name.isidentifier() or not kinds or not (kinds <= {int, float} or kinds in ({str}, {bool})):
                raise self.mistake(name, f"the knob {name} needs a list of numbers, of strings or of booleans.")
        for launch in self.table["launch"]:
            if not isinstance(launch, dict):
                raise self.mistake("launch", "write each launch as a [[launch]] table.")
            if "function" not in launch:
                self._check_table(launch, _OF_A_KERNEL, ("kernel", "grid", "block", "arguments"), "[[launch]]")
                continue
            self._check_table(launch, _OF_A_FUNCTION, ("arguments",), "the [[launch]] of a function")
            if "stream" not in launch["arguments"]:
                raise self.mistake(launch["function"], 'a function needs the argument "stream", to launch on it.')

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


def _lack_of_head(text: str) -> str:
    kernel = re.search(
        r"\b__global__\b(?:[^;{(]|__launch_bounds__\s*\([^)]*\))*?\b(?!__)(\w+)\s*\(", without_comments(text)
    )
    return (
        "a template begins with its declarations, or has them in a comment whose first line is `/* autotune`. There, a "
        f'[[launch]] gives the kernel = "{kernel[1] if kernel else "name"}" with its grid, block and arguments. '
        "With Jinja they stand in {# ... #}. See docs/templates.md, or `autotune new`."
    )
