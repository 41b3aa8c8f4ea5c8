import numpy as np

from dgpath import Aggregator


class Majority(Aggregator):
    """Each patch votes for its likeliest class. The mean probability breaks ties."""

    name = "majority"

    def aggregate(self, probabilities: np.ndarray) -> np.ndarray:
        votes = np.bincount(probabilities.argmax(axis=1), minlength=probabilities.shape[1])
        # As half a vote, the mean settles a tie and can never overturn a lead.
        scores = votes + probabilities.mean(axis=0, dtype=np.float64) / 2
        return scores / scores.sum()
