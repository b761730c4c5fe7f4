"""The headers beside a template. Their text takes the place of each `#include`, so a kernel's source is whole."""

import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.custom.cpp import without_comments
from autotune.frontend.problem.source import read_text

_NAME = r"""(?P<name>"[^"\n]+"|<[^>\n]+>)"""
INCLUDE = re.compile(rf"[ \t]*#[ \t]*include[ \t]*{_NAME}")
_HAS_INCLUDE = re.compile(rf"\b__has_include\s*\(\s*{_NAME}\s*\)")
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)
_GUARD = re.compile(r"\s*#[ \t]*(?:ifndef[ \t]+|if[ \t]*![ \t]*defined[ \t(]*)(\w+)[ \t)]*\n\s*#[ \t]*define[ \t]+\1\b")
_BRANCH = re.compile(r"[ \t]*#[ \t]*(if|el|endif)")
MAX_LINES = 500_000


class Line(NamedTuple):
    text: str
    number: int
    header: str = ""  # empty in the template's own file


def read_source(path: Path) -> str:
    if "\0" in (text := read_text(path)):
        raise InputError(f"{path} holds a NUL character, so it is not text.")
    return text


def headers_of(path: Path, text: str) -> dict[str, str]:
    """The files that it includes, directly or not, from their own folder or from the template's."""
    found, unread = dict[str, str](), [("", text)]
    for including, source in unread:
        lines = without_comments(source).split("\n")
        for named in filter(None, (*map(INCLUDE.match, lines), *map(_HAS_INCLUDE.search, lines))):
            name = next((it for it in _places(named["name"], including) if os.path.isfile(path.parent / it)), None)
            if name and name not in found:
                found[name] = read_source(path.parent / name)
                unread.append((name, found[name]))
    return dict(sorted(found.items()))


def lines_of(text: str, first: int = 1, header: str = "") -> list[Line]:
    return [Line(line, number, header) for number, line in enumerate(text.removesuffix("\n").split("\n"), first)]


def with_headers(lines: Sequence[Line], headers: Mapping[str, str], path: Path) -> list[Line]:
    """The lines, with each header wherever the preprocessor may include it. That still decides the conditions."""
    whole: list[Line] = []
    for line in _expanded(lines, headers, [], set()):
        whole.append(line)
        if len(whole) > MAX_LINES:
            raise InputError(f"With its headers, {path} has over {MAX_LINES:,} lines. Do they lack `#pragma once`?")
    return whole


def _expanded(lines: Sequence[Line], headers: Mapping[str, str], within: list[str], done: set[str]) -> Iterator[Line]:
    """`done` has the guarded headers that are certain to have been included here, and `within` those that are open."""
    source = without_comments("\n".join(line.text for line in lines))
    certain, own_guard = [done], int(bool(within) and _has_guard(source))
    for line, code in zip(lines, source.split("\n"), strict=True):
        if branch := _BRANCH.match(code):
            if branch[1] != "if" and len(certain) > 1:
                certain.pop()
            if branch[1] != "endif":
                certain.append(done if len(certain) == own_guard else set(certain[-1]))
        for asked in _HAS_INCLUDE.finditer(code):
            if _found(asked["name"], line.header, headers):
                line = line._replace(text=line.text.replace(asked[0], "1"))
        included = INCLUDE.match(code)
        if not (included and (name := _found(included["name"], line.header, headers))):
            yield line._replace(text=line.text[once.end() :]) if (once := _ONCE.match(code)) else line
            continue
        if name not in certain[-1]:
            yield from _header(name, line, headers, within, certain[-1])
        yield line._replace(text=line.text[included.end() :])  # a comment may open there


def _header(name: str, at: Line, headers: Mapping[str, str], within: list[str], done: set[str]) -> Iterator[Line]:
    if within.count(name) > 1:
        yield at._replace(text=f'#error "{name} includes itself without end. Give it a #pragma once."')
        return
    source = without_comments(headers[name])
    is_once = bool(_ONCE.search(source))
    if is_once or _has_guard(source):
        done.add(name)
    guard = [f"#ifndef ONCE_{digest(name)}", f"#define ONCE_{digest(name)}"] * is_once
    yield from (at._replace(text=text) for text in guard)
    yield from _expanded(lines_of(f"{headers[name]}\n\n", header=name), headers, [*within, name], done)
    yield from [at._replace(text="#endif")] * is_once


def _has_guard(source: str) -> bool:
    """Whether one `#ifndef` holds all of a header."""
    depth, lines = 0, source.strip().split("\n")
    for at, line in enumerate(lines if _GUARD.match(source) else ()):
        branch = found[1] if (found := _BRANCH.match(line)) else ""
        depth += (branch == "if") - (branch == "endif")
        if not depth or (depth, branch) == (1, "el"):
            return at == len(lines) - 1
    return False


def _found(written: str, including: str, headers: Container[str]) -> str | None:
    return next((name for name in _places(written, including) if name in headers), None)


def _places(written: str, including: str) -> list[str]:
    """As for a compiler that has the template's folder as its `-I`."""
    folders = [os.path.dirname(including), ""] if written.startswith('"') else [""]
    return [os.path.normpath(os.path.join(folder, written[1:-1])) for folder in folders]
