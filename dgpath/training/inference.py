"""A trained model's outputs on stored samples, a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from dgpath.cohort.readers import OpenRows
from dgpath.cohort.samples import Reader, expand, starts_of
from dgpath.features.encoding.pipeline import FEATURE_CHUNK, read_chunks
from dgpath.seeding import stream
from dgpath.training.batch import Output
from dgpath.training.contributions import Contributions
from dgpath.training.model import Model, Scored, SlideScore

ROW_COLUMNS = ["id", "patient", "slide"]
_MOST_UNITS = 4096
_LEAST_SAMPLES, _LEAST_PER_SLIDE = 256, 8


@dataclass(frozen=True)
class _Selection:
    """A `Reader` of some of another's samples."""

    reader: Reader
    positions: np.ndarray

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.reader.read(self.positions[positions])

    def coordinates(self, positions: np.ndarray) -> np.ndarray:
        return self.reader.coordinates(self.positions[positions])


def _model_chunks(model: Model, reader: Reader, positions: np.ndarray) -> Iterator[Tensor]:
    # A frozen model reads cached features in a study, and pixels afterwards.
    is_cached = model.card.is_frozen and len(positions) and reader.read(positions[:1]).ndim == 2
    return read_chunks(reader, positions, model.runtime, FEATURE_CHUNK if is_cached else model.chunk_size)


def patch_outputs(model: Model, reader: Reader, positions: np.ndarray) -> Iterator[Output]:
    return map(model.infer, _model_chunks(model, reader, positions))


def _slide(
    model: Model, reader: Reader, start: int, count: int
) -> tuple[Iterator[Tensor], np.ndarray | None]:
    positions = np.arange(start, start + count)
    coordinates = reader.coordinates(positions) if model.uses_coordinates else None
    return _model_chunks(model, reader, positions), coordinates


def score_slide(model: Model, reader: Reader, start: int, count: int, *, maps: bool = True) -> SlideScore:
    return model.score_bag(*_slide(model, reader, start, count), maps=maps)


def explain_slide(model: Model, reader: Reader, start: int, count: int) -> tuple[SlideScore, Contributions]:
    return model.explain_bag(*_slide(model, reader, start, count))


def score_units(
    model: Model, reader: Reader, starts: np.ndarray, counts: np.ndarray, *, describe: bool = True
) -> Scored:
    """A row for each range of samples: a slide, or a patch. Without ``describe``, descriptors are empty."""
    pieces: Iterator[Scored]
    if (counts == 1).all() and model.scores_its_samples:
        pieces = map(model.score_samples, _model_chunks(model, reader, starts))
    else:
        spans = zip(starts, counts, strict=True)
        pieces = (score_slide(model, reader, start, count, maps=False).scored for start, count in spans)
    return _gather(model, pieces, len(starts), describe=describe)


def scored_rows(model: Model, opened: OpenRows) -> pd.DataFrame:
    """One row for each slide or patch, whichever the model's labels are for."""
    if model.card.labels != "patch":
        return opened.slides().rows
    starts, counts = opened.rows["start"].to_numpy(), opened.rows["count"].to_numpy()
    rows = opened.rows.iloc[np.repeat(np.arange(len(starts)), counts)]
    rows = rows.assign(start=expand(starts, counts), count=1)
    # Patches of a slide have no path, so they go by their number in it.
    if (rows["id"] == rows["slide"]).all():
        numbers = expand(np.zeros_like(counts), counts)
        rows["id"] = [f"{slide}#{number}" for slide, number in zip(rows["id"], numbers, strict=True)]
    return rows


def score_rows(model: Model, opened: OpenRows, *, describe: bool = False) -> tuple[pd.DataFrame, Scored]:
    rows = scored_rows(model, opened)
    starts, counts = rows["start"].to_numpy(), rows["count"].to_numpy()
    return rows, score_units(model, opened.views[0], starts, counts, describe=describe)


def score_sample(
    model: Model, opened: OpenRows, purpose: str, *, whole_bags: bool = False
) -> tuple[pd.DataFrame, Scored]:
    """As `score_rows`, with descriptors, for a random sample that costs little beside training."""
    rows, rng = scored_rows(model, opened), stream(model.card.seed, purpose)
    most_units, most_each = _MOST_UNITS, int(rows["count"].max())
    trained = model.options.steps * model.options.batch_size
    if model.bag_size:
        most_units = int(np.clip(trained // 16, _LEAST_SAMPLES, _MOST_UNITS))
        most_each = most_each if whole_bags else 2 * model.bag_size
    elif not model.card.feature_width:
        # Patches pass through the backbone, so their number follows that which training took.
        budget = np.clip(trained // 8, _LEAST_SAMPLES, _MOST_UNITS)
        most_units = budget // min(most_each, _LEAST_PER_SLIDE)
        most_each = budget // min(len(rows), most_units)
    rows = rows.iloc[np.sort(rng.permutation(len(rows))[:most_units])]
    counts = np.minimum(rows["count"].to_numpy(), most_each)
    starts, sizes, taken = np.repeat([rows["start"], rows["count"], counts], counts, axis=1)
    evenly_spaced = starts + expand(np.zeros_like(counts), counts) * sizes // taken
    scored = score_units(model, _Selection(opened.views[0], evenly_spaced), starts_of(counts), counts)
    return rows.reset_index(drop=True), scored


def predict_rows(model: Model, opened: OpenRows) -> pd.DataFrame:
    """The table of predictions, with each row's truth and site."""
    rows, scored = score_rows(model, opened)
    table = rows[[*ROW_COLUMNS, *model.target.columns, "site"]].reset_index(drop=True)
    return table.assign(**model.target.prediction_columns(scored.values))


def _gather(model: Model, pieces: Iterator[Scored], count: int, *, describe: bool) -> Scored:
    # Filled in place: small pieces kept between the chunks' large tensors would fragment the heap.
    values, logits = np.empty((count, model.target.width)), np.empty((count, model.target.width), np.float32)
    spread = np.empty((count, model.target.width if model.others else 0))
    descriptors, done = np.empty((count, 0), np.float32), 0
    for piece in pieces:
        rows = slice(done, done := done + len(piece.values))
        values[rows], logits[rows], spread[rows] = piece.values, piece.logits, piece.spread
        if describe:
            if not rows.start:
                descriptors = np.empty((count, piece.descriptors.shape[1]), np.float32)
            descriptors[rows] = piece.descriptors
    return Scored(values, logits, descriptors, spread)
