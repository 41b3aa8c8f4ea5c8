"""The metrics of one run.

They follow scikit-learn's definitions, and the tests hold them to it. They are worked out here from one
confusion matrix and one sort per class because a study has hundreds of runs, and scikit-learn would check
and sort the same rows again for every metric and every pair of classes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "precision_macro": "macro precision",
    "recall_macro": "macro recall",
    "fbeta_macro": "macro F-beta",
    "precision_micro": "micro precision",
    "recall_micro": "micro recall",
    "fbeta_micro": "micro F-beta",
    "mcc": "MCC",
    "auc_ovr": "AUC, one against rest",
    "auc_ovo": "AUC, pairwise",
    "calibration_error": "calibration error",
}
_CALIBRATION_BINS = 15


def classification_metrics(
    label: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[str],
    beta: float = 1.0,
) -> dict[str, Any]:
    """Score class indices ``predicted`` (N,) and ``probabilities`` (N, C) against ``label`` (N,), N > 0.

    Averages run over the classes found in ``label``. A metric that is undefined is None.
    """
    count = len(classes)
    confusion = np.bincount(label * count + predicted, minlength=count**2).reshape(count, count)
    hits, support, calls = (
        part.astype(float) for part in (confusion.diagonal(), confusion.sum(1), confusion.sum(0))
    )
    present = support > 0
    wins = _pairwise_wins(label, probabilities)
    rivals = np.outer(support, support) * (1 - np.eye(count))
    rates = _rates(hits, support, calls, beta)
    micro = _rates(hits.sum(), support.sum(), calls[present].sum(), beta)
    auc = _ratio(wins.sum(1), rivals.sum(1))
    scores = {
        "accuracy": micro["recall"],
        "balanced_accuracy": rates["recall"][present].mean(),
        **{f"{name}_macro": np.nan_to_num(rate[present]).mean() for name, rate in rates.items()},
        **{f"{name}_micro": rate for name, rate in micro.items()},
        "mcc": _matthews(hits, support, calls),
        "auc_ovr": auc[present].mean(),
        "auc_ovo": _ratio(wins, rivals)[rivals > 0].mean() if rivals.any() else np.nan,
        "calibration_error": _calibration_error(label, predicted, probabilities),
    }
    per_class = {
        name: {key: number(values[index]) for key, values in (rates | {"auc": auc}).items()}
        | {"support": int(support[index])}
        for index, name in enumerate(classes)
    }
    return {name: number(value) for name, value in scores.items()} | {
        "samples": len(label),
        "per_class": per_class,
        "confusion": confusion.tolist(),
    }


def roc_points(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at each distinct score, from (0, 0) to (1, 1)."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    false, true = (np.r_[0, np.bincount(ranks, side).cumsum()] for side in (~is_positive, is_positive))
    return false / false[-1], true / true[-1]


def number(value: Any) -> float | None:
    """A float that JSON can hold: None in place of NaN."""
    return float(value) if value is not None and np.isfinite(value) else None


def _ratio(part: Any, whole: Any) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


def _rates(hits: Any, support: Any, calls: Any, beta: float) -> dict[str, np.ndarray]:
    return {
        "precision": _ratio(hits, calls),
        "recall": _ratio(hits, support),
        "fbeta": _ratio((1 + beta**2) * hits, beta**2 * support + calls),
    }


def _matthews(hits: np.ndarray, support: np.ndarray, calls: np.ndarray) -> float:
    total = support.sum()
    label_spread, call_spread = total**2 - support @ support, total**2 - calls @ calls
    if label_spread == 0:
        return np.nan
    if call_spread == 0:  # Always naming one class is no better than chance.
        return 0.0
    return (hits.sum() * total - support @ calls) / np.sqrt(label_spread * call_spread)


def _pairwise_wins(label: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """(C, C): in how many pairs a sample of class i has a higher p_i than one of class j; a tie is half."""
    count = probabilities.shape[1]
    wins = np.zeros((count, count))
    for index, column in enumerate(probabilities.T):
        own = np.sort(column[label == index])
        beaten_by = len(own) - (own.searchsorted(column, "left") + own.searchsorted(column, "right")) / 2
        wins[index] = np.bincount(label, beaten_by, minlength=count)
    np.fill_diagonal(wins, 0)
    return wins


def _calibration_error(label: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> float:
    """Expected calibration error of the predicted class's probability, in bins of equal width."""
    confidence = probabilities[np.arange(len(label)), predicted]
    bins = np.digitize(confidence, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], right=True)
    return np.abs(np.bincount(bins, (predicted == label) - confidence)).sum() / len(label)
