"""The commands, in the order in which the help lists them."""

import typer

from autotune.cli import exporting, inspecting, tuning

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
