"""The score that selection goes by."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from dgpath.training.algorithm import Algorithm
from dgpath.training.source_data import SourceData


class Validation(NamedTuple):
    """Balanced accuracy and cross-entropy on the validation sample; sites and classes count equally."""

    score: float
    loss: float

    @property
    def rank(self) -> tuple[float, float]:
        """Higher is better. The loss breaks ties, which small samples often give."""
        return self.score, -self.loss


@torch.no_grad()
def validate(algorithm: Algorithm, data: SourceData) -> Validation | None:
    was_training = algorithm.training
    algorithm.eval()
    rows = []
    for batch in data.validation():
        logits = algorithm(batch.inputs).logits
        loss = F.cross_entropy(logits, batch.labels, reduction="none")
        rows.append(torch.stack([batch.sites, batch.labels, logits.argmax(1) == batch.labels, loss], dim=1))
    algorithm.train(was_training)
    if not rows:
        return None
    table = pd.DataFrame(torch.cat(rows).cpu().double().numpy(), columns=["site", "label", "score", "loss"])
    if not np.isfinite(table["loss"]).all():
        raise FloatingPointError("the model's outputs on the validation data are not finite")
    means = table.groupby(["site", "label"]).mean().groupby("site").mean().mean()
    return Validation(float(means["score"]), float(means["loss"]))
