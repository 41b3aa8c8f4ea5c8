import numpy as np

from dgpath import FeaturePooling


class MeanFeature(FeaturePooling):
    """The mean of a slide's features, taken before the head. The default on features with slide labels."""

    name = "pooled"

    def pool(self, features: np.ndarray) -> np.ndarray:
        return features.mean(axis=0, dtype=np.float64)
