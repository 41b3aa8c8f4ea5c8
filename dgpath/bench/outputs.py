"""What a run takes from its model: predictions, a summary of the sources, and a sample of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from dgpath.adaptation.summary import summarise_sources
from dgpath.data.readers import OpenRows
from dgpath.data.samples import Reader, expand, starts_of
from dgpath.evaluation.diagnostics import feature_diagnostics
from dgpath.files import atomic_path
from dgpath.seeding import stream
from dgpath.training.inference import patch_outputs, score_units
from dgpath.training.model import Model, Scored

ROW_COLUMNS = ["id", "patient", "slide"]
EMBEDDED_PER_SIDE = 400
_SUMMARY_UNITS = 4096
_LEAST_SUMMARY_PATCHES, _LEAST_PER_SLIDE = 256, 8


@dataclass(frozen=True)
class _Selection:
    """A `Reader` of some of another's samples."""

    reader: Reader
    positions: np.ndarray

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.reader.read(self.positions[positions])


def score_rows(model: Model, opened: OpenRows, *, describe: bool = False) -> tuple[pd.DataFrame, Scored]:
    rows = _scored_rows(model, opened)
    starts, counts = rows["start"].to_numpy(), rows["count"].to_numpy()
    return rows, score_units(model, opened.views[0], starts, counts, describe=describe)


def predict_rows(model: Model, opened: OpenRows) -> pd.DataFrame:
    """One row for each slide or patch, whichever the model's labels are for."""
    rows, scored = score_rows(model, opened)
    table = rows[[*ROW_COLUMNS, *model.target.columns, "site"]].reset_index(drop=True)
    return table.assign(**model.target.prediction_columns(scored.values))


def summarise(model: Model, training: OpenRows, patients: pd.Series) -> None:
    """Give the model what it needs to be checked and adapted with no source data."""
    rows, rng = _scored_rows(model, training), stream(model.card.seed, "summary")
    most_units, most_each = _SUMMARY_UNITS, int(rows["count"].max())
    if not model.card.feature_width:
        # Patches pass through the backbone, so their number follows that which training took.
        budget = np.clip(
            model.options.steps * model.options.batch_size // 8, _LEAST_SUMMARY_PATCHES, _SUMMARY_UNITS
        )
        most_units = budget // min(most_each, _LEAST_PER_SLIDE)
        most_each = budget // min(len(rows), most_units)
    rows = rows.iloc[np.sort(rng.permutation(len(rows))[:most_units])]
    counts = np.minimum(rows["count"].to_numpy(), most_each)
    offsets = (
        expand(np.zeros_like(counts), counts)
        * np.repeat(rows["count"].to_numpy(), counts)
        // np.repeat(counts, counts)
    )
    reader = _Selection(training.views[0], np.repeat(rows["start"].to_numpy(), counts) + offsets)
    scored = score_units(model, reader, starts_of(counts), counts)
    model.calibrate(scored.values)
    known = sorted(set(patients) - {""})
    model.summary = summarise_sources(scored, rows.reset_index(drop=True), model.target, known)


def save_embeddings(
    path: Path, model: Model, sides: Sequence[OpenRows], *, backbone_only: bool = False
) -> dict[str, Any]:
    """Embed samples of the held-out rows and of some source rows, and return their diagnostics."""
    features, tables = [], []
    for is_held_out, opened in zip((True, False), sides, strict=True):
        if len(opened.rows):
            sample = opened.with_strata(model.target).even_sample(EMBEDDED_PER_SIDE, "embeddings", "stratum")
            reader, positions = opened.views[0], sample["start"].to_numpy()
            if backbone_only and model.card.feature_width:
                features.append(torch.from_numpy(reader.read(positions)))
            else:
                features += [output.features.cpu() for output in patch_outputs(model, reader, positions)]
            tables.append(sample.assign(label=sample["stratum"], held_out=is_held_out))
    table = pd.concat(tables)
    largest = torch.finfo(torch.float16).max
    stored = {"features": torch.cat(features).clamp(-largest, largest).half().numpy()}
    stored |= {name: table[name].to_numpy(str) for name in ("site", "label", "slide")}
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, held_out=table["held_out"].to_numpy(bool), **stored)  # type: ignore[arg-type]
    return {} if backbone_only else feature_diagnostics(**stored)


def _scored_rows(model: Model, opened: OpenRows) -> pd.DataFrame:
    if model.card.labels != "patch":
        return opened.slides().rows
    starts, counts = opened.rows["start"].to_numpy(), opened.rows["count"].to_numpy()
    rows = opened.rows.iloc[np.repeat(np.arange(len(starts)), counts)].assign(
        start=expand(starts, counts), count=1
    )
    # Patches of a slide have no path, so they go by their number in it.
    if (rows["id"] == rows["slide"]).all():
        numbers = expand(np.zeros_like(counts), counts)
        rows["id"] = [f"{slide}#{number}" for slide, number in zip(rows["id"], numbers, strict=True)]
    return rows
