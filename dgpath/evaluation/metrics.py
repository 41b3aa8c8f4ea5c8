"""The curve behind AUC, for figures."""

import numpy as np


def roc_points(is_positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at each distinct score, from (0, 0) to (1, 1)."""
    from sklearn.metrics import roc_curve  # Not at the top: scoring would wait for it.

    return roc_curve(is_positive, scores, drop_intermediate=False)[:2]
