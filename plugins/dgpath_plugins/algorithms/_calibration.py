"""Turn scores into logits that hold at a new site, from scores on source sites that were left out."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 5
_LEAST_SHARE_KEPT = 0.2
_LEAST_SPREAD = 1e-3  # Scores that vary less hold only rounding.


class Calibration(NamedTuple):
    """``slope · (scores − offsets)`` are logits for equally common classes, with this mean ``loss``."""

    slope: Tensor
    offsets: Tensor
    loss: Tensor


def calibration_folds(labels: Tensor, sites: Tensor, patients: Tensor) -> Tensor:
    """Each row's fold, or `FOLDS` for a row that is never left out.

    Folds are whole sites, unless that leaves too little of some class to learn from; then they are patients.
    """
    folds = _dealt(sites, -torch.bincount(sites))
    if _starves_its_class(folds, labels).any():
        rarity = torch.bincount(labels).argsort(stable=True).argsort()[labels]
        rarest = torch.full((int(patients.max()) + 1,), len(labels))
        folds = _dealt(patients, rarest.scatter_reduce(0, patients, rarity, "amin"))
    return folds.masked_fill(_starves_its_class(folds, labels), FOLDS)


def calibrate(scores: Tensor, labels: Tensor) -> Calibration:
    """Fit to the ``scores`` (N, classes) of rows that were left out.

    The offsets give every class the same mean score. Without them, a class that few sites have scores too
    low at any other.
    """
    counts = torch.bincount(labels).to(scores.dtype)[labels, None]
    classes = scores.shape[1]
    weights = 1 / (classes * counts)
    offsets = (weights * scores).sum(0)
    centred = scores - offsets
    # Platt's soft labels keep the slope finite where the scores separate the classes.
    truth = weights * (counts * F.one_hot(labels) + 1) / (counts + classes)
    slopes = torch.logspace(-2, 1.5, 100) / centred.square().mean().sqrt().clamp_min(_LEAST_SPREAD)
    likelihoods = torch.stack([(truth * (slope * centred).log_softmax(1)).sum() for slope in slopes])
    return Calibration(slopes[likelihoods.argmax()], offsets, -likelihoods.max())


def _dealt(groups: Tensor, order: Tensor) -> Tensor:
    """Deal the groups to the folds like cards, from the lowest ``order`` up."""
    return (order.argsort(stable=True).argsort() % FOLDS)[groups]


def _starves_its_class(folds: Tensor, labels: Tensor) -> Tensor:
    cells = labels * FOLDS + folds
    return torch.bincount(cells)[cells] > (1 - _LEAST_SHARE_KEPT) * torch.bincount(labels)[labels]
