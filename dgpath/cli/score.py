"""`dgpath score`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgpath.cli import flags


def command(
    tables: Annotated[
        list[Path],
        Argument(metavar="TABLE|STUDY...", help="Tables of predictions, studies, or folders of folds."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for results.json and the report.")],
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="The arm to compare with. Default: erm, or else the first.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="For classes: balanced_accuracy (the default), accuracy or auc."),
    ] = None,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN[:CUT]", help="Also score these subgroups. Repeatable.")
    ] = None,
    min_class_count: Annotated[
        int | None, Option(metavar="N", help="Leave rarer classes out of a site's score.")
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Write no report.html.")] = False,
    manifest: Annotated[
        Path | None, Option(help="A table with each slide's site and patient.", rich_help_panel="Table")
    ] = None,
    clinical: flags.Clinical = None,
    site_column: flags.SiteColumn = None,
    patient_column: flags.PatientColumn = None,
    label_column: flags.LabelColumn = None,
    task: Annotated[
        str | None,
        Option(
            help="classification, regression or survival. Default: by the columns.", rich_help_panel="Table"
        ),
    ] = None,
) -> None:
    """Give anyone's predictions a study's scores, verdicts and report. Reads CLAM, STAMP and Slideflow.

    Example: `dgpath score old.csv new.csv --baseline old --metric auc --by age:60 --out scores`
    """
    given = flags.given(**locals())

    from dgpath.scoring.run import score

    score(report=not given.pop("no_report", False), **given)
