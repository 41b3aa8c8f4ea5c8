"""Score an input's files, a slide or a patient at a time. A bad file fails alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import imagecodecs
import numpy as np
import pandas as pd
from rich.console import Console

from dgpath.console import progress_bar, warn
from dgpath.data.feature_files import FeatureFiles, feature_shape
from dgpath.data.patch_files import PatchFiles
from dgpath.data.samples import FlatReader, Reader
from dgpath.data.source import Source
from dgpath.data.stored_patches import StoredPatches
from dgpath.data.wording import counted
from dgpath.errors import InputError
from dgpath.prediction.inputs import Inputs
from dgpath.prediction.patch_map import PatchMap, Places
from dgpath.prediction.truth import has_truth
from dgpath.slides.store import PatchStore
from dgpath.training.inference import read_chunks, score_slide
from dgpath.training.model import Model, Scored

_LOOSE_PATCHES = 2048


@dataclass(frozen=True)
class Group:
    """Files that were scored together.

    ``rows`` has a row for each of ``scored``, and ``files`` are the files' places in the input's items.
    ``rows`` is indexed likewise, by its first file. ``maps`` are for the files whose patches have places.
    """

    rows: pd.DataFrame
    scored: Scored
    files: pd.Index
    maps: dict[int, PatchMap] = field(default_factory=dict)


def bags_of(inputs: Inputs, level: str) -> pd.Series:
    """For each file, the name of what it is scored with. A patch file that is scored alone has none."""
    items = inputs.items
    if level == "patient":
        return items["patient"].where(items["patient"] != "", items["slide"])
    return pd.Series("", items.index) if (level, inputs.kind) == ("patch", "patches") else items["slide"]


class Scorer:
    """Gives a row to each patient, slide or patch, by ``level``.

    It records each file's ``status``, ``patches`` and ``reason`` in the input's items.
    """

    def __init__(self, model: Model, inputs: Inputs, level: str) -> None:
        self._model, self._kind, self._items, self._level = model, inputs.kind, inputs.items, level
        self._bags = bags_of(inputs, level)
        self._columns = ["id", "patient", "slide", *model.target.columns, "site"]

    def groups(self, console: Console) -> Iterator[Group]:
        """Raises `InputError` at the end if no file could be scored."""
        items = self._items[self._items["status"] == "ok"]
        bags = self._bags[items.index]
        loose = items[bags == ""]
        if len(loose) and self._level != "patch":
            warn(
                console,
                f"Patches that name no slide ({len(loose):,}) get a row each. For a slide's prediction, give "
                "a manifest with a slide column.",
            )
        groups = [rows for _, rows in items[bags != ""].groupby(bags, sort=False)]
        groups += [loose[start : start + _LOOSE_PATCHES] for start in range(0, len(loose), _LOOSE_PATCHES)]
        with self._model.runtime.applied(), progress_bar(console) as progress:
            bar = progress.add_task("Predicting", total=len(items))
            for files in groups:
                if group := self._score_sound(files):
                    yield group
                progress.advance(bar, len(files))
        if not (self._items["status"] == "ok").any():
            first = "{id}: {reason}".format(**self._items.iloc[0])
            raise InputError(f"Nothing could be scored in {counted(len(self._items), 'file')}. {first}")

    def _score_sound(self, files: pd.DataFrame) -> Group | None:
        try:
            return self._score(files)
        except (InputError, FloatingPointError) as error:
            reason = str(error)
        if len(files) > 1:
            # Only now is each file scored alone, to find which are bad.
            sound = [index for index in files.index if self._score_sound(files.loc[[index]])]
            if len(sound) < len(files):
                return self._score_sound(files.loc[sound]) if sound else None
        self._leave_out(files.index, "failed", reason)
        return None

    def _score(self, files: pd.DataFrame) -> Group | None:
        if self._kind == "features":
            files = files[[self._has_features(index, path) for index, path in files["path"].items()]]
            if files.empty:
                return None
        source, places = self._open(files)
        reader, counts = FlatReader(source), source.counts
        if self._level == "patch" or not self._bags[files.index[0]]:
            scored = self._each_patch(reader, int(counts.sum()))
            rows, values, attention = self._patch_rows(files, counts, places), scored.values, None
        else:
            _, values, attention, scored = score_slide(self._model, reader, 0, int(counts.sum()))
            rows = self._bag_row(files)
        self._items.loc[files.index, "patches"] = counts
        maps = {
            index: self._map(own, slice(end - count, end), values, attention)
            for index, own, count, end in zip(files.index, places, counts, counts.cumsum(), strict=True)
            if own and not (values is None and attention is None)
        }
        return Group(rows, scored, files.index, maps)

    def _has_features(self, index: int, path: str) -> bool:
        (count, width), wanted = feature_shape(path), self._model.card.feature_width
        if not count:
            self._leave_out(pd.Index([index]), "empty", "It has no features.")
        elif width != wanted:
            raise InputError(
                f"Its features are {width} wide, and the model's {wanted}. Use the study's encoder."
            )
        return count > 0

    def _open(self, files: pd.DataFrame) -> tuple[Source, list[Places | None]]:
        paths, side = files["path"].to_numpy(object), self._model.patch_size
        if self._kind == "features":
            features = FeatureFiles(paths)
            return features, [_feature_places(features, at, mpp) for at, mpp in enumerate(files["mpp"])]
        assert side is not None
        if self._kind == "patches":
            return PatchFiles(paths, side), [None] * len(paths)
        stores = [PatchStore(path) for path in files["store"]]
        counts = np.array([len(store) for store in stores])
        return StoredPatches(files["store"].tolist(), counts, side), [_slide_places(each) for each in stores]

    def _each_patch(self, reader: Reader, count: int) -> Scored:
        chunks = read_chunks(reader, np.arange(count), self._model.runtime, self._model.chunk_size)
        return Scored(*map(np.concatenate, zip(*map(self._model.score_samples, chunks), strict=True)))

    def _patch_rows(
        self, files: pd.DataFrame, counts: np.ndarray, places: list[Places | None]
    ) -> pd.DataFrame:
        if self._kind == "patches":
            return files[self._columns]
        ids = [f"{files['id'].iloc[0]}#{number}" for number in range(counts[0])]
        rows = files[self._columns].iloc[np.zeros(counts[0], int)].assign(id=ids)
        if places[0] and places[0].in_pixels:
            rows[["x", "y"]] = places[0].xy.round().astype(int)
        return rows

    def _bag_row(self, files: pd.DataFrame) -> pd.DataFrame:
        """Its label is the one that most of its files have."""
        truth, name = list(self._model.target.columns), self._bags[files.index[0]]
        row = files[self._columns][:1].assign(id=name, slide=name)
        if len(files) > 1 and len(labelled := files[has_truth(files, self._model.target)]):
            row = row.assign(**dict(zip(truth, labelled[truth].value_counts().index[0], strict=True)))
        return row

    def _map(
        self, places: Places, own: slice, values: np.ndarray | None, attention: np.ndarray | None
    ) -> PatchMap:
        if attention is not None:
            shares = attention[own] / (attention[own].sum() or 1)
            return PatchMap(places, shares[:, None], ["attention"], is_attention=True)
        assert values is not None
        target = self._model.target
        names = target.output_names if target.width > 1 else list(target.prediction_columns(values[:0]))[:1]
        return PatchMap(places, values[own], names, is_attention=False)

    def _leave_out(self, index: pd.Index, status: str, reason: str) -> None:
        self._items.loc[index, ["status", "patches", "reason"]] = status, 0, reason


def _slide_places(store: PatchStore) -> Places:
    picture = imagecodecs.jpeg8_decode(store.preview())
    return Places(store.coords - store.bounds[:2], store.patch_size_level0, store.bounds[2:], True, picture)


def _feature_places(files: FeatureFiles, item: int, mpp: float) -> Places | None:
    coords, has_mpp = files.coords(item), bool(pd.notna(mpp))
    if not coords or not np.isfinite(coords.xy).all():
        return None
    unit = mpp if coords.unit == "um" and has_mpp else 1
    xy, side = coords.xy / unit, coords.side / unit
    return Places(xy, side, tuple(xy.max(0).clip(0) + side), coords.unit == "px" or has_mpp)
