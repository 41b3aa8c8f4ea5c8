import numpy as np

from dgpath import option
from dgpath_plugins.aggregators.majority import Majority


class Confident(Majority):
    """A majority vote of the confident patches (Wei et al. 2019). If a slide has none, all vote.

    https://doi.org/10.4103/jpi.jpi_87_18
    """

    name = "confident"

    threshold: float = option(0.7, "Least probability that a voting patch gives its class", ge=0, le=1)

    def aggregate(self, probabilities: np.ndarray) -> np.ndarray:
        is_confident = probabilities.max(axis=1) >= self.threshold
        return super().aggregate(probabilities[is_confident] if is_confident.any() else probabilities)
