import numpy as np

from dgpath import NewSite, fit_correction, option
from dgpath_plugins.adapters._local_head import LocalHead


class Refit(LocalHead):
    """A baseline: ridge logistic regression on the local labels alone, in place of the trained head."""

    name = "refit"

    looseness: float = option(30.0, "Prior variance of a slide's logits", gt=0, le=1e4)

    def solve(self, coordinates: np.ndarray, labels: np.ndarray, site: NewSite) -> tuple[np.ndarray, ...]:
        undecided = np.zeros((len(labels), labels.max() + 1))
        found = fit_correction(coordinates, undecided, labels, site.weights, self.looseness)
        return found.weight, found.bias
