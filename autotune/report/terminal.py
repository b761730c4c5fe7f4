"""Printing text that may be a user's: no markup, no control characters, and lines that fit."""

import re
import shlex
import shutil
import sys
from collections.abc import Iterable

from rich.cells import cell_len
from rich.console import Console

from autotune.codegen.submission import escaped

_WORD = re.compile(r"( *)((?:`[^`]*`|[^ ])+)")  # with the space before it. Code in backticks is one word
_BREAKS = (r"(?<= )", r"(?<=[./,])", r"(?<=[_-])", r"(?<=.)")  # within a word that is too long, the best first


def console(*, stderr: bool) -> Console:
    """A console that never reads users' text as markup. A pipe is as wide as $COLUMNS, or 80."""
    stream = sys.stderr if stderr else sys.stdout
    terminal = bool(stream and stream.isatty())  # rich would go by FORCE_COLOR, which a notebook sets
    return Console(
        stderr=stderr,
        force_terminal=terminal,
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
        soft_wrap=True,
        width=None if terminal else shutil.get_terminal_size().columns,
    )


def printable(text: object) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    return escaped(str(text)).encode(encoding, "backslashreplace").decode(encoding)


def say(out: Console, *sentences: object) -> None:
    """Prints each on lines of its own. A path or a command that is longer than a line stays whole, to be copied."""
    for text in map(printable, filter(None, sentences)):
        indent = " " * (len(text) - len(text.lstrip()))
        out.print("\n".join(_filled(_WORD.findall(text), out.width, indent, f"{indent}  ")))


def say_command(out: Console, label: str, command: str) -> None:
    """Prints a shell command so that it can be pasted, however many lines it takes."""
    if cell_len(line := printable(f"{label}: {command}")) <= out.width:
        out.print(line)
        return
    words: list[str] = []
    for word in map(printable, map(shlex.quote, shlex.split(command))):
        is_value = words and re.fullmatch(r"-[\w-]+", words[-1]) and not word.startswith("-")
        words.append(f"{words.pop()} {word}" if is_value else word)
    indent = " " * (2 + len(label) - len(label.lstrip()))
    out.print(f"{label}:\n" + " \\\n".join(_filled(((" ", word) for word in words), out.width - 2, indent, indent * 2)))


def wrapped(text: str, width: int) -> list[str]:
    """Lines of at most that width, whatever the length of a word."""
    pieces = (
        ("" if at else gap, piece) for gap, word in _WORD.findall(text) for at, piece in enumerate(_pieces(word, width))
    )
    return _filled(pieces, width)


def _pieces(word: str, width: int, level: int = 0) -> list[str]:
    if cell_len(word) <= width or level == len(_BREAKS):
        return [word]
    return [piece for part in re.split(_BREAKS[level], word) if part for piece in _pieces(part, width, level + 1)]


def _filled(words: Iterable[tuple[str, str]], width: int, first: str = "", later: str = "") -> list[str]:
    """Lines of words, each given with the space before it. `first` and `later` start those lines."""
    lines: list[str] = []
    for gap, word in words:
        if lines and cell_len(lines[-1] + gap + word) <= width:
            lines[-1] += gap + word
        else:
            lines.append((later if lines else first) + word)
    return lines
