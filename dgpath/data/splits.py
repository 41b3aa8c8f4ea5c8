"""Which patients train, validate and test in a fold."""

import numpy as np
import pandas as pd

from dgpath.seeding import stream

TRAIN, VALIDATION, TEST, HOLDOUT, DROPPED = "train", "validation", "test", "holdout", "dropped"


def groups_of(items: pd.DataFrame) -> pd.Series:
    """What must stay on one side of a split: the patient, else the slide, else nothing (``""``)."""
    return items["patient"].where(items["patient"] != "", items["slide"])


def split_fold(
    items: pd.DataFrame, holdout: str | None, seed: int, shares: tuple[float, float]
) -> np.ndarray:
    """Each item's side. ``shares`` are the validation and test shares of each source site and class.

    Of the held-out site only the patients' ids are read: those patients are dropped from the source sites.
    """
    groups = groups_of(items)
    is_held_out = items["site"] == holdout
    is_dropped = ~is_held_out & (groups != "") & groups.isin(groups[is_held_out].unique())
    is_source = (~is_held_out & ~is_dropped).to_numpy()
    sides = np.full(len(items), HOLDOUT, dtype=object)
    sides[is_dropped.to_numpy()] = DROPPED
    if "split" in items:
        sides[is_source] = items["split"].to_numpy()[is_source]
    else:
        sources = items.loc[is_source, ["site", "label"]].assign(
            group=groups.where(groups != "", items["id"])[is_source]
        )
        sides[is_source] = _split_sources(sources, seed, shares)
    return sides


def _split_sources(rows: pd.DataFrame, seed: int, shares: tuple[float, float]) -> np.ndarray:
    codes, names = pd.factorize(rows["group"], sort=True)
    rows = rows.assign(group=codes, label=rows["label"].str.casefold())
    # A patient with several labels or sites is filed under the first site, and the class rarest there.
    rows["frequency"] = rows.groupby(["site", "label"], observed=True)["group"].transform("size")
    homes = rows.sort_values(["group", "site", "frequency", "label"]).drop_duplicates("group")
    side_of_group = np.full(len(names), TRAIN, dtype=object)
    for (site, label), stratum in homes.groupby(["site", "label"], observed=True):
        shuffled = stream(seed, "split", site, label).permutation(stratum["group"].to_numpy())
        validation, test = _sizes(len(shuffled), shares)
        side_of_group[shuffled[:validation]] = VALIDATION
        side_of_group[shuffled[validation : validation + test]] = TEST
    return side_of_group[codes]


def _sizes(count: int, shares: tuple[float, float]) -> tuple[int, int]:
    """With few patients, the first trains, the second validates and the third tests."""
    validation, test = (max(1, round(count * share)) if share else 0 for share in shares)
    validation = min(validation, count - 1)
    return validation, min(test, count - 1 - validation)
