"""What a suite's tables and sentences say. The terminal, the page and the figures all use these."""

from collections import Counter
from typing import Any

import pandas as pd

from dgpath.messages import counted
from dgpath.report import wording
from dgpath.report.listings import MEAN, Listing
from dgpath.report.units import MISSING, NumberFormat, whole

_TASK_COLUMNS = ["algo", "baseline", "task", "sites", "samples", "baseline_score", "score"]


def scale_of(results: dict[str, Any]) -> NumberFormat:
    """How the suite's metric is written."""
    if results["metric"] is None:  # Every task failed.
        return NumberFormat("", "score", 1, 3, True, None)
    means = {name: {"mean": {results["metric"]: arm["mean"]}} for name, arm in results["summary"].items()}
    return NumberFormat.of(results | {"summary": means})


def is_synthetic(results: dict[str, Any]) -> bool:
    return any(task["synthetic"] for task in results["tasks"].values())


def ranked(results: dict[str, Any]) -> list[dict[str, Any]]:
    """The comparisons that could be made, the largest gain first."""
    scale, made = scale_of(results), [each for each in results["comparisons"] if each["delta"] is not None]
    return sorted(made, key=lambda comparison: -scale.merit(comparison["delta"]))


def rank(arm: dict[str, Any]) -> str:
    return MISSING if arm["rank"] is None else f"{arm['rank']:.1f}"


def score_title(results: dict[str, Any]) -> str:
    scale = scale_of(results)
    direction = "" if scale.higher_is_better else " (lower is better)"
    return f"{scale.title}{direction} within held-out sites{', synthetic data' * is_synthetic(results)}"


def headline(results: dict[str, Any]) -> str:
    """The suite's outcome in one sentence."""
    comparisons, tasks = ranked(results), counted(len(results["tasks"]), "task")
    if len(comparisons) == 1:
        return f"{verdict_phrase(comparisons[0])} ({gain(comparisons[0], scale_of(results))})."
    if not comparisons:
        return "No two arms could be compared, so there is no verdict."
    tally = Counter(comparison["verdict"] for comparison in comparisons)
    outcome = ", ".join(f"{tally[word]} {word}" for word in wording.VERDICTS if tally[word])
    baselines, count = {comparison["baseline"] for comparison in comparisons}, len(comparisons)
    what = f"{count} arms against {baselines.pop()}" if len(baselines) == 1 else f"{count} comparisons"
    return f"{wording.reservation(comparisons)}{what} over {tasks}: {outcome}."


def verdict_phrase(comparison: dict[str, Any]) -> str:
    verdict, tasks = wording.VERDICTS[comparison["verdict"]], counted(len(comparison["by_task"]), "task")
    outcome = f"{comparison['algo']} {verdict} {comparison['baseline']} over {tasks}"
    return wording.reservation([comparison]) + outcome


def gain(comparison: dict[str, Any], scale: NumberFormat) -> str:
    points = f"{scale.difference(comparison['delta'])}{' points' * (scale.factor == 100)}"
    return f"{points}, ahead on {counted(comparison['wins'], 'task')}"


def allowance(results: dict[str, Any]) -> str:
    """What the intervals over tasks allow for. One task cannot show how tasks differ."""
    is_single = all(each["tasks"] < 2 for each in results["comparisons"])
    return ("other patients of this one task" if is_single else "other tasks") + wording.corrected(results)


def caveats(results: dict[str, Any]) -> list[str]:
    failed = [failure["task"] for failure in results["failures"]]
    notes = [f"Failed, in whole or in part: {wording.listed(failed)}."] if failed else []
    return [*results["scoring"]["notes"], *notes]


def task_scores(results: dict[str, Any]) -> Listing:
    """A row for each task and a column for each arm."""
    scale, numbers, arms = scale_of(results), score_numbers(results), results["summary"]
    rows = [
        [name, *map(whole, _sizes(task)), *(scale.score(_score(results, task, arm)) for arm in arms)]
        for name, task in results["tasks"].items()
    ]
    sizes = [whole(int(numbers[key].sum())) for key in ("sites", "samples")]
    totals = [
        [MEAN, *sizes, *(scale.score(arm["mean"]) for arm in arms.values())],
        ["Mean rank", "", "", *map(rank, arms.values())],
    ]
    note = "Sites: those that were held out and scored. n: their scored samples. Rank 1 is best."
    return Listing(
        score_title(results), ["Task", "Sites", "n", *arms], rows, totals, note=note, numbers=numbers
    )


