"""Score one slide, feature file or group of patch files. A bad file fails alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import imagecodecs
import numpy as np
import pandas as pd

from dgpath.data.cohort import ItemKind
from dgpath.data.feature_files import FeatureFiles, feature_shape
from dgpath.data.patch_files import PatchFiles
from dgpath.data.samples import FlatReader, Reader
from dgpath.data.stored_patches import StoredPatches
from dgpath.errors import InputError
from dgpath.evaluation.rows import with_probabilities
from dgpath.prediction.patch_map import PatchMap, Places
from dgpath.slides.store import PatchStore
from dgpath.training.inference import SlideScore, score_patches, score_slide
from dgpath.training.model import Model

_LOOSE_PATCHES = 2048


@dataclass(frozen=True)
class Scored:
    """Rows of the table of probabilities, and the slide's map where its patches have places."""

    rows: pd.DataFrame
    patches: PatchMap | None = None


class Scorer:
    """Records each file's ``status``, ``patches`` and ``reason`` in ``items``."""

    def __init__(self, model: Model, kind: ItemKind, items: pd.DataFrame, per_slide: bool) -> None:
        self._model, self._kind, self._items, self._per_slide = model, kind, items, per_slide

    def groups(self) -> Iterator[pd.DataFrame]:
        """The rows that are scored together."""
        items = self._items[self._items["status"] == "ok"]
        in_slide = (items["slide"] != "") & (self._per_slide or self._kind != "patches")
        yield from (rows for _, rows in items[in_slide].groupby("slide", sort=False))
        loose = items[~in_slide]
        yield from (loose[start : start + _LOOSE_PATCHES] for start in range(0, len(loose), _LOOSE_PATCHES))

    def score(self, rows: pd.DataFrame) -> Scored | None:
        score = {"slides": self._slide, "features": self._features, "patches": self._patch_files}[self._kind]
        try:
            return score(rows)
        except (InputError, FloatingPointError) as error:
            self._leave_out(rows.index, "failed", str(error))
            return None

    def _slide(self, rows: pd.DataFrame) -> Scored:
        path = rows["store"].iloc[0]
        store = PatchStore(path)
        picture = imagecodecs.jpeg8_decode(store.preview())
        places = Places(
            store.coords - store.bounds[:2], store.patch_size_level0, store.bounds[2:], True, picture
        )
        reader: Reader = FlatReader(StoredPatches([path], np.array([len(store)]), store.patch_size))
        return self._whole_file(rows, reader, len(store), places)

    def _features(self, rows: pd.DataFrame) -> Scored | None:
        path, mpp, wanted = rows["path"].iloc[0], rows["mpp"].iloc[0], self._model._card.feature_width
        count, width = feature_shape(path)
        if not count:
            self._leave_out(rows.index, "empty", "It has no features.")
            return None
        if width != wanted:
            raise InputError(
                f"Its features are {width} wide, and the model's {wanted}. Use the study's encoder."
            )
        files, places = FeatureFiles([path]), None
        if (coords := files.coords(0)) and np.isfinite(coords.xy).all():
            has_mpp = bool(pd.notna(mpp))
            unit = mpp if coords.unit == "um" and has_mpp else 1
            xy, side = coords.xy / unit, coords.side / unit
            places = Places(xy, side, tuple(xy.max(0).clip(0) + side), coords.unit == "px" or has_mpp)
        return self._whole_file(rows, FlatReader(files), count, places)

    def _whole_file(self, rows: pd.DataFrame, reader: Reader, count: int, places: Places | None) -> Scored:
        if self._per_slide:
            score = score_slide(self._model, reader, 0, count)
            table = self._table(rows, score.probabilities[None])
        else:
            probabilities = score_patches(self._model, reader, np.arange(count))
            score = SlideScore(probabilities.mean(0), probabilities, None)
            ids = [f"{rows['id'].iloc[0]}#{number}" for number in range(count)]
            table = self._table(rows.iloc[np.zeros(count, int)].assign(id=ids), probabilities)
            if places and places.in_pixels:
                table[["x", "y"]] = places.xy.round().astype(int)
        self._items.loc[rows.index, "patches"] = count
        return Scored(table, self._map(score, places) if places else None)

    def _map(self, score: SlideScore, places: Places) -> PatchMap:
        if score.attention is not None:
            return PatchMap(places, score.attention[:, None], ["attention"], is_attention=True)
        assert score.patches is not None
        return PatchMap(places, score.patches, self._model.classes, is_attention=False)

    def _patch_files(self, rows: pd.DataFrame) -> Scored | None:
        try:
            return self._sound_patch_files(rows)
        except InputError:
            # Only now is each file read alone, to find which are bad.
            files = self._open(rows)
            for position, index in enumerate(rows.index):
                try:
                    files.read(np.array([position]))
                except InputError as error:
                    self._leave_out(pd.Index([index]), "failed", str(error))
        rows = rows[self._items.loc[rows.index, "status"] == "ok"]
        return self._sound_patch_files(rows) if len(rows) else None

    def _sound_patch_files(self, rows: pd.DataFrame) -> Scored:
        slide = rows["slide"].iloc[0]
        if self._per_slide and slide:
            probabilities = score_slide(self._model, self._open(rows), 0, len(rows)).probabilities
            label = rows["label"].mode().iloc[0]
            table = self._table(rows[:1].assign(id=slide, label=label), probabilities[None])
        else:
            table = self._table(rows, score_patches(self._model, self._open(rows), np.arange(len(rows))))
        self._items.loc[rows.index, "patches"] = 1
        return Scored(table)

    def _open(self, rows: pd.DataFrame) -> Reader:
        assert self._model.patch_size is not None
        return FlatReader(PatchFiles(rows["path"].to_numpy(object), self._model.patch_size))

    def _table(self, rows: pd.DataFrame, probabilities: np.ndarray) -> pd.DataFrame:
        return with_probabilities(rows, probabilities, self._model.classes)

    def _leave_out(self, index: pd.Index, status: str, reason: str) -> None:
        self._items.loc[index, ["status", "patches", "reason"]] = status, 0, reason
