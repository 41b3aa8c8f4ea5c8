"""The figures of scores: differences by site, ROC curves, confusion matrices and training curves."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dgpath.evaluation.metrics import roc_points
from dgpath.evaluation.scoring import ScoredRows
from dgpath.report.drawing import COLOURS, FAINT, INK, add_legend, panels, starts_row, wrapped

_MOST_COLOURED = 5
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
_MOST_NUMBERED_CLASSES = 10
# The lines of a figure: {held-out site: {arm: (x, y)}}.
_Curves = dict[str, dict[str, tuple[Any, Any]]]


def axis_limit(comparisons: list[dict[str, Any]]) -> float:
    """Where bars are cut. With few sites the new-site interval is so wide that it would flatten the rest."""
    sizes = [0.0]
    for comparison in comparisons:
        intervals = [comparison["these_sites"], *comparison["site_intervals"].values()]
        sizes += [abs(interval[end]) for interval in intervals if interval for end in ("low", "high")]
        sizes += map(abs, comparison["by_site"].values())
    return 2 * max(sizes) or 1.0


def forest(results: dict[str, Any]) -> Figure | None:
    """A panel per comparison: the difference at each site, and below them both intervals of the mean."""
    comparisons = [comparison for comparison in results["comparisons"] if comparison["by_site"]]
    if not comparisons:
        return None
    sites = results["holdouts"]
    heights = [*range(len(sites)), len(sites) + 0.5, len(sites) + 1.5]
    labels = [*map(wrapped, sites), "Mean, these sites", "Mean, a new site"]
    row_height = 0.3 if any("\n" in label for label in labels) else 0.19
    figure, axes = panels(
        [f"{comparison['algo']} − {comparison['baseline']}" for comparison in comparisons],
        (3.4 if len(comparisons) < 3 else 2.2, row_height * len(heights) + 0.7),
        (1.6, 0.6),
    )
    limit, reach = 100 * axis_limit(comparisons), [0.0]
    for panel, comparison in zip(axes, comparisons, strict=True):
        rows = [(comparison["by_site"].get(site), comparison["site_intervals"].get(site)) for site in sites]
        rows += [(comparison["delta"], comparison[name]) for name in ("these_sites", "new_site")]
        panel.axvline(0, color=FAINT, linewidth=1)
        for height, (delta, interval) in zip(heights, rows, strict=True):
            is_mean = height > len(sites)
            if delta is None or (is_mean and not interval):
                continue
            ends = [100 * interval[end] for end in ("low", "high")] if interval else [100 * delta] * 2
            colour, marker, width = (COLOURS[0], "D", 2.2) if is_mean else (INK, "o", 1)
            for end, arrow in zip(ends, "<>", strict=True):
                if abs(end) > limit:
                    panel.plot(np.sign(end) * limit, height, color=colour, marker=arrow, ms=6)
            ends = np.clip(ends, -limit, limit).tolist()
            line = [ends[0], 100 * delta, ends[1]]
            panel.plot(line, [height] * 3, color=colour, marker=marker, markevery=[1], lw=width, ms=4.5)
            reach += ends
    pad = 0.05 * np.ptp(reach) + 0.5
    for panel in axes:
        panel.set(xlim=(min(reach) - pad, max(reach) + pad), ylim=(heights[-1] + 0.7, -0.7))
        panel.set_yticks(*((heights, labels) if starts_row(panel) else ([],)))
        panel.tick_params(left=False)
        panel.spines["left"].set_visible(False)
    figure.supxlabel("Difference in points (right of zero: the arm is ahead)", fontsize=9)
    return figure


def roc_curves(results: dict[str, Any], scored: ScoredRows) -> Figure | None:
    """A panel per site: each arm's one-against-rest curve, averaged over classes and seeds."""
    rates: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for (arm, _, site), rows in scored.rows.items():
        label = scored.label[rows]
        if len(present := np.unique(label)) > 1:
            for index in present:
                false, true = roc_points(label == index, scored.probabilities[rows, index])
                rates[site][arm].append(np.interp(_FALSE_POSITIVE_RATES, false, true))
    curves: _Curves = {
        site: {
            arm: (np.r_[0, _FALSE_POSITIVE_RATES], np.r_[0, np.mean(true, 0)]) for arm, true in arms.items()
        }
        for site, arms in rates.items()
    }
    figure = _curves_by_site(results, curves, "False positive rate", "True positive rate")
    for panel in figure.axes if figure else []:
        panel.plot([0, 1], [0, 1], ":", color=FAINT, linewidth=1)
        panel.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    return figure


