"""Apply a model to an input's files, a slide or a patient at a time. A bad file fails alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import imagecodecs
import numpy as np
import pandas as pd

from dgpath.cohort.patch_files import PatchFiles, StoredPatches
from dgpath.cohort.samples import FlatReader, Reader, SampleSource
from dgpath.cohort.targets import Classification, Target
from dgpath.deploy.inputs import Deployment, Inputs
from dgpath.features.encoding.pipeline import read_chunks
from dgpath.features.files.encoders import encoder_of
from dgpath.features.files.reading import FeatureFiles, feature_shape
from dgpath.messages import InputError, counted, progress_bar, some, warn
from dgpath.runtime import explain_out_of_memory
from dgpath.slides.store.patches import PatchStore
from dgpath.training.contributions import Contributions
from dgpath.training.inference import explain_slide, score_slide
from dgpath.training.model import Scored

_LOOSE_PATCHES = 2048
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Places:
    """Top left corners ``xy`` (N, 2) and the ``side`` of a slide's tiles, from the scanned area's corner.

    They are in level-0 pixels if ``in_pixels``, else in µm. ``picture`` shows the area of size ``extent``.
    """

    xy: np.ndarray
    side: float
    extent: tuple[float, float]
    in_pixels: bool = True
    picture: np.ndarray | None = None


@dataclass(frozen=True)
class Group:
    """Files that were scored together: a slide, a patient's slides, or some patches that get a row each.

    Attributes:
        files: Their positions in the input's items.
        counts: The number of tiles in each file.
        places: Where each file's tiles lie, if that is known.
        reader: Reads all the tiles, one file after another.
        scored: The group's rows of predictions.
        tiles: Each tile's own prediction (tiles, outputs), where the model gives one.
        attention: Each tile's attention (tiles,), where the model has any.
        contributions: Each tile's part in the slide's logits, where the `Scorer` ``explains``.
    """

    files: np.ndarray
    counts: np.ndarray
    places: list[Places | None]
    reader: Reader
    scored: Scored
    tiles: np.ndarray | None
    attention: np.ndarray | None
    contributions: Contributions | None = None


class _Names(NamedTuple):
    """For each row of a group: its id, a file that gives its patient and label, and any patch's corner."""

    ids: list[str]
    files: np.ndarray
    corners: np.ndarray | None = None


def bags_of(inputs: Inputs, level: str) -> pd.Series:
    """For each file, the slide or patient that it is scored with. A patch that is scored alone has none."""
    items = inputs.items
    if level == "patient":
        return items["owner"].where(items["patient"] != "", items["slide"])
    return pd.Series("", items.index) if (level, inputs.kind) == ("patch", "patches") else items["slide"]


