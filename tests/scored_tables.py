"""Scoring and saving tables of predictions."""

from dgpath.study.score import score as run_score
from study_files import CLASSES

SCORES = [f"p_{name}" for name in CLASSES]


def score(tables, out=None, **options):
    return run_score(tables, out, report=False, quiet=True, **options)


def numbers(comparisons):
    return [each[key] for each in comparisons for key in ("delta", "low", "high")]


def saved(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, **{"index": False} | options)
    return path


def changed(table, column, value):
    return table.assign(**{column: [value if row == 3 else each for row, each in enumerate(table[column])]})
