"""Some of a cohort's rows, opened for reading. Other sites cannot be reached from here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from dgpath.cohort.cohort import Cohort
from dgpath.cohort.patch_files import PatchFiles, StoredPatches
from dgpath.cohort.patients import groups_of
from dgpath.cohort.samples import ArrayReader, FlatReader, Metadata, Reader, SampleSource, Units, starts_of
from dgpath.cohort.targets import TARGETS, Target
from dgpath.features.files.reading import FeatureFiles
from dgpath.seeding import stream

KEPT_BYTES = 2**29
_FIT_PATCHES = 256


class KeptFeatures:
    """A `SampleSource` of feature files, of which some stay in memory once they have been read.

    The smallest of a cohort's files stay, as many as fit in `KEPT_BYTES`, since their rows are drawn again
    soonest. Of the others, only the rows that are asked for are read.
    """

    def __init__(self, files: FeatureFiles, cohort: Cohort, kept: dict[str, np.ndarray]) -> None:
        self._files, self._kept, self.counts, self.coords = files, kept, files.counts, files.coords
        by_size = cohort.items.sort_values("count", kind="stable")
        fitting = by_size["path"][by_size["count"].cumsum() * files.width * 4 <= KEPT_BYTES]
        self._stays = pd.Index(files.paths).isin(fitting)

    def read(self, items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        features = np.empty((len(items), self._files.width), np.float32)
        for start, end in pairwise([*np.flatnonzero(np.diff(items, prepend=-1)).tolist(), len(items)]):
            if self._stays[item := int(items[start])]:
                # Under its default mode, `take` would fill a buffer first.
                self._whole(item).take(offsets[start:end], axis=0, out=features[start:end], mode="clip")
            else:
                self._files.read(items[start:end], offsets[start:end], features[start:end])
        return features

    def _whole(self, item: int) -> np.ndarray:
        if (path := self._files.paths[item]) not in self._kept:
            self._kept[path] = self._files.whole(item)
        return self._kept[path]


@dataclass(frozen=True)
class OpenRows:
    """``rows`` keep the cohort's index, and have the position of their first sample as ``start``."""

    rows: pd.DataFrame
    covariates: pd.DataFrame
    views: Sequence[Reader]
    task: str

    @classmethod
    def from_files(
        cls,
        cohort: Cohort,
        rows: pd.DataFrame,
        patch_size: int | None,
        kept: dict[str, np.ndarray] | None = None,
    ) -> "OpenRows":
        """With ``kept``, which the runs of one cohort may share, feature files that fit stay in memory."""
        paths, counts = rows["path"].to_numpy(object), rows["count"].to_numpy()
        source: SampleSource
        if cohort.kind == "features":
            source = FeatureFiles(paths) if kept is None else KeptFeatures(FeatureFiles(paths), cohort, kept)
        else:
            assert patch_size is not None
            is_tiled = cohort.kind == "slides"
            source = StoredPatches(paths, counts, patch_size) if is_tiled else PatchFiles(paths, patch_size)
        rows = rows.assign(start=starts_of(counts))
        return cls(rows, cohort.covariates.loc[rows.index], [FlatReader(source, counts)], cohort.task)

    @classmethod
    def from_arrays(
        cls, cohort: Cohort, rows: pd.DataFrame, arrays: Mapping[str, list[np.ndarray]], *, pooled: bool
    ) -> "OpenRows":
        """``arrays`` are whole sites' views, with a row for each sample or, if ``pooled``, each slide."""
        whole = cohort.items[cohort.items["site"].isin(list(arrays))]
        if pooled:
            whole, rows = (
                whole.drop_duplicates("slide").assign(count=1),
                by_slide(rows, cohort.task).assign(count=1),
            )
        rows = rows.assign(start=pd.Series(starts_of(whole["count"].to_numpy()), whole.index)[rows.index])
        in_order = [arrays[site] for site in whole["site"].unique()]

        def originals() -> Reader:
            return cls.from_files(cohort, whole, patch_size=0).views[0]

        # A site that only validates has no augmented views.
        views = [
            ArrayReader(
                *(own[min(view, len(own) - 1)] for own in in_order), originals=None if pooled else originals
            )
            for view in range(max(map(len, in_order)))
        ]
        return cls(rows, cohort.covariates.loc[rows.index], views, cohort.task)

    def take(self, which: pd.Series | np.ndarray) -> "OpenRows":
        return replace(self, rows=self.rows[which])

    def slides(self) -> "OpenRows":
        return replace(self, rows=by_slide(self.rows, self.task))

    def with_strata(self, target: Target) -> "OpenRows":
        """With the name of each row's ``stratum``. A class that the target lacks keeps its own."""
        strata = target.strata(self.rows)
        names = np.where(strata < 0, self.rows["label"], np.array(target.stratum_names, object)[strata])
        return replace(self, rows=self.rows.assign(stratum=names))

    def units(self, target: Target, domains: Sequence[str]) -> Units:
        """For training. The rows must have their ``domain``."""
        rows, groups = self.rows, groups_of(self.rows)
        labels, targets = target.strata(rows), target.encode(rows)
        metadata = Metadata(
            rows["id"].to_numpy(object),
            pd.factorize(groups.where(groups != "", rows["id"]), sort=True)[0],
            pd.factorize(rows["site"], sort=True)[0],
            None if targets.dtype == labels.dtype else targets,
            self.covariates.loc[rows.index],
        )
        return self._units(labels, pd.Index(domains).get_indexer(rows["domain"]), metadata)

    def even_sample(self, limit: int, purpose: str, by: str = "site") -> pd.DataFrame:
        """Up to ``limit`` single samples, spread evenly over sites, the values of ``by``, and slides."""
        labels, sites = (pd.factorize(self.rows[name], sort=True)[0] for name in (by, "site"))
        nothing = Metadata(labels, labels, labels, None, pd.DataFrame())
        sample = self._units(labels, sites, nothing).even_sample(limit, stream(purpose))
        return self.rows.iloc[sample.rows].assign(start=sample.starts, count=1).sort_values("start")

    def patches_to_fit(self) -> np.ndarray:
        """The patches on which transforms are fitted. Call it on the training rows alone."""
        return self.views[0].read(self.even_sample(_FIT_PATCHES, "fit transforms")["start"].to_numpy())

    def _units(self, labels: np.ndarray, sites: np.ndarray, metadata: Metadata) -> Units:
        starts, counts = self.rows["start"].to_numpy(), self.rows["count"].to_numpy()
        return Units(self.views, starts, counts, labels, sites, metadata, np.arange(len(starts)))


def by_slide(rows: pd.DataFrame, task: str) -> pd.DataFrame:
    """One row a slide. Where the user overrode mixed labels, a slide takes its most frequent."""
    slides = rows.drop_duplicates("slide")
    if len(slides) < len(rows):
        truth = list(TARGETS[task].columns)
        sizes = rows.groupby(["slide", *truth])["count"].sum().sort_values(kind="stable").reset_index()
        found = sizes.drop_duplicates("slide", keep="last").set_index("slide")[truth]
        found["count"] = rows.groupby("slide")["count"].sum()
        slides = slides.assign(**found.loc[slides["slide"]].set_axis(slides.index))
    return slides.assign(id=slides["slide"])
