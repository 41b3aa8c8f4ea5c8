"""The report's tables, and their files in CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from dgpath.evaluation.metrics import METRIC_NAMES
from dgpath.files import atomic_path
from dgpath.report import wording
from dgpath.spreadsheet import write_csv

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, these two would be read as part of the \\ before them.
    "*": "{*}",
    wording.MISSING: "--",
}


def write_tables(results: dict[str, Any], folder: Path) -> None:
    """CSV files hold fractions in full; Markdown and LaTeX hold them rounded, as the page does."""
    header, *rows = wording.score_rows(results, lambda score: score)
    write_csv(pd.DataFrame(rows, columns=header), folder / "results.csv")
    _write_typeset(wording.score_rows(results), 1, wording.score_title(results), folder / "results")

    columns = ["algo", "baseline", "metric", "verdict", "basis", "delta", "low", "high"]
    verdicts = pd.json_normalize(results["comparisons"], sep="_")
    write_csv(verdicts.reindex(columns=[*columns, "new_site_low", "new_site_high"]), folder / "verdicts.csv")
    typeset = [["Arm", "Baseline", "Verdict", "Difference", "These sites", "A new site"]] + [
        [row["algo"], row["baseline"], row["verdict"], *wording.difference_cells(row)]
        for row in results["comparisons"]
    ]
    synthetic = f" {wording.SYNTHETIC}" if results["cohort"]["synthetic"] else ""
    _write_typeset(typeset, 3, wording.interval_caption(results) + synthetic, folder / "verdicts")

    runs = [
        {key: run[key] for key in ("algo", "seed", "holdout", "gap")}
        | {name: run["metrics"][name] for name in METRIC_NAMES}
        | {f"source_{name}": run["source_metrics"][name] for name in METRIC_NAMES}
        | (run["diagnostics"] or {})
        for run in results["runs"]
    ]
    write_csv(pd.DataFrame(runs), folder / "runs.csv")


def _write_typeset(rows: list[list[str]], text_columns: int, caption: str, stem: Path) -> None:
    alignment = "l" * text_columns + "r" * (len(rows[0]) - text_columns)
    for suffix, typeset in ((".md", _markdown), (".tex", _latex)):
        with atomic_path(stem.with_suffix(suffix)) as partial:
            partial.write_text("\n".join([*typeset(rows, alignment, caption), ""]), encoding="utf-8")


def _markdown(rows: list[list[str]], alignment: str, caption: str) -> list[str]:
    header, *body = _joined(rows, " | ", lambda cell: re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell))
    rule = " | ".join(":--" if side == "l" else "--:" for side in alignment)
    return [caption, "", *(f"| {line} |" for line in (header, rule, *body))]


def _latex(rows: list[list[str]], alignment: str, caption: str) -> list[str]:
    header, *body = (rf"{line} \\" for line in _joined(rows, " & ", _escape_latex))
    return [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _joined(rows: list[list[str]], separator: str, escape: Callable[[str], str]) -> list[str]:
    return [separator.join(escape(" ".join(cell.split())) for cell in row) for row in rows]