class Scorer:
    """Gives a row of predictions to each patient, slide or patch, as ``level`` says.

    Run through `groups`, and then `rows` says what each prediction is for. Each file's ``status``,
    ``patches`` and ``reason`` are recorded in the input's items. Without ``maps``, a slide's tiles
    get no values of their own. A scorer that ``explains`` also gives their contributions.
    """

    def __init__(
        self, job: Deployment, inputs: Inputs, level: str, explains: bool = False, *, maps: bool = True
    ) -> None:
        self._model, self._console, self._explains, self._maps = job.model, job.console, explains, maps
        self._kind, self._items, self._level = inputs.kind, inputs.items, level
        # These are arrays because a table's own indexing would take longer than scoring a feature file does.
        self._bags = bags_of(inputs, level).to_numpy(object)
        self._ids, self._paths, self._stores = self._items[["id", "path", "store"]].to_numpy(object).T
        self._mpps, self._patches = self._items["mpp"].to_numpy(float), np.zeros(len(self._items), int)
        self._names: list[_Names] = []

    def groups(self) -> Iterator[Group]:
        """Score the files. Raises `InputError` if they are another encoder's, or if none can be scored."""
        if self._kind == "features":
            self._check_features()
        is_ok = (self._items["status"] == "ok").to_numpy()
        loose, bagged = np.flatnonzero(is_ok & (self._bags == "")), np.flatnonzero(is_ok & (self._bags != ""))
        if len(loose) and self._level != "patch":
            warn(
                self._console,
                f"Patches that name no slide ({len(loose):,}) get a row each. For a slide's prediction, give "
                "a manifest with a slide column.",
            )
        if self._level == "patient":  # As in a study, since some aggregators depend on the tiles' order.
            bagged = bagged[np.argsort(self._ids[bagged], kind="stable")]
        members = pd.Series(bagged).groupby(pd.factorize(self._bags[bagged])[0]).indices
        groups = [bagged[each] for each in members.values()]
        groups += [loose[start : start + _LOOSE_PATCHES] for start in range(0, len(loose), _LOOSE_PATCHES)]
        less_memory = explain_out_of_memory("Lower --batch-size, or use --device cpu.")
        with self._model.runtime.applied(), less_memory, progress_bar(self._console) as progress:
            bar = progress.add_task("Predicting", total=int(is_ok.sum()))
            for files in groups:
                if group := self._score_sound(files):
                    self._patches[group.files] = group.counts
                    self._names.append(self._names_of(group))
                    yield group
                progress.advance(bar, len(files))
        self._items["patches"] = self._patches
        if not self._names:
            first = "{id}: {reason}".format(**self._items.iloc[0])
            raise InputError(f"Nothing could be scored in {counted(len(self._items), 'file')}. {first}")

    def rows(self) -> pd.DataFrame:
        """For each prediction: its id, patient, slide, any label, site, owner and corner, indexed by file."""
        files = np.concatenate([each.files for each in self._names])
        labels = self._items.columns.intersection(list(self._model.target.columns))
        rows = self._items[["id", "patient", "slide", *labels, "site", "owner"]].iloc[files]
        rows = rows.assign(id=[name for each in self._names for name in each.ids])
        if self._level == "patient":
            rows["slide"] = self._bags[files]
        if any(each.corners is not None for each in self._names):
            corners = [np.full((len(ids), 2), np.nan) if xy is None else xy for ids, _, xy in self._names]
            rows[["x", "y"]] = np.concatenate(corners)
        return rows

    def warn_of_files(self) -> None:
        """Name the files that were left out, and those with a warning."""
        left_out, noted = self._items.query("status != 'ok'"), self._items.query("warnings != ''")
        notes = [
            f"{some(ids)}: Left out ({status}). {reason}"
            for (status, reason), ids in left_out.groupby(["status", "reason"], sort=False)["id"]
        ] + [f"{some(ids)}: {note}" for note, ids in noted.groupby("warnings", sort=False)["id"]]
        for note in notes[:_MOST_WARNINGS]:
            warn(self._console, note)
        if (more := len(notes) - _MOST_WARNINGS) > 0:
            warn(self._console, f"{more:,} more are not shown. `predict` lists all in status.csv.")

    def _check_features(self) -> None:
        card, readable = self._model.card, []
        for file in np.flatnonzero(self._items["status"] == "ok").tolist():
            try:
                count, width = feature_shape(self._paths[file])
            except InputError as error:
                self._leave_out([file], "failed", str(error))
                continue
            readable.append(self._paths[file])
            if not count:
                self._leave_out([file], "empty", "It has no features.")
            elif width != card.feature_width:
                widths = f"Its features are {width} wide, and the model's {card.feature_width}."
                self._leave_out([file], "failed", f"{widths} Use the study's encoder.")
        encoder_of(readable, model_encoder=card.encoder)

    def _score_sound(self, files: np.ndarray) -> Group | None:
        try:
            return self._score(files)
        except (InputError, FloatingPointError) as error:
            reason = str(error)
        if len(files) > 1:
            # Only now is each file scored alone, to find which are bad.
            sound = files[[self._score_sound(file) is not None for file in files[:, None]]]
            if len(sound) < len(files):
                return self._score_sound(sound) if len(sound) else None
        self._leave_out(files.tolist(), "failed", reason)
        return None

    def _score(self, files: np.ndarray) -> Group:
        model, (source, places) = self._model, self._open(files)
        reader, total = FlatReader(source), int(source.counts.sum())
        if self._is_one_row(files):
            maps = self._maps and any(places)
            # Under a pooling such as the covariance, a tile has no prediction of its own to map.
            is_whole = model.card.feature_width and model.sample_width != model.card.feature_width
            if self._explains or (maps and is_whole):
                slide, parts = explain_slide(model, reader, 0, total)
            else:
                slide, parts = score_slide(model, reader, 0, total, maps=maps), None
            tiles = _as_predictions(parts, model.target) if parts and is_whole else slide.patches
            return Group(files, source.counts, places, reader, slide.scored, tiles, slide.attention, parts)
        chunks = read_chunks(reader, np.arange(total), model.runtime, model.chunk_size)
        scored = Scored(*map(np.concatenate, zip(*map(model.score_samples, chunks), strict=True)))
        return Group(files, source.counts, places, reader, scored, scored.values, None)

    def _is_one_row(self, files: np.ndarray) -> bool:
        return self._level != "patch" and self._bags[files[0]] != ""

    def _open(self, files: np.ndarray) -> tuple[SampleSource, list[Places | None]]:
        paths, side = self._paths[files].tolist(), self._model.patch_size
        if self._kind == "features":
            features = FeatureFiles(paths)
            return features, [_feature_places(features, at, mpp) for at, mpp in enumerate(self._mpps[files])]
        assert side is not None
        if self._kind == "patches":
            return PatchFiles(paths, side), [None] * len(paths)
        stores = [PatchStore(path) for path in self._stores[files]]
        patches = StoredPatches(self._stores[files].tolist(), np.array(list(map(len, stores))), side)
        return patches, [_slide_places(store) for store in stores]

    def _names_of(self, group: Group) -> _Names:
        files, count, places = group.files, group.counts[0], group.places[0]
        if self._is_one_row(files):
            return _Names([self._bags[files[0]]], files[:1])
        if self._kind == "patches":
            return _Names(self._ids[files].tolist(), files)
        corners = places.xy.round().astype(int) if places and places.in_pixels else None
        return _Names(
            [f"{self._ids[files[0]]}#{tile}" for tile in range(count)], files.repeat(count), corners
        )

    def _leave_out(self, files: list[int], status: str, reason: str) -> None:
        self._items.loc[files, ["status", "reason"]] = status, reason


def _as_predictions(parts: Contributions, target: Target) -> np.ndarray:
    """What the slide would get if all tiles contributed as each does, with equally common classes."""
    whole = parts.values * len(parts.values)
    return target.decode(whole - np.log(target.shares or 1)) if isinstance(target, Classification) else whole


def _slide_places(store: PatchStore) -> Places:
    picture = imagecodecs.jpeg8_decode(store.preview())
    return Places(store.coords - store.bounds[:2], store.patch_size_level0, store.bounds[2:], True, picture)


def _feature_places(files: FeatureFiles, item: int, mpp: float) -> Places | None:
    coords, has_mpp = files.coords(item), bool(pd.notna(mpp))
    if not coords or not np.isfinite(coords.xy).all():
        return None
    unit = mpp if coords.unit == "um" and has_mpp else 1
    xy, side = coords.xy / unit, coords.side / unit
    in_pixels = coords.unit == "px" or has_mpp
    if coords.bounds is None:
        return Places(xy, side, tuple(xy.max(0).clip(0) + side), in_pixels)
    # A feature file counts from the slide's corner, and QuPath from that of the scanned area.
    left, top, width, height = np.divide(coords.bounds, unit)
    return Places(xy - (left, top), side, (width, height), in_pixels)
