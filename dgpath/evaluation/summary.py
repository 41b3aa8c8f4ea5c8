"""Each arm's scores: averaged over seeds at each site, then over sites with equal weight."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev
from typing import Any

from dgpath.evaluation.metrics import METRIC_NAMES


def summarise(results: dict[str, Any]) -> dict[str, Any]:
    """{arm: {by_site, mean, worst, worst_site, source_mean, gap}} from runs that have their metrics."""
    metric = results["config"]["metric"]
    runs = defaultdict(list)
    for run in results["runs"]:
        if run["metrics"]["samples"]:
            runs[run["algo"], run["holdout"]].append(run)
    sites = [site for site in results["holdouts"] if any(site == holdout for _, holdout in runs)]
    return {
        arm["name"]: _arm_summary({site: runs[arm["name"], site] for site in sites}, metric)
        for arm in results["arms"]
    }


def mean_of(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are defined."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def _arm_summary(runs: dict[str, list[dict[str, Any]]], metric: str) -> dict[str, Any]:
    by_site: dict[str, dict[str, Any]] = {
        site: {name: mean_of(run["metrics"][name] for run in seeds) for name in METRIC_NAMES}
        | {
            "seeds": len(seeds),
            "sd": stdev(run["metrics"][metric] for run in seeds) if len(seeds) > 1 else None,
        }
        for site, seeds in runs.items()
        if seeds
    }
    # An arm that failed at the hardest site would look best if it were averaged over the others.
    sites = list(runs) if len(by_site) == len(runs) else []
    defined = {
        name: [by_site[site][name] for site in sites if by_site[site][name] is not None]
        for name in METRIC_NAMES
    }
    return {
        "by_site": by_site,
        "mean": {name: mean_of(values) for name, values in defined.items()},
        "worst": {
            name: (max if name == "calibration_error" else min)(values, default=None)
            for name, values in defined.items()
        },
        "worst_site": min(sites, key=lambda site: by_site[site][metric], default=None),
        "source_mean": {
            name: mean_of(mean_of(run["source_metrics"][name] for run in runs[site]) for site in sites)
            for name in METRIC_NAMES
        },
        "gap": mean_of(mean_of(run["gap"] for run in runs[site]) for site in sites),
    }
