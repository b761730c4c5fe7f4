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
from autotune.frontend.custom.cpp import without_comments
from autotune.frontend.custom.headers import Line, lines_of, with_headers
from autotune.frontend.custom.knobs import Lines, macros, with_values
from autotune.frontend.custom.platforms import for_any_platform
from autotune.fusion.space import Config

if TYPE_CHECKING:
    from autotune.frontend.custom.binding import CustomKernel

_MARK = "\0"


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
    """What templates/custom/kernel.cu.j2 needs."""
    template, lines = kernel.template, functools.cache(lambda items: _lines(kernel, dict(items)))
    defined = macros(template, config, lambda each: lines(tuple(each.items())))
    code = for_any_platform(lines(tuple(config.items())), defined)
    values = {knob.name: config[knob.name] for knob in template.knobs}
    return {
        "element": kernel.element,
        "macros": defined,
        "code": _with_line_directives(code, template.path.name),
        "launch_lines": [_directive(template.line_of(it["written"]), template.path.name) for it in kernel.launches],
        "numbers": {name: value + 0 for name, value in values.items() if not isinstance(value, str)},
        "strings": {name: value for name, value in values.items() if isinstance(value, str)},
    }


def _lines(kernel: "CustomKernel", config: Config) -> Lines:
    template = kernel.template
    if template.is_plain:
        own = [*lines_of(template.opening), *lines_of(template.body, template.first_body_line)]
    else:
        own = _through_jinja(kernel, config)
    return with_values(template, with_headers(own, template.headers, template.path), config)


def _through_jinja(kernel: "CustomKernel", config: Config) -> Lines:
    skipped = kernel.template.first_body_line - 1
    try:
        text = _compiled(kernel.template.body).render(_with_hints(kernel.variables) | dict(config))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or (lines[-1] if lines else None) or 1
        raise InputError(f"{kernel.template.path}:{line + skipped}: {type(error).__name__}: {error}") from None
    # An expression may give several lines, and only the last has the mark.
    numbered, number = [], kernel.template.body.count("\n")
    for marked in reversed(text.removesuffix("\n").split("\n")):
        code, _, mark = marked.partition(_MARK)
        number = int(mark or number)
        numbered.append(Line(code, number + skipped))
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


def _with_line_directives(lines: Lines, own_file: str) -> str:
    """One that stands in a branch counts only where that is taken, so the end of each branch gets another."""
    written: list[str] = []
    expected: tuple[str, int] | None = None
    open_comments = without_comments("".join(f"{_MARK}{line.text}\n" for line in lines)).split("\n")
    for line, code in zip(lines, open_comments, strict=False):
        continues = not code.startswith(_MARK) or (bool(written) and written[-1].endswith("\\"))
        if (line.header, line.number) != expected and not continues:
            written.append(_directive(line.number, line.header or own_file))
            expected = line.header, line.number
        written.append(line.text)
        ends_branch = re.match(rf"{_MARK}\s*#\s*(el|endif)", code)
        expected = None if ends_branch or not expected else (expected[0], expected[1] + 1)
    return "\n".join([*written, ""])


def _directive(number: int, file: str) -> str:
    return f"#line {number} " + json.dumps(re.sub(r"[^\w.+/ -]", "_", file, flags=re.ASCII))


def _with_hints(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_hints(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_hints, value))
    hint = "this size is only known at run time: make it one of the launch's arguments"
    return jinja2.StrictUndefined(hint=hint) if value is None else value
