from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from dgpath import MetricLoss, option

from ._pairwise import FeatureDistance


class MMDLoss(FeatureDistance):
    """Squared maximum mean discrepancy of two sites' features (Gretton et al. 2012), with Gaussian kernels.

    This is the unbiased estimate, which can be negative. On a few samples a site, the biased one is mostly
    its bias, and is lowest when all features collapse to one point. https://jmlr.org/papers/v13/gretton12a.html
    """

    name = "mmd"

    gammas: Annotated[list[PositiveFloat], Field(min_length=1)] = option(
        [0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0], "The kernel sums exp(−γ·distance²) over these γ"
    )

    def distances(
        self, features: Tensor, labels: Tensor, members: Tensor, sides: Tensor
    ) -> tuple[Tensor, Tensor]:
        distances = MetricLoss.squared_distances(features)
        exponents = torch.stack([-gamma * distances for gamma in self.gammas])
        kernel = exponents.clamp_min(-40).exp().sum(0)  # Denormal numbers are slow on a CPU.
        # Leaving out a sample's pair with itself takes from the pairs within a class. To keep that even, a
        # site's i-th sample of a class is paired with no other site's i-th of that class either.
        same_class = labels[:, None] == labels
        ranks = (members.T @ members * same_class).tril().sum(1)
        paired = (~same_class | (ranks[:, None] != ranks)).to(kernel.dtype)
        sums, counts = (((sides @ each)[:, None] * sides).sum(3) for each in (kernel * paired, paired))
        means = sums / counts.clamp_min(1)
        return means[0, 0] + means[1, 1] - 2 * means[0, 1], counts.amin((0, 1)) > 0
