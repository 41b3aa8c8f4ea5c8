"""A suite's forest plots: each comparison task by task, and all arms side by side."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dgpath.messages import counted
from dgpath.report import suite_listings, wording
from dgpath.report.drawing import COLOURS, PAGE_WIDTH, SOFT, Sheet, rows_in_parts
from dgpath.report.figures.forest_table import Bar, Plot, Row, draw_forest, limits_of
from dgpath.report.figures.forests import ARROWS
from dgpath.report.units import NumberFormat, whole

MOST_BY_TASK = 4
_TONES = {"better": COLOURS[0], "worse": COLOURS[5]}
_MARGIN, _SPACING, _NAME_ROOM = 0.14, 0.085, 1.6


def by_task(results: dict[str, Any]) -> Iterator[Sheet]:
    """For each of the best few comparisons: the difference on each task, and over all of them."""
    scale, numbers = suite_listings.scale_of(results), suite_listings.task_differences(results)
    for comparison in suite_listings.ranked(results)[:MOST_BY_TASK]:
        arm, baseline = comparison["algo"], comparison["baseline"]
        own = numbers[(numbers["algo"] == arm) & (numbers["baseline"] == baseline)]
        own = own.sort_values("delta", ascending=not scale.higher_is_better)
        tasks = own.astype(object).where(own.notna(), None).to_dict("records")
        rows = [_task_row(task["task"], task, scale) for task in tasks]
        overall = (
            own[["sites", "samples"]].sum().to_dict() | own[["baseline_score", "score"]].mean().to_dict()
        )
        label = f"Mean of {counted(len(tasks), 'task')}"
        rows.append(_task_row(label, overall | comparison, scale)._replace(kind="total"))
        # The widest few intervals would flatten the rest, so they may run off the axis.
        ends = [own["low"].quantile(0.15), own["high"].quantile(0.85)] if own["low"].notna().any() else []
        limits = _limits([*own["delta"], *ends], [comparison])
        sides = (f"{baseline} is better", f"{arm} is better")
        plot = Plot(limits, scale.factor, 0, f"Difference in {scale.difference_name}", _facing(sides, scale))
        columns = [
            "Sites",
            "n",
            *(name.replace("+", "\n+", 1) for name in (baseline, arm)),
            plot,
            "Difference (95% CI)",
        ]
        for part in rows_in_parts(rows, [row.label for row in rows], _NAME_ROOM):
            sheet = Sheet(own, width=PAGE_WIDTH, margin=_MARGIN)
            detail = f"{suite_listings.score_title(results)}: {suite_listings.gain(comparison, scale)}"
            _headline(sheet, suite_listings.verdict_phrase(comparison), detail)
            is_cut = draw_forest(sheet, "Task", columns, part, _SPACING)
            sheet.note(
                "A task's interval allows for other patients and seeds, and is coloured where it leaves out "
                f"zero. The diamond allows for {suite_listings.allowance(results)}.{ARROWS * is_cut}"
            )
            yield sheet


def by_arm(results: dict[str, Any]) -> Iterator[Sheet]:
    """Every comparison over tasks, the best first, with a dot for each task."""
    scale, comparisons = suite_listings.scale_of(results), suite_listings.ranked(results)
    if len(comparisons) < 2:
        return
    baselines = {comparison["baseline"] for comparison in comparisons}
    rows = []
    for each in comparisons:
        arm, ends = results["summary"][each["algo"]], (each["delta"], each["low"], each["high"])
        bar = Bar(*ends, _TONES.get(each["verdict"], SOFT), list(each["by_task"].values()))
        facts = [scale.score(arm["mean"]), suite_listings.rank(arm), f"{each['wins']}–{each['losses']}"]
        label = each["algo"] if len(baselines) == 1 else f"{each['algo']} vs {each['baseline']}"
        rows.append(Row(label, [*facts, bar, scale.with_interval(*ends, is_difference=True)]))
    rival = baselines.pop() if len(baselines) == 1 else "its baseline"
    if own := results["summary"].get(rival):
        rows.append(
            Row(rival, [scale.score(own["mean"]), suite_listings.rank(own), "", "", "baseline"], "total")
        )
    # A task far from the rest would flatten every interval, so the farthest few do not widen the axis.
    dots = [delta for each in comparisons for delta in each["by_task"].values()]
    limits = _limits(
        [*np.quantile(dots, [0.02, 0.98]), *(each["delta"] for each in comparisons)], comparisons
    )
    sides = _facing((f"worse than {rival}", f"better than {rival}"), scale)
    plot = Plot(limits, scale.factor, 0, f"Difference in {scale.difference_name}", sides)
    for part in rows_in_parts(rows, [row.label for row in rows], _NAME_ROOM):
        sheet = Sheet(suite_listings.verdict_numbers(results), width=PAGE_WIDTH, margin=_MARGIN)
        _headline(sheet, suite_listings.headline(results), suite_listings.score_title(results))
        columns: list[str | Plot] = ["Mean", "Rank", "Won–lost", plot, "Difference (95% CI)"]
        is_cut = draw_forest(sheet, "Arm", columns, part, _SPACING)
        sheet.note(
            "Dots are tasks, and those past the axis lie at its end. Squares are means over tasks, with 95% "
            f"intervals{wording.corrected(results)}; they are coloured where they leave out zero."
            + ARROWS
            * is_cut
        )
        yield sheet


def _task_row(label: str, task: dict[str, Any], scale: NumberFormat) -> Row:
    ends = task["delta"], task["low"], task["high"]
    counts = [whole(int(task[key])) for key in ("sites", "samples")]
    scores = [scale.score(task[key]) for key in ("baseline_score", "score")]
    bar = Bar(*ends, _TONES.get(task["verdict"], SOFT))
    return Row(label, [*counts, *scores, bar, scale.with_interval(*ends, is_difference=True)])


def _limits(on_tasks: list[float], comparisons: list[dict[str, Any]]) -> tuple[float, float]:
    """An axis for the tasks' values and the intervals over tasks. Those of very few tasks run off it."""
    reach = 2 * max(map(abs, on_tasks))
    ends = [each[end] for each in comparisons for end in ("low", "high") if each[end] is not None]
    return limits_of([0, *on_tasks, *np.clip(ends, -reach, reach)])


def _facing(worse_and_better: tuple[str, str], scale: NumberFormat) -> tuple[str, str]:
    return worse_and_better if scale.higher_is_better else (worse_and_better[1], worse_and_better[0])


def _headline(sheet: Sheet, sentence: str, detail: str) -> None:
    sheet.paragraph(sentence.removesuffix("."), size=9.5, weight="bold")
    sheet.paragraph(detail, color=SOFT)
    sheet.bottom += 0.09
