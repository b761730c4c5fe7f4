"""Rendering a user's CUDA so that Jinja and the compiler both speak of the template's own lines."""

import functools
import json
import re
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from autotune.errors import InputError
from autotune.frontend.custom.knobs import Lines, macros
from autotune.fusion.space import Config

if TYPE_CHECKING:
    from autotune.frontend.custom.stage import CustomKernel

_MARK = "\0"
_DYNAMIC_SHARED = re.compile(r"^(\s+)extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w: ]+?)\s+(\w+)\s*\[\s*\]\s*;")


class _MarkLines(Extension):
    """Ends each line of text with the number that it has in the template."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                *lines, rest = token.value.split("\n")
                marked = "".join(f"{line}{_MARK}{number}\n" for number, line in enumerate(lines, token.lineno))
                token = Token(token.lineno, "data", marked + rest)
            yield token


def render(kernel: "CustomKernel", config: Config) -> dict[str, Any]:
    """What templates/custom/kernel.cu.j2 needs. Includes are lifted out, as the rest goes into a namespace."""
    template = kernel.template
    file = json.dumps(re.sub(r"[^\w.+-]", "_", template.path.name, flags=re.ASCII))
    code = [
        (_DYNAMIC_SHARED.sub(r"\1\2* const \3 = shared_memory<\2>();", line), number)
        for line, number in _lines(kernel, config)
    ]
    includes = [(line, number) for line, number in code if re.match(r"\s*#\s*include", line)]
    code = [("" if entry in includes else entry[0], entry[1]) for entry in code]
    includes = [(line, number) for line, number in includes if not re.search(r"<cuda(_runtime)?\.h>", line)]
    return {
        "includes": _with_line_directives(includes, file),
        "macros": macros(template, config, functools.partial(_lines, kernel)),
        "code": _with_line_directives(code, file),
        "launch_lines": [f"#line {template.line_of(launch['written'])} {file}" for launch in kernel.launches],
        "numbers": {name: value + 0 for name, value in config.items() if not isinstance(value, str)},
        "strings": {name: value for name, value in config.items() if isinstance(value, str)},
    }


def _lines(kernel: "CustomKernel", config: Config) -> Lines:
    skipped = kernel.template.first_body_line - 1
    try:
        text = _compiled(kernel.body).render(_with_hints(kernel.variables) | dict(config))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or (lines[-1] if lines else None) or 1
        raise InputError(f"{kernel.template.path}:{line + skipped}: {type(error).__name__}: {error}") from None
    # An expression may give several lines, and only the last has the mark.
    numbered, number = [], kernel.body.count("\n")
    for marked in reversed(text.removesuffix("\n").split("\n")):
        code, _, mark = marked.partition(_MARK)
        number = int(mark or number)
        numbered.append((code, number + skipped))
    return numbered[::-1]


@functools.lru_cache(maxsize=1)
def _compiled(body: str) -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        extensions=[_MarkLines],
        finalize=lambda value: str(value).lower() if isinstance(value, bool) else value,
    )
    return environment.from_string(body)


def _with_line_directives(lines: Lines, file: str) -> str:
    written: list[str] = []
    expected = -1
    for line, number in lines:
        continues_a_macro = bool(written) and written[-1].endswith("\\")
        if number != expected and not continues_a_macro:
            written.append(f"#line {number} {file}")
            expected = number
        written.append(line)
        expected += 1
    return "\n".join(written)


def _with_hints(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_hints(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_hints, value))
    hint = "this size is only known at run time: make it one of the launch's arguments"
    return jinja2.StrictUndefined(hint=hint) if value is None else value
