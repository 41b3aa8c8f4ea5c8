"""How far to trust a new site's labels, rehearsed on the source sites."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from dgpath.adaptation.choice import choose_patients
from dgpath.adaptation.correction import fit_correction, label_weights
from dgpath.adaptation.space import SourceSpace

_LABELLED = 10
_MOST_SITES = 6
_DRAWS = 3
_MOST_ROWS = 60  # labelled in one draw
_PENALTY = 2e-4  # for each feature of the descriptors
_PROBE_STEPS = 15
# In balanced accuracy. A gain of the first size is within the rehearsal's noise, and makes the odds even.
_EVEN_GAIN, _GAIN_PER_LOG_ODDS = 0.02, 0.01


class Trust(NamedTuple):
    """``trust`` is the probability, before any label is seen, that a new site gains from a correction.

    It was rehearsed with probes whose logits have the standard deviation ``spread``.
    """

    trust: float
    spread: float


UNREHEARSED = Trust(0.5, 1.0)


def rehearse_trust(
    space: SourceSpace,
    descriptors: np.ndarray,
    labels: np.ndarray,
    class_shares: np.ndarray,
    sites: np.ndarray,
    patients: np.ndarray,
) -> Trust:
    """Treat each large source site as new, label ten of its patients, and score the others.

    The model has seen all these sites, so a linear probe that has not stands in for it.
    """
    coordinates, random = space.coordinates(descriptors), np.random.default_rng(0)
    along = space.along_axes(descriptors)
    sizes = np.array([len(np.unique(patients[sites == site])) for site in range(sites.max() + 1)])
    gains, scored = np.zeros(len(labels)), np.zeros(len(labels))
    for site in np.argsort(-sizes, kind="stable")[:_MOST_SITES]:
        is_new = sites == site
        if sizes[site] < 2 * _LABELLED or sizes.sum() - sizes[site] < 2 * _LABELLED:
            continue
        logits = _probe(along, space.width, labels, len(class_shares), ~is_new)
        for _ in range(_DRAWS):
            chosen = choose_patients(coordinates[is_new], patients[is_new], _LABELLED, random, tries=1)
            is_chosen = np.isin(patients, chosen)
            known, rest = (
                random.permutation(np.flatnonzero(is_new & is_chosen))[:_MOST_ROWS],
                is_new & ~is_chosen,
            )
            weights = label_weights(labels[known], patients[known], class_shares)
            weight, bias, _ = fit_correction(coordinates[known], logits[known], labels[known], weights)
            gains[rest] += (logits[rest] + coordinates[rest] @ weight + bias).argmax(1) == labels[rest]
            gains[rest] -= logits[rest].argmax(1) == labels[rest]
            scored[rest] += 1
    totals = np.bincount(labels, scored)
    # A class with a handful of rows is noise, and its gain is shrunk towards none.
    gain = (np.bincount(labels, gains) / (totals + 10 * _DRAWS)).sum() / max(np.count_nonzero(totals), 1)
    everything = _probe(along, space.width, labels, len(class_shares), np.ones(len(labels), bool))
    trust = float(expit((gain - _EVEN_GAIN) / _GAIN_PER_LOG_ODDS)) if scored.any() else UNREHEARSED.trust
    return Trust(round(trust, 2), logit_spread(everything))


def logit_spread(logits: np.ndarray) -> float:
    return float(np.sqrt(logits.var(1).mean()))


def _probe(along: np.ndarray, width: int, labels: np.ndarray, classes: int, trains: np.ndarray) -> np.ndarray:
    """All rows' logits by ridge logistic regression on the rows that train, with classes weighted equally.

    Böhning's bound stands in for the Hessian, so that one inverse serves every step.
    """
    inputs = np.column_stack([along, np.ones(len(labels))])
    own, truth = inputs[trains], np.eye(classes)[labels[trains]]
    weights = 1 / truth.sum(0)[labels[trains], None]
    weights /= weights.sum()
    penalty = np.append(np.full(along.shape[1], _PENALTY * width), 1e-3)[:, None]
    inverse = np.linalg.inv(own.T @ (weights * own) / 2 + np.diagflat(penalty))
    weight = previous = np.zeros((inputs.shape[1], classes))
    for _ in range(_PROBE_STEPS):
        ahead = weight + 0.5 * (weight - previous)
        slope = own.T @ (weights * (softmax(own @ ahead, 1) - truth)) + penalty * ahead
        weight, previous = ahead - inverse @ slope, weight
    return inputs @ weight
