"""The Typer application, and what its commands share: flags, output and exit status."""

import contextlib
import functools
import inspect
import json
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import typer
from typer.core import TyperGroup

from autotune.cli.options import FLAGS, default_of, shared_arguments
from autotune.errors import InputError, NoKernelError, backend_line
from autotune.url import hide_in_command_line

Report = dict[str, Any]
Command = Callable[..., Report | None]
_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it


class _Commands(TyperGroup):
    def resolve_command(self, context: Any, words: list[str]) -> Any:
        if words[0] not in self.commands and not words[0].startswith("-"):
            problem = next((word for word in words if word.endswith(".py")), "PROBLEM")
            context.fail(
                "There is no such command. "
                f"To tune, write `autotune search {shlex.quote(problem)}`.\nThe commands: {', '.join(self.commands)}."
            )
        return super().resolve_command(context, words)

    def invoke(self, context: Any) -> Any:
        as_json = "--json" in context.args  # a command line that does not parse never reaches `exit_status`
        try:
            return super().invoke(context)
        except _UsageError as error:
            if as_json:
                print(json.dumps({"error": error.format_message()}))
            raise


app = typer.Typer(
    cls=_Commands,
    help="Tunes CUDA templates for a PyTorch problem file, behind a correctness gate.",
    epilog=f"\b\nA live model needs no command:\n  {backend_line()}",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"max_content_width": 120, "help_option_names": ["--help", "-h"]},
)


def command(
    flags: Sequence[str],
    *,
    name: str | None = None,
    status: Callable[[Report], int] = lambda _: 0,
    interrupted: str = "",
) -> Callable[[Command], Command]:
    """Registers a command with those of `FLAGS`, and --json. Its report is printed by its namesake in `display`."""

    def register(function: Command) -> Command:
        @functools.wraps(function)
        def run(as_json: bool, **given: Any) -> None:
            from autotune.cli import display
            from autotune.report.terminal import console

            with exit_status(as_json, interrupted):
                if given.get("storage") is not None:
                    hide_in_command_line(given["storage"])
                shared = shared_arguments({flag: given.pop(flag) for flag in flags})
                if (report := function(**given, **shared)) is None:
                    return
                getattr(display, function.__name__)(console(stderr=as_json), report)
                if as_json:
                    print(json.dumps(report))
                raise typer.Exit(status(report))

        *parameters, _ = inspect.signature(function).parameters.values()
        parameters += [
            inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, annotation=FLAGS[flag], default=default_of(flag))
            for flag in (*flags, "as_json")
        ]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        app.command(name)(run)
        return function

    return register


@contextlib.contextmanager
def exit_status(as_json: bool, interrupted: str = "") -> Iterator[None]:
    try:
        yield
        return
    except InputError as error:
        status, message = 2, str(error)
    except NoKernelError as error:
        status, message = 1, str(error)
    except KeyboardInterrupt:
        status, message = 130, f"Interrupted. {interrupted}".strip()
    from autotune.report.terminal import console, printable, say

    if (out := console(stderr=True)).is_terminal:
        say(out, f"autotune: {message}")
    else:  # one line, for a log
        print(f"autotune: {printable(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    raise typer.Exit(status)