def arm_scores(results: dict[str, Any]) -> Listing:
    """A row for each arm and a column for each task, the best arm first."""
    scale, tasks = scale_of(results), results["tasks"]
    arms = sorted(results["summary"].items(), key=lambda arm: -scale.merit(arm[1]["mean"]))
    rows = [
        [
            name,
            scale.score(arm["mean"]),
            rank(arm),
            *(scale.score(_score(results, task, name)) for task in tasks.values()),
        ]
        for name, arm in arms
    ]
    return Listing(score_title(results), ["Arm", MEAN, "Rank", *tasks], rows, note="Rank 1 is best.")


def verdicts(results: dict[str, Any]) -> Listing:
    scale, rows = scale_of(results), []
    for each in sorted(results["comparisons"], key=lambda comparison: -scale.merit(comparison["delta"])):
        arm = results["summary"][each["algo"]]
        names = [f"{each['algo']} vs {each['baseline']}", each["verdict"] or "not compared"]
        record = [scale.score(arm["mean"]), rank(arm), f"{each['wins']}–{each['losses']}"]
        rows.append([*names, *record, scale.difference(each["delta"]), scale.span(each)])
    header = ["Arm vs baseline", "Verdict", MEAN, "Rank", "W–L", "Diff.", "95% interval"]
    note = (
        f"Differences are in {scale.difference_name}. Their intervals allow for {allowance(results)}. "
        "W–L: the tasks won and lost."
    )
    return Listing(
        "Verdicts over tasks", header, rows, text_columns=2, note=note, numbers=verdict_numbers(results)
    )


def score_numbers(results: dict[str, Any]) -> pd.DataFrame:
    rows = [
        [name, *_sizes(task), *(_score(results, task, arm) for arm in results["summary"])]
        for name, task in results["tasks"].items()
    ]
    return pd.DataFrame(rows, columns=wording.distinct(["task", "sites", "samples", *results["summary"]]))


def verdict_numbers(results: dict[str, Any]) -> pd.DataFrame:
    columns = [
        "algo",
        "baseline",
        "metric",
        "verdict",
        "mean",
        "rank",
        "wins",
        "losses",
        "delta",
        "low",
        "high",
    ]
    return pd.DataFrame(
        [each | results["summary"][each["algo"]] for each in results["comparisons"]], columns=columns
    )


def task_differences(results: dict[str, Any]) -> pd.DataFrame:
    """Each comparison on each task that took part in it."""
    rows = []
    for comparison in results["comparisons"]:
        pair = comparison["algo"], comparison["baseline"]
        for name, delta in comparison["by_task"].items():
            task = results["tasks"][name]
            own: dict[str, Any] = next(
                (each for each in task["comparisons"] if (each["algo"], each["baseline"]) == pair), {}
            )
            scores = [_score(results, task, arm) for arm in reversed(pair)]
            rows.append(
                [*pair, name, *_sizes(task), *scores, delta, *map(own.get, ("low", "high", "verdict"))]
            )
    return pd.DataFrame(rows, columns=[*_TASK_COLUMNS, "delta", "low", "high", "verdict"])


def task_verdict(task: dict[str, Any], arm: str) -> str:
    """The verdict on ``arm`` against its first baseline, on this task alone."""
    return next((each["verdict"] or "" for each in task["comparisons"] if each["algo"] == arm), "")


def _score(results: dict[str, Any], task: dict[str, Any], arm: str) -> float | None:
    """A task with a metric of its own has no place in the suite's tables."""
    is_scored = arm in task["summary"] and task["metric"] == results["metric"]
    return task["summary"][arm]["mean"][task["metric"]] if is_scored else None


def _sizes(task: dict[str, Any]) -> tuple[int, int]:
    """The task's held-out sites, and their samples."""
    sites = {site: own["samples"] for arm in task["summary"].values() for site, own in arm["by_site"].items()}
    return len(sites), sum(sites.values())
