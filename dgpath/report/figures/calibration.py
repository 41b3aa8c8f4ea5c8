"""Whether a class is as common as its predicted probability says."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.calibration import calibration_curve

from dgpath.report import wording
from dgpath.report.figures.arms import featured_arms, left_out_note
from dgpath.report.figures.roc import class_title, shown_classes, unit_square
from dgpath.report.sheet import Sheet, in_parts

_ENOUGH_FOR_TEN_BINS = 2000


def calibration_curves(results: dict[str, Any], rows: pd.DataFrame) -> Iterator[Sheet]:
    """A panel for each class, over all held-out sites."""
    classes, styles = shown_classes(results, rows), featured_arms(results)
    bins = 10 if wording.scored_total(results) >= _ENOUGH_FOR_TEN_BINS else 5
    for part in in_parts(classes):
        curves = {(name, arm): _curve(rows, arm, name, bins) for name in part for arm in styles}
        sheet = Sheet(pd.concat(curves.values()))
        sheet.legend(styles)
        titles = [class_title(name, classes, rows)[:2] for name in part]
        for axes, name in zip(
            sheet.grid(titles, "Predicted probability", "Observed share"), part, strict=True
        ):
            unit_square(axes)
            for arm, style in styles.items():
                x, y, samples = curves[name, arm][["predicted", "observed", "samples"]].to_numpy().T
                axes.plot(x, y, linewidth=0.9, **style)[0].set_marker("")
                look = {"color": style["color"], "marker": style["marker"], "linewidths": 0}
                axes.scatter(x, y, 4 + 36 * samples / samples.sum(), clip_on=False, zorder=3, **look)
        seeds = wording.seed_count(results)
        sheet.note(
            f"{wording.sample_size(results)}{f', {seeds} seeds together' * (seeds > 1)}, in {bins} bins of "
            f"equal width. Larger marks hold more.{left_out_note(results)}"
        )
        yield sheet


def _curve(rows: pd.DataFrame, arm: str, name: str, bins: int) -> pd.DataFrame:
    own = rows.loc[rows["algo"] == arm, ["seed", "label", f"p_{name}"]]
    probability = own[f"p_{name}"].to_numpy().clip(0, 1)
    observed, predicted = calibration_curve((own["label"] == name).to_numpy(), probability, n_bins=bins)
    counts = np.bincount(np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], probability))
    samples = counts[counts > 0] / own["seed"].nunique()
    return pd.DataFrame(
        {"class": name, "algo": arm, "predicted": predicted, "observed": observed, "samples": samples}
    )
