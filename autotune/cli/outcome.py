"""What all commands share: their common flags, their output and their exit status."""

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import typer

from autotune.cli.options import FLAGS, AsJson, default_of, options_of
from autotune.errors import InputError, NoKernelError
from autotune.url import hide_in_command_line

Command = Callable[..., None]


def command(*flags: str, interrupted: str = "") -> Callable[[Command], Command]:
    """Adds those of `FLAGS`, and --json. A function that has `options` gets the flags there, and all have `as_json`."""

    def decorate(function: Command) -> Command:
        own = inspect.signature(function).parameters

        @functools.wraps(function)
        def run(**given: Any) -> None:
            with exit_status(given["as_json"], interrupted):
                if given.get("storage") is not None:
                    hide_in_command_line(given["storage"])
                options = options_of({flag: given.pop(flag) for flag in flags})
                function(**given, **({"options": options} if "options" in own else {}))

        added = [*((flag, FLAGS[flag], default_of(flag)) for flag in flags), ("as_json", AsJson, False)]
        parameters = [parameter for name, parameter in own.items() if name not in ("options", "as_json")]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=default)
            for name, kind, default in added
        ]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run

    return decorate


def finish(report: dict[str, Any], render: Callable[..., None], as_json: bool, succeeded: bool = True) -> None:
    from autotune.cli import display

    render(display.console(stderr=as_json), report)
    if as_json:
        print(json.dumps(report))
    if not succeeded:
        raise typer.Exit(1)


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
    from autotune.cli import display

    print(f"autotune: {display.printable(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    raise typer.Exit(status)
