"""`dgpath report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from dgpath.console import make_console
from dgpath.errors import InputError


def command(folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a study.")]) -> None:
    """Print a finished study's verdicts, and write its report.html, figures and tables again."""
    from dgpath.report.page import read_results, write_report
    from dgpath.report.terminal import print_results

    console = make_console()
    print_results(console, read_results(folder))
    try:
        with console.status("Drawing the report (UMAP compiles for a minute or two the first time)"):
            page = write_report(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write the report in {folder} ({error}). Copy the study to a writable folder."
        ) from error
    console.print(f"Report: {page}", soft_wrap=True)
