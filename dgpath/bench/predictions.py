"""Tables of predictions."""

import numpy as np
import pandas as pd

from dgpath.bench.sites import by_slide
from dgpath.data.samples import Reader, expand
from dgpath.evaluation.rows import ROW_COLUMNS, with_probabilities
from dgpath.training.inference import score_patches, score_slide
from dgpath.training.model import Model


def predict_rows(model: Model, reader: Reader, items: pd.DataFrame) -> pd.DataFrame:
    """One row for each slide or patch of ``items``, whichever the model's labels are for."""
    if model._card.labels == "slide":
        rows = by_slide(items)
        spans = zip(rows["start"], rows["count"], strict=True)
        scores = [score_slide(model, reader, start, count).probabilities for start, count in spans]
        return with_probabilities(rows, np.reshape(scores, (-1, len(model.classes))), model.classes)
    starts, counts = items["start"].to_numpy(), items["count"].to_numpy()
    positions = expand(starts, counts)
    rows = items.iloc[np.repeat(np.arange(len(items)), counts)][ROW_COLUMNS]
    # Patches of a slide have no path, so they go by their number in it.
    if (rows["id"] == rows["slide"]).all():
        rows["id"] = [
            f"{slide}#{number}"
            for slide, number in zip(rows["id"], positions - np.repeat(starts, counts), strict=True)
        ]
    return with_probabilities(rows, score_patches(model, reader, positions), model.classes)
