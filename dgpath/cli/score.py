"""`dgpath score`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dgpath.cli import flags
from dgpath.cli.flags import flag


@flags.taking(
    flag("--baseline", str, "NAME", "The arm to compare with. Default: erm, or else the first."),
    flag("--metric", str, "NAME", "For classes: balanced_accuracy (the default), accuracy or auc."),
    flag(
        "--positive",
        str,
        "CLASS",
        "The class that sensitivity is about. Default: one called yes or 1, else the rarer of two.",
    ),
    flag(
        "--threshold",
        str,
        "RULE",
        "Make the calls anew: balanced, sensitivity:0.9, specificity:0.9 or a probability. "
        "Each site's threshold is set on the other sites. Default: the table's own calls.",
    ),
    flag("--by", list[str], "COLUMN[:CUT]", "Also score these subgroups. Repeatable."),
    flag("--min-class-count", int, "N", "Score a class only at sites with N or more samples of it."),
    flag("--no-report", bool, None, "Write no report.html."),
    flag("--manifest", Path, "FILE", "A table with each slide's site and patient.", "Table"),
    *flags.PATIENTS,
    flag("--task", str, "NAME", "classification, regression or survival. Default: by the columns.", "Table"),
    flag("--logits", bool, None, "The scores are logits, not probabilities.", "Table"),
)
def command(
    tables: Annotated[
        list[Path],
        Argument(metavar="TABLE|STUDY...", help="Tables of predictions, folders of them, or studies."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for results.json and the report.")],
    **values: Any,
) -> None:
    """Score and compare predictions from CLAM, STAMP, Slideflow or your own code, and write a report.

    Example: `dgpath score old.csv new.csv --baseline old --metric auc --by age:60 --out scores`
    """
    from dgpath.study.score import score

    report = not values.pop("no_report")
    score(tables, out, report=report, **flags.given(values))
