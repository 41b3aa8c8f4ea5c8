"""The curves behind the metrics of classes, for figures."""

import numpy as np
import pandas as pd

from dgpath.targets.class_metrics import CLASS_METRICS, confidence_bins

METRIC_NAMES = {key: metric.title for key, metric in CLASS_METRICS.items()}


def roc_points(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at each distinct score, from (0, 0) to (1, 1)."""
    from sklearn.metrics import roc_curve  # Not at the top: scoring would wait for it.

    return roc_curve(is_positive, scores, drop_intermediate=False)[:2]


def calibration_bins(label: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
    """The mean ``confidence``, ``accuracy`` and ``samples`` in each filled bin of the calibration error."""
    confidence, bins = confidence_bins(predicted, probabilities)
    rows = pd.DataFrame({"confidence": confidence, "accuracy": label == predicted}).groupby(bins)
    return rows.mean().assign(samples=rows.size()).reset_index(drop=True)
