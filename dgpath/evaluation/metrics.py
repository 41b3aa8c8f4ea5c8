"""The metrics of one run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import metrics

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
    everything = np.arange(len(classes))
    support = np.bincount(label, minlength=len(classes))
    present = np.flatnonzero(support)
    has_rivals = len(present) > 1
    rates, micro = (
        _rates(label, predicted, beta, everything, None),
        _rates(label, predicted, beta, present, "micro"),
    )
    auc = np.full(len(classes), np.nan)
    if has_rivals:
        auc[present] = [metrics.auc(*roc_points(label == at, probabilities[:, at])) for at in present]
    scores = {
        "accuracy": micro["recall"],
        "balanced_accuracy": rates["recall"][present].mean(),
        **{f"{name}_macro": np.nan_to_num(rate[present]).mean() for name, rate in rates.items()},
        **{f"{name}_micro": np.nan_to_num(rate) for name, rate in micro.items()},
        "mcc": metrics.matthews_corrcoef(label, predicted) if has_rivals else None,
        "auc_ovr": auc[present].mean(),
        "auc_ovo": _pairwise_auc(label, probabilities, present) if has_rivals else None,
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
        "confusion": metrics.confusion_matrix(label, predicted, labels=everything).tolist(),
    }


def roc_points(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at each distinct score, from (0, 0) to (1, 1)."""
    return metrics.roc_curve(is_positive, scores, drop_intermediate=False)[:2]


def number(value: Any) -> float | None:
    """A float that JSON can hold: None in place of NaN."""
    return float(value) if value is not None and np.isfinite(value) else None


def _rates(
    label: np.ndarray, predicted: np.ndarray, beta: float, classes: np.ndarray, average: str | None
) -> dict[str, np.ndarray]:
    rates = metrics.precision_recall_fscore_support(
        label, predicted, beta=beta, labels=classes, average=average, zero_division=np.nan
    )
    return dict(zip(("precision", "recall", "fbeta"), rates[:3], strict=True))


def _pairwise_auc(label: np.ndarray, probabilities: np.ndarray, present: np.ndarray) -> float:
    """Hand and Till's AUC. scikit-learn's refuses a site that lacks one of the model's classes."""
    areas = []
    for index in present:
        column = probabilities[:, index]
        own = np.sort(column[label == index])
        beaten_by = 1 - (own.searchsorted(column, "left") + own.searchsorted(column, "right")) / (
            2 * len(own)
        )
        areas += [beaten_by[label == rival].mean() for rival in present if rival != index]
    return float(np.mean(areas))


def _calibration_error(label: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> float:
    """Expected calibration error of the predicted class's probability, in bins of equal width."""
    confidence = probabilities[np.arange(len(label)), predicted]
    bins = np.digitize(confidence, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], right=True)
    return np.abs(np.bincount(bins, (predicted == label) - confidence)).sum() / len(label)
