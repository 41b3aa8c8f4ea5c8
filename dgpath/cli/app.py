"""The `dgpath` command. Each command imports what it needs only when it runs, so that help is quick."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer
from rich.text import Text

import dgpath
from dgpath.executors.full_disk import full_disk_behind
from dgpath.messages import InputError, make_console

_COMMANDS = (
    *("bench", "inspect", "report", "score", "predict", "explain", "check-site", "adapt"),
    *("tile", "embed", "fetch", "plugins", "new-plugin", "check-plugin"),
)

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
for _name in _COMMANDS:
    app.command(_name)(import_module(f"dgpath.cli.{_name.replace('-', '_')}").command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dgpath {dgpath.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", metavar="", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Will a training method hold up at a hospital it has never seen, and is it really better than ERM?"""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that lacks µ or ü must not end a study.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="dgpath")
    except (InputError, OSError) as error:
        cause = full_disk_behind(error) or error
        if not isinstance(cause, InputError):
            raise
        make_console(stderr=True).print(Text.assemble(("Error: ", "bold red"), str(cause)), soft_wrap=True)
        sys.exit(2)
