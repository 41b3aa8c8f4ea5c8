"""Score a model's predictions against the labels that an input brings, and write its validation report."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from dgpath.cohort.cohort import LeftOut
from dgpath.cohort.targets import Classification, Target
from dgpath.deploy.inputs import Deployment, Inputs
from dgpath.deploy.labels import has_label, unknown_classes
from dgpath.deploy.seen import ADAPTED, TRAINED, SeenPatients, seen_warnings
from dgpath.evaluation.tables import TableScore, score_table, table_results
from dgpath.messages import Notice, counted, quoted, some, warn
from dgpath.storage import write_json

SCORES_FORMAT = 2
SCORES, REPORT_FILES = "scores.json", ("report.html", "figures", "tables")
_OF_THE_POSITIVE_CLASS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
}


class LabelledScores:
    """Scores the labelled rows of a ``table`` of predictions, but for patients that the model has seen.

    The table is indexed by file. Each row is a patient, slide or patch, as ``level`` says.
    """

    def __init__(
        self, job: Deployment, inputs: Inputs, table: pd.DataFrame, target: Target, level: str
    ) -> None:
        self._job, self._inputs, self._target, self._level = job, inputs, target, level
        seen = SeenPatients(job)
        self._roles, self._is_labelled = seen.roles(inputs), has_label(table, target).to_numpy()
        self._table, self._row_roles = table, self._roles[table.index].to_numpy()
        self._rows = table[self._is_labelled & (self._row_roles == "")]
        self._notices: list[str] = [
            Notice(f"The model does not list who {role} it, so all of these are taken to be new.")
            for role in ([TRAINED, ADAPTED] if job.model.adapters else [TRAINED])
            if role not in seen.known_roles
        ]

    def marked_table(self) -> pd.DataFrame:
        """The table, with a column by which `dgpath score` leaves out any seen patients."""
        is_new = self._row_roles == ""
        return self._table if is_new.all() else self._table.assign(split=np.where(is_new, "new", "train"))

    def write(self, stage: Path, metric: str | None, *, report: bool) -> None:
        """Print the score and write it, with its ``report``, if any rows have labels."""
        job, items = self._job, self._inputs.items
        consequence = " They are not scored." if self._is_labelled.any() else ""
        for message in seen_warnings(items, self._roles, consequence):
            warn(job.console, message)
        if self._rows.empty or not self._check_classes():
            return
        rows = self._rows.reset_index(drop=True)
        if rows["site"].any():
            rows["site"] = rows["site"].replace("", "(no site)")
        scores = score_table(rows, self._target, metric)
        left_out = {role: items["owner"][self._roles == role].nunique() for role in (TRAINED, ADAPTED)}
        record = {"format": SCORES_FORMAT, "task": self._target.task, **asdict(scores)}
        write_json(stage / SCORES, record | {"patients_left_out": left_out, "notes": self._notices})
        job.say("\n".join([*self._in_words(scores), *self._notices]))
        if report:
            self._write_report(rows, metric, stage)

    def _check_classes(self) -> bool:
        """Whether the labels can be scored. An unknown one may be another name for a class that is absent."""
        names = self._target.output_names
        if not (unknown := unknown_classes(self._rows, self._target)):
            return True
        lacks = f"The model has no class {some(quoted(unknown))}, only {some(names, 10)}."
        if not set(names) <= set(self._rows["label"]):
            warn(self._job.console, f"{lacks} Nothing is scored. Rename a class with --merge label:NEW=OLD.")
            return False
        self._notices.append(Notice("Labels that are none of the model's classes count as wrong.", lacks))
        return True

    def _in_words(self, scores: TableScore) -> list[str]:
        metric = self._target.metrics[scores.metric]
        rows = counted(len(self._rows), f"labelled {self._level}")
        within = " within sites" * (len(scores.by_site) > 1)
        title = metric.title[0].upper() + metric.title[1:]
        style = "{:.1%}" if metric.unit == "share" else "{:.3g}"
        score = _with_interval(style, scores.score, scores.low, scores.high)
        lines = [f"{title}{within} on {rows}, with its 95% interval: {score}."]
        lines += [scores.unscored] if scores.unscored else []
        if scores.positive:
            shares = (
                f"{title} {_with_interval('{:.0%}', scores.metrics[key], **scores.intervals[key])}"
                for key, title in _OF_THE_POSITIVE_CLASS.items()
            )
            lines.append(f"For {scores.positive}: {', '.join(shares)}.")
        return lines

    def _write_report(self, rows: pd.DataFrame, metric: str | None, stage: Path) -> None:
        from dgpath.report.page import write_validation  # Its figures take a second to import.

        model, inputs, card = self._job.model, self._inputs, self._job.model.card
        covariates = inputs.covariates.loc[inputs.items["id"][self._rows.index]].reset_index(drop=True)
        covariates = covariates.drop(columns=rows.columns, errors="ignore")
        results, predictions = table_results(
            rows.drop(columns=["x", "y"], errors="ignore").join(covariates),
            self._target,
            name=card.algorithm["name"] + " (adapted)" * bool(model.adapters),
            command="dgpath predict",
            metric=metric,
            labels=self._level,
            warnings=[*inputs.warnings, *self._notices, *probability_notices(self._target)],
        )
        results["cohort"]["synthetic"] = card.synthetic
        results["seen_sites"] = sorted(set(rows["site"]) & set(card.sites))
        results["left_out"] = [asdict(each) for each in self._left_out() if each.rows]
        results["model"] = {
            "algo": card.algorithm["name"],
            "encoder": card.encoder or (card.backbone or {}).get("name"),
            "sites": len(card.sites),
            "adapted": bool(model.adapters),
            "threshold": self._target.cutoff if isinstance(self._target, Classification) else None,
        }
        write_validation(results, predictions, stage)

    def _left_out(self) -> list[LeftOut]:
        """The files that are not scored, each under the first reason that applies."""
        items = self._inputs.items
        reasons = {
            "could not be scored": items["status"] != "ok",
            "no label": ~has_label(items, self._target),
            "used to train the model": self._roles == TRAINED,
            "used to adapt the model": self._roles == ADAPTED,
        }
        steps, is_kept = list(self._inputs.left_out), pd.Series(True, items.index)
        for reason, applies in reasons.items():
            files, patients = is_kept.sum(), items["owner"][is_kept].nunique()
            is_kept &= ~applies
            steps.append(
                LeftOut(reason, int(files - is_kept.sum()), patients - items["owner"][is_kept].nunique())
            )
        return steps


def probability_notices(target: Target) -> list[str]:
    """What a reader must know of the probabilities of a model that was stored without its class shares."""
    if not isinstance(target, Classification) or target.shares:
        return []
    return [
        Notice(
            "The probabilities assume equally common classes, so they overstate a rare one. This model was "
            "stored without its class shares: train it again to correct them."
        )
    ]


def _with_interval(style: str, value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return "undefined"
    return style.format(value) + (
        "" if low is None or high is None else f" ({style} to {style})".format(low, high)
    )
