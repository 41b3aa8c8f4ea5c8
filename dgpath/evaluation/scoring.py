"""From a study's predictions to its metrics, summary and verdicts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dgpath.evaluation.comparison import compare
from dgpath.evaluation.intervals import Jackknife, jackknife
from dgpath.evaluation.metrics import METRIC_NAMES, classification_metrics
from dgpath.evaluation.summary import summarise

# The columns of predictions.csv and source_predictions.csv that hold text.
TEXT_COLUMNS = ("algo", "holdout", "id", "patient", "slide", "label", "predicted", "site")
_RunKey = tuple[str, int, str]


def score_study(
    results: dict[str, Any], predictions: pd.DataFrame, source_predictions: pd.DataFrame
) -> dict[str, Any]:
    """A copy of ``results`` with each run's metrics and gap, the summary and the comparisons."""
    config, classes = results["config"], results["cohort"]["classes"]
    metric, beta = config["metric"], config["fbeta"]
    held_out = ScoredRows(predictions, classes, config["min_class_count"])
    source = ScoredRows(source_predictions, classes)
    runs = []
    for run in results["runs"]:
        key = run["algo"], run["seed"], run["holdout"]
        metrics, source_metrics = held_out.metrics(key, beta), source.metrics(key, beta)
        scores = source_metrics[metric], metrics[metric]
        gap = None if None in scores else scores[0] - scores[1]
        runs.append(run | {"metrics": metrics, "source_metrics": source_metrics, "gap": gap})

    jackknives = dict(held_out.jackknives(by_class=metric == "balanced_accuracy"))
    by_arm: dict[str, dict[str, dict[int, Jackknife]]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (results["holdouts"].index(run["holdout"]), run["seed"])):
        if found := jackknives.get((run["algo"], run["seed"], run["holdout"])):
            by_arm[run["algo"]].setdefault(run["holdout"], {})[run["seed"]] = found
    pairs = [(arm["name"], baseline) for arm in results["arms"] for baseline in arm["baselines"]]
    comparisons = [
        {"algo": arm, "baseline": baseline, "metric": metric}
        | compare(by_arm[arm], by_arm[baseline], len(pairs))
        for arm, baseline in pairs
    ]
    scored = results | {"runs": runs}
    return scored | {"summary": summarise(scored), "comparisons": comparisons}


class ScoredRows:
    """A table of predictions as arrays, with the rows that count towards each run's score."""

    def __init__(self, table: pd.DataFrame, classes: Sequence[str], min_class_count: int = 1) -> None:
        self.table, self.classes = table, classes
        self.rows: dict[_RunKey, np.ndarray] = {}
        if table.empty:
            return
        self.label, self.predicted = (
            pd.Index(classes).get_indexer(table[column]) for column in ("label", "predicted")
        )
        self.probabilities = table[[f"p_{name}" for name in classes]].to_numpy(float)
        for key, rows in table.groupby(["algo", "seed", "holdout"], observed=True).indices.items():
            common = np.bincount(self.label[rows]) >= min_class_count
            if len(kept := rows[common[self.label[rows]]]):
                self.rows[key] = kept

    def metrics(self, key: _RunKey, beta: float) -> dict[str, Any]:
        if (rows := self.rows.get(key)) is None:
            return dict.fromkeys([*METRIC_NAMES, "per_class", "confusion"]) | {"samples": 0}
        return classification_metrics(
            self.label[rows], self.predicted[rows], self.probabilities[rows], self.classes, beta
        )

    def jackknives(self, by_class: bool) -> Iterator[tuple[_RunKey, Jackknife]]:
        """Each run's score without each patient (or slide, where the patient is unknown) in turn."""
        if not self.rows:
            return
        patient, slide = (self.table[column].to_numpy(object) for column in ("patient", "slide"))
        group = pd.factorize(np.where(patient != "", patient, slide), sort=True)[0]
        width = len(self.classes) if by_class else 1
        for key, rows in self.rows.items():
            # Every run at a site scores the same samples, so the sorted groups line up between runs.
            members, groups = pd.factorize(group[rows], sort=True)
            cells = members * width + (self.label[rows] if by_class else 0)
            hits, totals = (
                np.bincount(cells, weights, len(groups) * width).reshape(-1, width)
                for weights in (self.label[rows] == self.predicted[rows], None)
            )
            yield key, jackknife(hits, totals)
