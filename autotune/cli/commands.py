"""The commands, in the order in which the help lists them."""

import sys

import typer

from autotune.cli import exporting, inspecting, tuning
from autotune.cli.outcome import exit_status
from autotune.errors import InputError
from autotune.url import LOOKS_LIKE_URL, MISPLACED

app = typer.Typer(
    help="Tunes CUDA templates for a PyTorch problem file, behind a correctness gate.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"max_content_width": 120},
)
app.command()(tuning.search)
app.command()(exporting.export)
app.command()(tuning.suite)
app.command("eval")(inspecting.evaluate)
app.command()(inspecting.plan)
app.command()(inspecting.show)
app.command()(inspecting.report)
app.command()(inspecting.new)
app.command()(inspecting.replay)
app.command()(inspecting.doctor)


@app.callback()
def refuse_misplaced_url() -> None:
    """Any other complaint about it would repeat its password."""
    with exit_status("--json" in sys.argv):
        for before, word in zip(sys.argv, sys.argv[1:], strict=False):
            flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
            if flag != "--storage" and LOOKS_LIKE_URL.match(value):
                raise InputError(MISPLACED)
