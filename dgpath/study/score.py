"""`dgpath score` from start to end."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from dgpath.cohort.targets import TARGETS, Classification
from dgpath.cohort.targets.decision import ThresholdRule, positive_class
from dgpath.evaluation.characteristics import is_characteristic
from dgpath.evaluation.imported.calls import with_calls
from dgpath.evaluation.imported.inputs import Input, complete_inputs, read_input
from dgpath.evaluation.imported.layouts import Reading
from dgpath.evaluation.imported.matching import (
    common_classes,
    find_arms,
    joined_rows,
    match_arms,
    with_source_mean,
)
from dgpath.evaluation.returned import ScoreResult
from dgpath.evaluation.stored import PREDICTIONS_FILE, RESULTS_FILE, write_results
from dgpath.evaluation.subgroups import parse_by
from dgpath.evaluation.tables import matched_results
from dgpath.messages import InputError, Notice, counted, make_console, some, unknown_name, warn
from dgpath.report.terminal import print_results
from dgpath.storage import OutputFolder
from dgpath.tables.titles import column_key

Table: TypeAlias = str | Path | pd.DataFrame

_STUDY_SETTINGS: dict[str, Any] = {
    "metric": None,
    "by": [],
    "min_class_count": 1,
    "fbeta": 1.0,
    "positive": None,
}


def score(
    tables: Table | Sequence[Table] | Mapping[str, Table],
    out: str | Path | None = None,
    *,
    baseline: str | None = None,
    metric: str | None = None,
    positive: str | None = None,
    threshold: str | float | None = None,
    by: str | Sequence[str] = (),
    manifest: str | Path | None = None,
    clinical: str | Path | None = None,
    site_column: str | None = None,
    patient_column: str | None = None,
    label_column: str | None = None,
    task: str | None = None,
    logits: bool = False,
    min_class_count: int | None = None,
    report: bool = True,
    quiet: bool = False,
) -> ScoreResult:
    """Score predictions site by site and compare their arms, as ``dgpath score`` does.

    Args:
        tables: Tables of predictions (paths or DataFrames), finished studies, or folders of CLAM's or
            STAMP's folds. A mapping's keys name the arms of tables that have no ``algo`` column.
        out: The folder for results.json and the report. Without one, nothing is written.
        baseline: The arm that the others are compared with. Default: ``erm``, or else the first.
        metric: What the verdict is about. Default: a study's own, or else the task's first.
        positive: The class that sensitivity is about. Default: one called yes or 1, else the rarer of two.
        threshold: ``balanced``, ``sensitivity:0.9``, ``specificity:0.9`` or a probability. Each site's is set
            on the other sites. Default: the tables' own calls, or else the likeliest class.
        by: Subgroups, each as ``COLUMN`` or ``COLUMN:CUT``.
        manifest: A table with the site, patient or ``by`` columns of each slide, where ``tables`` lack them.
        clinical: The same for each patient.
        site_column: The column with the site, where it has no usual name.
        patient_column: The column with the patient, likewise.
        label_column: The column with the truth, or the outcome to score where a table has several.
        task: ``classification``, ``regression`` or ``survival``. Default: what the columns say.
        logits: The tables hold logits in place of probabilities.
        min_class_count: Classes with fewer samples at a site are left out of its score.
        report: Whether to write report.html, with its figures and tables.
        quiet: Print nothing.

    Wrong input raises `InputError`.

    >>> table = pd.DataFrame({"id": range(4), "site": "A", "label": [*"aabb"], "p_a": [1, 0.4, 0.3, 0]})
    >>> score(table.assign(p_b=1 - table["p_a"]), quiet=True).summary["model"]["mean"]["accuracy"]
    0.75
    """
    by = [by] if isinstance(by, str) else list(by)
    named = {"site": site_column, "patient": patient_column, "label": label_column}
    flags: dict[str, Any] = {
        "out": out,
        "baseline": baseline,
        "metric": metric,
        "positive": None if positive is None else str(positive),
        "threshold": None if threshold is None else str(ThresholdRule.parse(threshold)),
        "by": by,
        "manifest": manifest,
        "clinical": clinical,
        **{f"{role}_column": name for role, name in named.items()},
        "task": task,
        "logits": logits or None,
        "min_class_count": min_class_count,
    }
    if task is not None and task not in TARGETS:
        raise unknown_name("task", task, TARGETS)
    if min_class_count is not None and min_class_count < 1:
        raise InputError("--min-class-count must be 1 or more.")
    given = list(_named(tables))
    if not given:
        raise InputError("Name a table of predictions, or a study's folder.")
    others = [Path(path).expanduser() for path in (manifest, clinical) if path]
    console = make_console(quiet=quiet)
    folder = None if out is None else OutputFolder(out, "score", console)
    if folder:
        paths = [Path(each) for _, each in given if isinstance(each, str | Path)]
        paths += [path / RESULTS_FILE for path in paths]  # An input may be a study's folder.
        folder.check(RESULTS_FILE, PREDICTIONS_FILE, inputs=[*others, *paths])

    reading = Reading({role: name for role, name in named.items() if name}, task, flags["positive"], logits)
    inputs = complete_inputs([read_input(each, name, reading) for name, each in given], others, by, reading)
    for each in inputs:
        console.print(f"Read {each.source} {each.how_read}.", soft_wrap=True)
    results, predictions = _score_inputs(inputs, flags, _command(given, flags), reading.warnings)
    if folder:
        if (folder.path / RESULTS_FILE).exists():
            folder.move_to_history(RESULTS_FILE, PREDICTIONS_FILE, "report.html")
        OutputFolder(folder.path, "report").remove("figures", "tables")
        results = write_results(folder, results, {PREDICTIONS_FILE: predictions})
    del predictions
    for message in reading.warnings:
        warn(console, message)
    if not quiet:
        print_results(console, results)
    if folder and report:
        from dgpath.report.page import write_report  # Not at the top: it brings matplotlib.

        with console.status("Writing the report"):
            console.print(f"Report: {write_report(folder.path, console=console)}", soft_wrap=True)
    if folder:
        console.print(f"Results: {folder.path}", soft_wrap=True)
    return ScoreResult(folder.path if folder else None, results)


def _named(tables: Table | Sequence[Table] | Mapping[str, Table]) -> Iterator[tuple[str | None, Table]]:
    if isinstance(tables, str | Path | pd.DataFrame):
        yield None, tables
    elif isinstance(tables, Mapping):
        yield from ((str(name), table) for name, table in tables.items())
    else:
        for number, each in enumerate(tables, 1):
            yield f"model{number}" if isinstance(each, pd.DataFrame) else None, each


def _score_inputs(
    inputs: Sequence[Input], given: dict[str, Any], command: str, warnings: list[str]
) -> tuple[dict[str, Any], pd.DataFrame]:
    """Scored results and their predictions. Settings that are not ``given`` are the first study's, if any."""
    task = given["task"] or inputs[0].task
    if odd := next((each for each in inputs if each.task != task), None):
        fix = "Check it, or drop --task." if given["task"] else f"Score it apart from {inputs[0].source}."
        raise InputError(f"{odd.source} has the columns of {odd.task}, not of {task}. {fix}")
    studies = [each.study.results for each in inputs if each.study]
    stored, is_one_study = studies[0]["config"] if studies else {}, len(inputs) == len(studies) == 1
    config = {key: given.get(key) or stored.get(key, default) for key, default in _STUDY_SETTINGS.items()}
    config["metric"] = TARGETS[task].metric_key(config["metric"])
    known = dict.fromkeys(name for each in inputs for name in (*each.covariates, *each.rows))
    by_columns = [name for text in config["by"] if (name := parse_by(text, known)[0]) != "site"]
    usual = {column_key(name): name for name in (*reversed(known), *by_columns) if is_characteristic(name)}
    covariates = list(dict.fromkeys([*by_columns, *usual.values()]))

    inputs, classes = common_classes(inputs)
    arms = find_arms(inputs, given["baseline"])
    table = joined_rows(arms.inputs, covariates, warnings)
    table = match_arms(table, task, {arm["name"]: arm["fixed"] for arm in arms.records}, by_columns, warnings)
    samples = table[~table.duplicated(["holdout", "id"])]
    target = TARGETS[task].for_scoring(classes) if classes else TARGETS[task].of(samples)
    if isinstance(target, Classification):
        counts = samples["label"].value_counts().reindex(classes, fill_value=0).to_dict()
        target = replace(target, positive=positive_class(counts, config["positive"]))
        table, rule = _decided(table, target, given["threshold"], studies[0] if is_one_study else None)
        config |= {"positive": target.positive, "threshold": rule}
    elif flag := next((name for name in ("positive", "threshold") if given[name]), None):
        raise InputError(f"--{flag} is for classes, and these predictions are for {task}. Leave it out.")
    if "source_mean" in target.number_columns:
        table = with_source_mean(table, warnings)
    if len(studies) < len(inputs):
        warnings += _patient_warnings(samples)

    labels = "patient" if samples["id"].equals(samples["patient"]) else "slide"
    labels = "patch" if samples.duplicated(["holdout", "slide"]).any() else labels
    return matched_results(
        table,
        target,
        command=command,
        config=config | {"baseline": arms.baseline, "inputs": [each.source for each in inputs]},
        cohort={
            "name": some(list(dict.fromkeys(each.name for each in inputs))),
            "synthetic": any(study["cohort"]["synthetic"] for study in studies),
            "labels": studies[0]["cohort"]["labels"] if studies else labels,
            "warnings": warnings,
        },
        by_columns=by_columns,
        source_predictions=arms.source_predictions(target.number_columns),
        seen_sites=sorted({site for each in inputs for site in each.seen_sites}),
        arms=arms.records,
    )


