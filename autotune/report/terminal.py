"""Printing text that may be a user's: no markup, and no control characters."""

import sys

from rich.console import Console

from autotune.codegen.submission import escaped


def console(*, stderr: bool) -> Console:
    """A console that never reads users' text as markup, and gives a pipe lines that are not wrapped."""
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
        width=None if terminal else 240,
    )


def printable(text: object) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    return escaped(str(text)).encode(encoding, "backslashreplace").decode(encoding)


def say(out: Console, *lines: object) -> None:
    for line in filter(None, lines):
        out.print(printable(line))
