"""A bounded sample of a model's features, for the report's picture and the site probe."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from dgpath.bench.sites import OpenSites
from dgpath.data.samples import Reader
from dgpath.evaluation.diagnostics import feature_diagnostics
from dgpath.files import atomic_path

_SAMPLES_PER_SIDE = 400


def save_embeddings(
    path: Path,
    embed: Callable[[Reader, np.ndarray], torch.Tensor],
    sides: Sequence[tuple[OpenSites, pd.DataFrame]],
) -> dict[str, Any]:
    """Embed samples of the held-out rows and of source rows not trained on, and return their diagnostics."""
    features, tables = [], []
    for is_held_out, (sites, rows) in zip((True, False), sides, strict=True):
        if len(rows):
            sample = sites.even_sample(rows, _SAMPLES_PER_SIDE, "embeddings")
            features.append(embed(sites.views[0], sample["start"].to_numpy()).cpu())
            tables.append(sample[["site", "label", "slide"]].astype(str).assign(held_out=is_held_out))
    table = pd.concat(tables)
    largest = torch.finfo(torch.float16).max
    stored = {"features": torch.cat(features).clamp(-largest, largest).half().numpy()}
    stored |= {name: table[name].to_numpy(str) for name in ("site", "label", "slide")}
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, held_out=table["held_out"].to_numpy(bool), **stored)  # type: ignore[arg-type]
    return feature_diagnostics(**stored)