def training_curves(results: dict[str, Any], quantity: str, label: str) -> Figure | None:
    """A panel per fold: each arm's ``quantity`` ("loss" or "validation") by step, averaged over seeds."""
    points = pd.DataFrame(
        [
            (run["holdout"], run["algo"], entry["step"], entry[quantity])
            for run in results["runs"]
            for entry in run["history"]
            if entry.get(quantity) is not None
        ],
        columns=["site", "arm", "step", "value"],
    )
    curves: _Curves = defaultdict(dict)
    for (site, arm), rows in points.groupby(["site", "arm"]):
        mean = rows.groupby("step")["value"].mean()
        curves[site][arm] = mean.index.to_numpy(), mean.to_numpy()
    return _curves_by_site(results, curves, "Step", label)


def _curves_by_site(results: dict[str, Any], curves: _Curves, x_label: str, y_label: str) -> Figure | None:
    sites = [site for site in results["holdouts"] if site in curves]
    if not sites:
        return None
    arms = [arm for arm in _best_first(results) if any(arm in curves[site] for site in sites)]
    styles: dict[str, dict[str, Any]] = {
        arm: {"color": colour, "linewidth": 1.5, "linestyle": "--" if arm == "erm" else "-", "zorder": 3}
        for arm, colour in zip(arms[:_MOST_COLOURED], (INK, *COLOURS), strict=False)
    }
    other = {"color": FAINT, "linewidth": 0.7}
    figure, axes = panels(sites, (2.15, 2.1), (1.9, 0.6))
    for panel, site in zip(axes, sites, strict=True):
        for arm, (x, y) in curves[site].items():
            panel.plot(x, y, marker="o" if len(x) == 1 else "", **styles.get(arm, other))
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for panel in axes[1:]:
        panel.sharey(axes[0])
        panel.tick_params(labelleft=starts_row(panel))
    axes[0].autoscale()
    figure.supxlabel(x_label, fontsize=9)
    figure.supylabel(y_label, fontsize=9)
    rest = len(arms) - len(styles)
    add_legend(figure, [*styles.items(), *([(f"{rest} more, which scored lower", other)] if rest else [])])
    return figure


def _best_first(results: dict[str, Any]) -> list[str]:
    """ERM, then the other arms from the highest mean score down."""
    metric, summary = results["config"]["metric"], results["summary"]
    return sorted(summary, key=lambda arm: (arm != "erm", -(summary[arm]["mean"][metric] or 0)))


def confusion_matrices(results: dict[str, Any]) -> Figure | None:
    """A panel per arm: held-out samples of all sites and seeds, as per cent of their true class."""
    classes = results["cohort"]["classes"]
    counts: dict[str, Any] = {arm["name"]: 0 for arm in results["arms"]}
    for run in results["runs"]:
        counts[run["algo"]] += np.array(run["metrics"]["confusion"] or 0)
    counts = {arm: matrix for arm, matrix in counts.items() if np.any(matrix)}
    if not counts:
        return None
    side = float(np.clip(0.32 * len(classes), 1.7, 5))
    most = max(1, int(9 / side))
    figure, axes = panels(list(counts), (side, side + 0.3), (1.5, 1.3), most)
    last_row = max(index for index, panel in enumerate(axes) if starts_row(panel))
    names, edges = [wrapped(name, 18) for name in classes], np.arange(len(classes) + 1) - 0.5
    for index, (panel, matrix) in enumerate(zip(axes, counts.values(), strict=True)):
        totals = matrix.sum(1, keepdims=True)
        shares = 100 * matrix / np.where(totals, totals, np.nan)
        panel.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=100)
        panel.set(xticks=[], yticks=[], ylim=(edges[-1], edges[0]))
        panel.spines[:].set_visible(False)
        if starts_row(panel):
            panel.set_yticks(range(len(classes)), names)
        if index >= last_row:
            panel.set_xticks(range(len(classes)), names, rotation=40, ha="right", rotation_mode="anchor")
        if len(classes) <= _MOST_NUMBERED_CLASSES:
            for row, column in np.argwhere(np.isfinite(shares)):
                share = shares[row, column]
                colour = "white" if share > 60 else INK
                panel.text(
                    column, row, f"{share:.0f}", ha="center", va="center", color=colour, in_layout=False
                )
    figure.supxlabel("Predicted class", fontsize=9)
    figure.supylabel("True class", fontsize=9)
    return figure
