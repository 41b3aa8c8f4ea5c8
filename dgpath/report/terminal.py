"""A study's table and verdicts in the terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dgpath.report import wording

_STYLES = {"better": "bold green", "worse": "bold red", "indistinguishable": "bold"}
_GAP = 2  # Between two columns.
_SENTENCES = 4  # More comparisons than this go in a table.


def print_results(console: Console, results: dict[str, Any]) -> None:
    """Print the scores by held-out site, then each verdict with both of its intervals."""
    console.print()
    console.print(Text(wording.score_title(results), "bold"))
    _print_scores(console, results)
    comparisons = results["comparisons"]
    if not comparisons:
        console.print(f"{wording.headline(results)} Add a method with --algo.")
    else:
        (_print_sentences if len(comparisons) <= _SENTENCES else _print_verdict_table)(console, comparisons)
        console.print(Text(wording.interval_caption(results), "dim"))
    for note in wording.caveats(results):
        console.print(Text.assemble(("Note: ", "yellow"), note))
    if results["cohort"]["synthetic"]:
        console.print(Text(wording.SYNTHETIC, "yellow"))


def _print_scores(console: Console, results: dict[str, Any]) -> None:
    rows = wording.score_rows(results)
    blocks = _fitting_blocks(rows, console.width)
    turned = [list(column) for column in zip(["Arm", *rows[0][1:]], *rows[-2:], *rows[1:-2], strict=True)]
    turned_blocks = _fitting_blocks(turned, console.width)
    turn = len(blocks) > 1 and len(results["arms"]) > len(results["holdouts"])
    for header, *body in turned_blocks if turn else blocks:
        table = _table(header)
        for index, row in enumerate(body):
            is_total = not turn and index >= len(body) - 2
            table.add_row(
                *map(Text, row),
                style="bold" if is_total else None,
                end_section=not turn and index == len(body) - 3,
            )
        console.print(table)
        console.print()


def _fitting_blocks(rows: list[list[str]], width: int) -> list[list[list[str]]]:
    """Cut a table into tables no wider than ``width``, each starting with the first column."""
    widths = [min(max(map(cell_len, column)), width // 3) for column in zip(*rows, strict=True)]
    blocks = [[0]]
    for index in range(1, len(widths)):
        if sum(widths[column] + _GAP for column in blocks[-1]) + widths[index] > width:
            blocks.append([0])
        blocks[-1].append(index)
    return [[[row[column] for column in block] for row in rows] for block in blocks]


def _table(header: Sequence[str], text_columns: int = 1) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0))
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="left" if index < text_columns else "right", overflow="fold")
    return table


def _print_sentences(console: Console, comparisons: list[dict[str, Any]]) -> None:
    for comparison in comparisons:
        console.print(Text(wording.verdict_sentence(comparison), _STYLES[comparison["verdict"]]))
        delta, these_sites, new_site = wording.difference_cells(comparison)
        console.print(f"  Difference {delta}; these sites: {these_sites}; a new site: {new_site}")


def _print_verdict_table(console: Console, comparisons: list[dict[str, Any]]) -> None:
    table = _table(["Arm vs baseline", "Verdict", "Diff.", "These sites", "A new site"], text_columns=2)
    for column in table.columns[1:]:
        column.no_wrap = True
    for comparison in comparisons:
        table.add_row(
            Text(f"{comparison['algo']} vs {comparison['baseline']}"),
            Text(comparison["verdict"], _STYLES[comparison["verdict"]]),
            *wording.difference_cells(comparison),
        )
    console.print(table)
    console.print("Each verdict is of these sites, or of a new site where they have no interval.")
