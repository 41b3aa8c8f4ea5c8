import numpy as np

from dgpath import Aggregator


class MeanSoftmax(Aggregator):
    """The mean of the patches' probabilities, numbers or risks."""

    name = "mean"
    tasks = ("classification", "regression", "survival")

    def aggregate(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.mean(axis=0, dtype=np.float64)
