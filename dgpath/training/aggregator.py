"""The aggregator extension point."""

import numpy as np
from torch import Tensor, nn

from dgpath.plugin.base import Plugin
from dgpath.plugin.options import option


class Aggregator(Plugin):
    """Turns a slide's patches into its prediction."""

    kind = "aggregator"

    def aggregate(self, probabilities: np.ndarray) -> np.ndarray:
        """(patches, classes) → (classes,) scores that sum to 1. The highest is the prediction."""
        raise NotImplementedError


class BagPooling(Aggregator):
    """A trained aggregator. It takes the feature extractor's place, and a sample is a slide's bag."""

    bag_size: int = option(512, "Most patches of a slide in one training bag; scoring uses them all", ge=1)

    def build(self, input_width: int, width: int) -> nn.Module:
        """A module from bags (N, bag, ``input_width``) to (N, ``width``). Rows of zeros are padding."""
        raise NotImplementedError

    def attention(self, module: nn.Module, bags: Tensor) -> Tensor:
        """The weight (N, bag) that the module of `build` gives each patch, for heat maps."""
        raise NotImplementedError