def _decided(
    table: pd.DataFrame, target: Classification, rule: str | None, study: Mapping[str, Any] | None
) -> tuple[pd.DataFrame, str | None]:
    """``table`` with the calls of ``rule``, and the rule that its calls then follow, where that is known."""
    if rule:
        return with_calls(table, target, ThresholdRule.parse(rule)), rule
    if study is None or study["config"]["positive"] != target.positive:
        return table, None
    keys = ["algo", "seed", "holdout"]
    thresholds = pd.DataFrame(study["runs"], columns=[*keys, "threshold"])
    return table.merge(thresholds, "left", keys), study["config"]["threshold"]


def _patient_warnings(samples: pd.DataFrame) -> list[str]:
    warnings: list[str] = []
    unnamed = samples["patient"] == ""
    # Without slides either, the verdict says that there is nothing to resample.
    if len(ids := samples["id"][unnamed & (samples["slide"] != "")]):
        message = f"No patient is named for {counted(len(ids), 'row')}, so each slide counts as a patient."
        advice = (
            "If a patient has several, add a 'patient' column or --manifest, or the intervals are too narrow."
        )
        warnings.append(Notice(message, advice))
    visits = samples.loc[~unnamed, ["patient", "holdout"]].drop_duplicates()["patient"]
    if len(shared := visits[visits.duplicated()].unique()):
        message = (
            f"{counted(len(shared), 'patient id')} occur at several sites, and count as different people."
        )
        warnings.append(Notice(message, f"They are {some(shared)}."))
    return warnings


def _command(given: Sequence[tuple[str | None, Table]], flags: Mapping[str, Any]) -> str:
    words = [
        "dgpath",
        "score",
        *("<a DataFrame>" if isinstance(each, pd.DataFrame) else str(each) for _, each in given),
    ]
    for name, value in flags.items():
        for each in value if isinstance(value, list) else [] if value is None else [value]:
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if each is True else [flag, str(each)]
    return shlex.join(words)
