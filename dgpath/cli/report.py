"""`dgpath report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgpath.messages import make_console


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of `bench` or `score`.")],
    umap: Annotated[
        bool | None,
        Option(
            "--umap/--no-umap",
            metavar="",
            help="Draw the features with UMAP after PCA, which takes a minute more. "
            "Default: only for --preset paper.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Print a finished study's verdicts, and write its report.html, figures and tables again.

    For a suite, this also draws the figures of every task.

    Example: `dgpath report study --umap`
    """
    from dgpath.evaluation.stored import read_study, read_suite
    from dgpath.report.terminal import print_results, print_suite

    console = make_console()
    if suite := read_suite(folder):
        print_suite(console, suite)
    else:
        print_results(console, read_study(folder).results)
    with console.status("Drawing the report"):
        from dgpath.report.page import write_report  # The verdict does not wait for matplotlib.

        console.print(f"Report: {write_report(folder, umap, console)}", soft_wrap=True)
