"""The numbers and sentences that the terminal and the page share."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dgpath.evaluation.metrics import METRIC_NAMES

MISSING = "–"
SYNTHETIC = "Synthetic data: these figures say nothing about real tissue."
_VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "indistinguishable": "is indistinguishable from",
}
_PLACES = {"these_sites": "at these sites", "new_site": "at a new site"}
_TOTALS = {"Mean": "mean", "Worst site": "worst"}
_FEW_SAMPLES = 10


def percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{100 * fraction:.1f}"


def points(difference: float | None) -> str:
    """To one decimal, or to its first digit where that would show a difference as zero."""
    if difference is None:
        return MISSING
    texts = (f"{100 * difference:+.{decimals}f}" for decimals in range(1, 5))
    return next((text for text in texts if float(text)), "0.0")


def decimal(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def span(interval: dict[str, Any] | None) -> str:
    return f"{points(interval['low'])} to {points(interval['high'])}" if interval else "none"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 's')) else 's'}"


def score_title(results: dict[str, Any]) -> str:
    name = METRIC_NAMES[results["config"]["metric"]].capitalize()
    seeds = len({run["seed"] for run in results["runs"]})
    over = f"mean of {seeds} seeds" if seeds > 1 else counted(seeds, "seed")
    synthetic = ", synthetic data" if results["cohort"]["synthetic"] else ""
    return f"{name} (%) per {results['cohort']['labels']} at the held-out site, {over}{synthetic}"


def score_rows(results: dict[str, Any], show: Callable[[float | None], Any] = percent) -> list[list[Any]]:
    """The paper's table: a header, a row per held-out site, then the mean and the worst site."""
    metric, arms = results["config"]["metric"], results["summary"].values()
    rows = [
        [site, *(arm["by_site"].get(site, {}).get(metric) for arm in arms)] for site in results["holdouts"]
    ]
    rows += [[title, *(arm[key][metric] for arm in arms)] for title, key in _TOTALS.items()]
    return [["Held-out site", *results["summary"]], *([title, *map(show, scores)] for title, *scores in rows)]


def difference_cells(comparison: dict[str, Any]) -> list[str]:
    return [points(comparison["delta"]), span(comparison["these_sites"]), span(comparison["new_site"])]


def headline(results: dict[str, Any]) -> str:
    """The study's outcome in one sentence."""
    comparisons = results["comparisons"]
    if not comparisons:
        return "Only ERM was run, so there is no verdict."
    if len(comparisons) == 1:
        return verdict_sentence(comparisons[0])
    against_erm = [comparison for comparison in comparisons if comparison["baseline"] == "erm"]
    tally = Counter(comparison["verdict"] for comparison in against_erm)
    bases = {comparison["basis"] for comparison in against_erm} - {None}
    where = f" {_PLACES[bases.pop()]}" if len(bases) == 1 else ""
    if not any(comparison["by_site"] for comparison in against_erm):
        return "No arm could be compared with ERM."
    if tally.keys() == {"indistinguishable"}:
        return f"No arm can be told apart from ERM{where}."
    parts = [f"{tally[verdict]} {verdict}" for verdict in _VERDICTS if tally[verdict]]
    return f"{counted(len(against_erm), 'arm')} against ERM{where}: {', '.join(parts)}."


def verdict_sentence(comparison: dict[str, Any]) -> str:
    arm, baseline = comparison["algo"], comparison["baseline"]
    if not comparison["by_site"]:
        return f"{arm} could not be compared with {baseline}."
    if comparison["basis"] is None:
        return f"{arm} is indistinguishable from {baseline}: there is too little data for an interval."
    where = _PLACES[comparison["basis"]] if len(comparison["by_site"]) > 1 else "at this site"
    return f"{arm} {_VERDICTS[comparison['verdict']]} {baseline} {where}."


def interval_caption(results: dict[str, Any]) -> str:
    family = len(results["comparisons"])
    corrected = f", corrected for {family} comparisons" if family > 1 else ""
    name = METRIC_NAMES[results["config"]["metric"]]
    return f"Differences in points of {name}, with 95% intervals{corrected}."


def caveats(results: dict[str, Any]) -> list[str]:
    """What to know before trusting the verdicts, each said once."""
    concerned: dict[str, list[str]] = {}
    for comparison in results["comparisons"]:
        for note in comparison["notes"]:
            concerned.setdefault(note, []).append(comparison["algo"])
    notes = [
        note if len(arms) == len(results["comparisons"]) else f"{', '.join(dict.fromkeys(arms))}: {note}"
        for note, arms in concerned.items()
    ]
    if failures := results["failures"]:
        arms = ", ".join(dict.fromkeys(failure["algo"] for failure in failures))
        notes.append(f"{counted(len(failures), 'run')} failed ({arms}).")
    return notes + _rare_classes(results)


def _rare_classes(results: dict[str, Any]) -> list[str]:
    config = results["config"]
    notes = []
    if config["min_class_count"] > 1:
        notes.append(
            f"A class with fewer than {config['min_class_count']} samples at a site is left out of its score."
        )
    by_site = {run["holdout"]: run["metrics"]["per_class"] or {} for run in results["runs"]}
    rare = sorted(
        (scores["support"], name, site)
        for site, classes in by_site.items()
        for name, scores in classes.items()
        if 0 < scores["support"] < _FEW_SAMPLES
    )
    if rare and config["metric"] == "balanced_accuracy":
        count, name, site = rare[0]
        others = f" ({len(rare) - 1} more like it have under {_FEW_SAMPLES})" if len(rare) > 1 else ""
        notes.append(
            f"Class {name} has {counted(count, results['cohort']['labels'])} at {site}{others}, so one "
            "sample can swing that site's balanced accuracy. --min-class-count leaves such classes out."
        )
    return notes
