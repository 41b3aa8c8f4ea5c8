"""Some sites' samples, opened for reading. What is not among those sites cannot be reached from here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from dgpath.bench.prepared import Prepared
from dgpath.data.samples import FlatReader, Reader, Units, starts_of
from dgpath.data.splits import DROPPED, HOLDOUT, split_fold
from dgpath.seeding import stream

_FIT_PATCHES = 256


class CachedFeatures:
    """A `Reader` over the sites' feature files, one after another, mapped and not loaded."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._arrays = [np.asarray(np.load(path, mmap_mode="r")) for path in paths]
        self._starts = starts_of(np.array([len(array) for array in self._arrays]))

    def read(self, positions: np.ndarray) -> np.ndarray:
        files = np.searchsorted(self._starts, positions, side="right") - 1
        rows = np.empty((len(positions), self._arrays[0].shape[1]), np.float32)
        for file in np.unique(files):
            rows[files == file] = self._arrays[file][positions[files == file] - self._starts[file]]
        return rows


@dataclass(frozen=True)
class OpenSites:
    """``items`` has the position of each item's first sample as ``start``."""

    items: pd.DataFrame
    views: list[Reader]

    @classmethod
    def of(
        cls,
        cohort: Prepared,
        items: pd.DataFrame,
        patch_size: int | None,
        features: dict[str, list[Path]] | None = None,
    ) -> "OpenSites":
        """``items`` must be whole sites, if their ``features`` are to be read."""
        views: list[Reader]
        if features:
            files = [features[site] for site in items["site"].unique()]
            # A site that only validates has no augmented views.
            count = max(map(len, files))
            views = [CachedFeatures([own[min(view, len(own) - 1)] for own in files]) for view in range(count)]
        else:
            views = [FlatReader(cohort.source(items, patch_size))]
        return cls(items.assign(start=starts_of(items["count"].to_numpy())), views)

    def units(self, rows: pd.DataFrame, classes: Sequence[str], sites: Sequence[str]) -> Units:
        labels, places = (
            pd.Index(classes).get_indexer(rows["label"]),
            pd.Index(sites).get_indexer(rows["site"]),
        )
        return Units(self.views, rows["start"].to_numpy(), rows["count"].to_numpy(), labels, places)

    def even_sample(self, rows: pd.DataFrame, limit: int, purpose: str) -> pd.DataFrame:
        """Up to ``limit`` single samples of ``rows``, spread evenly over sites, classes and slides."""
        units = self.units(rows, sorted(rows["label"].unique()), sorted(rows["site"].unique()))
        positions = np.sort(units.even_sample(limit, stream(purpose)).starts)
        owners = np.searchsorted(units.starts, positions, side="right") - 1
        return rows.iloc[owners].assign(start=positions, count=1)


def by_slide(rows: pd.DataFrame) -> pd.DataFrame:
    """One row a slide. Where the user overrode mixed labels, a slide takes its most frequent."""
    slides = rows.drop_duplicates("slide").set_index("slide", drop=False).rename_axis(None)
    sizes = (
        rows.groupby(["slide", "label"], observed=True)["count"]
        .sum()
        .sort_values(kind="stable")
        .reset_index()
    )
    labels = sizes.drop_duplicates("slide", keep="last").set_index("slide")["label"]
    return slides.assign(id=slides["slide"], label=labels, count=rows.groupby("slide")["count"].sum())


def patches_to_fit(cohort: Prepared, holdout: str | None, patch_size: int) -> np.ndarray:
    """The source sites' patches on which a fold's transforms are fitted; the same for every seed and arm."""
    sides = split_fold(cohort.items, holdout, 0, (0, 0))
    sources = OpenSites.of(cohort, cohort.items[(sides != HOLDOUT) & (sides != DROPPED)], patch_size)
    sample = sources.even_sample(sources.items.assign(label=""), _FIT_PATCHES, "fit transforms")
    return sources.views[0].read(sample["start"].to_numpy())
