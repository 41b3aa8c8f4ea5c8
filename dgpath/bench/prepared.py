"""A cohort that is ready to read: slides tiled, samples counted, files fingerprinted."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from dgpath.data.cohort import Cohort, ItemKind
from dgpath.data.feature_files import FeatureFiles
from dgpath.data.patch_files import PatchFiles
from dgpath.data.source import Source
from dgpath.data.stored_patches import StoredPatches
from dgpath.data.wording import counted, some
from dgpath.errors import InputError
from dgpath.files import digest
from dgpath.slides.jobs import SlideJob, TiledSlide
from dgpath.slides.options import TileOptions
from dgpath.slides.store import PatchStore
from dgpath.spreadsheet import read_csv, write_csv

Tiler = Callable[[Sequence[SlideJob], TileOptions], list[TiledSlide]]
_TEXT = ("id", "path", "site", "label", "patient", "slide", "split")


@dataclass(frozen=True)
class Prepared:
    """``items`` are a cohort's rows with ``count`` samples each, sorted by site and then by slide.

    A slide's ``path`` is its patch store.
    """

    kind: ItemKind
    items: pd.DataFrame

    def source(self, items: pd.DataFrame, patch_size: int | None) -> Source:
        paths = items["path"].to_numpy(object)
        if self.kind == "features":
            return FeatureFiles(paths)
        assert patch_size is not None
        if self.kind == "slides":
            return StoredPatches(paths, items["count"].to_numpy(), patch_size)
        return PatchFiles(paths, patch_size)

    @cached_property
    def site_keys(self) -> dict[str, str]:
        """Changes with any of a site's files."""
        keys = {}
        for site, paths in self.items.groupby("site")["path"]:
            content = hashlib.sha256()
            for path in paths:
                content.update(os.fsencode(path))
                if self.kind != "slides":  # A store's name holds its key already.
                    status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files is slow)
                    content.update(b"\0%d %d\0" % (status.st_size, status.st_mtime_ns))
            keys[str(site)] = content.hexdigest()[:16]
        return keys

    @cached_property
    def key(self) -> str:
        """Changes with any file, label or id."""
        rows = pd.util.hash_pandas_object(self.items, index=False, categorize=False).to_numpy()
        return digest([self.kind, self.site_keys, hashlib.sha256(rows.tobytes()).hexdigest()])

    def save(self, path: Path) -> None:
        if not path.exists():
            write_csv(self.items, path)


@lru_cache(maxsize=1)
def load_prepared(path: Path, kind: ItemKind) -> Prepared:
    """Jobs read the cohort from the study folder, once a process: it can be too large to send to each."""
    items = read_csv(path, _TEXT)
    for column in ("site", "label"):
        items[column] = items[column].astype("category")
    return Prepared(kind, items)


def prepare(
    cohort: Cohort, tiling: TileOptions, tiler: Tiler, *, per_cell: int | None = None, strict: bool = False
) -> tuple[Prepared, list[str]]:
    """The cohort's readable items, and warnings about the rest."""
    items = cohort.items[[name for name in (*_TEXT, "mpp") if name in cohort.items]]
    warnings: list[str] = []
    if cohort.kind == "slides":
        slides = _tile(items, tiling, tiler, per_cell)
        warnings = _tiling_warnings(slides, strict)
        mpps = [PatchStore(slide.store).mpp if slide.store else None for slide in slides]
        paths, counts = [str(slide.store) for slide in slides], [slide.patches for slide in slides]
        items = items.assign(path=paths, count=counts, mpp=np.array(mpps, float))
    elif cohort.kind == "features":
        items = items.assign(count=FeatureFiles(items["path"].to_numpy(object)).counts)
        if len(empty := items.loc[items["count"] == 0, "id"]):
            warnings = [f"Left out {counted(len(empty), 'slide')} with no features: {some(empty)}."]
    else:
        items = items.assign(count=1)
    items = items[items["count"] > 0].sort_values(["site", "slide", "id"], ignore_index=True)
    return Prepared(cohort.kind, items), warnings


def _tile(items: pd.DataFrame, tiling: TileOptions, tiler: Tiler, per_cell: int | None) -> list[TiledSlide]:
    jobs = [
        SlideJob(id_, Path(path), mpp)
        for id_, path, mpp in items[["id", "path", "mpp"]].itertuples(index=False)
    ]
    if per_cell is None or tiling.max_patches:
        return tiler(jobs, tiling)
    cell_sizes = items.groupby(["site", "label"])["id"].transform("size").to_numpy()
    tiled: dict[str, TiledSlide] = {}
    for size in np.unique(cell_sizes):
        options = TileOptions(**tiling.options | {"max_patches": math.ceil(per_cell / size)})
        tiled |= {
            slide.id: slide
            for slide in tiler([jobs[at] for at in np.flatnonzero(cell_sizes == size)], options)
        }
    return [tiled[job.id] for job in jobs]


def _tiling_warnings(slides: Sequence[TiledSlide], strict: bool) -> list[str]:
    failed = [slide for slide in slides if slide.status == "failed"]
    if (strict and failed) or not any(slide.patches for slide in slides):
        first = (failed or slides)[0]
        raise InputError(
            f"{sum(not slide.patches for slide in slides):,} of {counted(len(slides), 'slide')} gave no "
            f"patches. {first.id}: {first.reason}"
        )
    ids_by_note = defaultdict(list)
    for slide in slides:
        left_out = [] if slide.status == "ok" else [f"Left out ({slide.status}). {slide.reason}"]
        for note in (*left_out, *slide.warnings):
            ids_by_note[note].append(slide.id)
    return [f"{some(ids)}: {note}" for note, ids in ids_by_note.items()]
