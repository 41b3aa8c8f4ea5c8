"""How dgpath talks in a terminal."""

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text


def make_console(*, quiet: bool = False, stderr: bool = False) -> Console:
    """A console on which the user's text stays text: no markup, emoji codes or highlighting."""
    return Console(markup=False, emoji=False, highlight=False, quiet=quiet, stderr=stderr)


def warn(console: Console, message: str) -> None:
    console.print(Text.assemble(("Warning: ", "yellow"), message), soft_wrap=True)


def progress_bar(console: Console) -> Progress:
    """A bar with the time spent and the time left."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("left"),
        TimeRemainingColumn(),
        console=console,
        speed_estimate_period=600,
        refresh_per_second=2,
    )
