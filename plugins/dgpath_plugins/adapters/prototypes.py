import numpy as np

from dgpath import NewSite, option
from dgpath_plugins.adapters._local_head import LocalHead


class Prototypes(LocalHead):
    """A baseline: the nearest local class mean, as in Snell et al. (https://arxiv.org/abs/1703.05175)."""

    name = "prototypes"

    sharpness: float = option(5.0, "Logits for each unit of squared distance", gt=0)

    def solve(self, coordinates: np.ndarray, labels: np.ndarray, site: NewSite) -> tuple[np.ndarray, ...]:
        means = np.stack([coordinates[labels == label].mean(0) for label in range(labels.max() + 1)])
        return 2 * self.sharpness * means.T, -self.sharpness * np.square(means).sum(1)
