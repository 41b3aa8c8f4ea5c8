"""report.html, with its figures and tables, from a study folder alone."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from dgpath.errors import InputError
from dgpath.evaluation.metrics import METRIC_NAMES
from dgpath.evaluation.scoring import TEXT_COLUMNS, ScoredRows
from dgpath.evaluation.summary import mean_of
from dgpath.files import atomic_path, read_versioned_json, safe_name
from dgpath.report import figures, wording
from dgpath.report.cohort import sample_patches, split_overview
from dgpath.report.drawing import Picture, house_style, save
from dgpath.report.embeddings import choose_embeddings, embedding_figure
from dgpath.report.tables import write_tables
from dgpath.spreadsheet import read_csv

RESULTS_FORMAT = 1


def read_results(folder: Path) -> dict[str, Any]:
    """The results of a finished study."""
    for name in ("results.json", "predictions.csv", "splits.csv"):
        if not (folder / name).is_file():
            raise InputError(
                f"There is no {name} in {folder}. Give the --out folder of a finished `dgpath bench`; "
                "if that was interrupted, run it again."
            )
    results = read_versioned_json(folder / "results.json", RESULTS_FORMAT)
    if not {"summary", "comparisons", "runs"} <= results.keys():
        raise InputError(f"{folder / 'results.json'} was not written by `dgpath bench`. Check the path.")
    return results


def write_report(folder: str | Path) -> Path:
    """Write report.html, figures/ and tables/ into a study folder, and return the page's path."""
    folder = Path(folder)
    results = read_results(folder)
    write_tables(results, folder / "tables")
    embedded, embedding_note = choose_embeddings(folder, results)

    def picture(name: str, figure: Figure | None) -> Picture | None:
        return save(figure, folder / "figures", name, results["cohort"]["synthetic"]) if figure else None

    metric_name = METRIC_NAMES[results["config"]["metric"]]
    with house_style():
        pictures = {
            name: picture(name, figure)
            for name, figure in {
                "differences": figures.forest(results),
                "roc": figures.roc_curves(results, _held_out_rows(folder, results)),
                "confusion": figures.confusion_matrices(results),
                "validation": figures.training_curves(results, "validation", f"Validation {metric_name}"),
                "loss": figures.training_curves(results, "loss", "Training loss"),
            }.items()
        }
        embeddings = {
            site: picture(
                f"features-{safe_name(site)}", embedding_figure(results, site, files, folder / "layouts")
            )
            for site, files in embedded.items()
        }
    environment = Environment(
        loader=PackageLoader("dgpath.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=wording.percent, points=wording.points, span=wording.span)
    environment.filters.update(decimal=wording.decimal, counted=wording.counted)
    page = environment.get_template("report.html").render(
        results | pictures,
        results=results,
        wording=wording,
        metric_names=METRIC_NAMES,
        ranked=sorted(results["comparisons"], key=lambda comparison: -(comparison["delta"] or 0)),
        reach=_reach(results["comparisons"]),
        diagnostics=_mean_diagnostics(results),
        per_class=_mean_per_class(results),
        embeddings=embeddings,
        embedding_note=embedding_note,
        samples=sample_patches(folder),
        splits=split_overview(folder),
        settings=json.dumps({key: results[key] for key in ("config", "arms")}, indent=2, ensure_ascii=False),
    )
    with atomic_path(folder / "report.html") as partial:
        partial.write_text(page, encoding="utf-8")
    return folder / "report.html"


def _held_out_rows(folder: Path, results: dict[str, Any]) -> ScoredRows:
    predictions = read_csv(folder / "predictions.csv", TEXT_COLUMNS)
    return ScoredRows(predictions, results["cohort"]["classes"], results["config"]["min_class_count"])


def _reach(comparisons: list[dict[str, Any]]) -> float:
    """How far from zero the verdicts' common axis must go."""
    intervals = [comparison[name] for comparison in comparisons for name in ("these_sites", "new_site")]
    ends = [abs(interval[end]) for interval in intervals if interval for end in ("low", "high")]
    return min(max([0.01, *ends]), figures.axis_limit(comparisons))


def _mean_diagnostics(results: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    return {
        arm: {
            name: mean_of(
                (run["diagnostics"] or {}).get(name) for run in results["runs"] if run["algo"] == arm
            )
            for name in ("site_probe", "site_probe_chance", "robustness_index")
        }
        for arm in results["summary"]
    }


def _mean_per_class(results: dict[str, Any]) -> dict[tuple[str, str], dict[str, float | None]]:
    """Each (arm, class)'s scores, averaged over the runs whose site has the class."""
    scores: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in results["runs"]:
        for name, own in (run["metrics"]["per_class"] or {}).items():
            if own["support"]:
                scores.setdefault((run["algo"], name), []).append(own)
    return {
        key: {name: mean_of(own[name] for own in runs) for name in ("precision", "recall", "fbeta", "auc")}
        for key, runs in scores.items()
    }
