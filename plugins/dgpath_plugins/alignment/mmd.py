from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from dgpath import MetricLoss, option

from ._site_distance import SiteDistance


class MMDLoss(SiteDistance):
    """Squared maximum mean discrepancy of two sites' features (Gretton et al. 2012), with Gaussian kernels.

    This is the unbiased estimate, which can be negative. On a few samples a site, the biased one is mostly
    its bias, and is lowest when all features collapse to one point.
    """

    name = "mmd"

    gammas: Annotated[list[PositiveFloat], Field(min_length=1)] = option(
        [0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0], "The kernel sums exp(−γ·distance²) over these γ"
    )

    def inner_products(self, features: Tensor, members: Tensor) -> Tensor:
        distances = MetricLoss.squared_distances(features)
        exponents = torch.stack([-gamma * distances for gamma in self.gammas])
        kernel = exponents.clamp_min(-40).exp().sum(0)  # Denormal numbers are slow on a CPU.
        # The i-th sample of a site is paired with the i-th of no site, its own included.
        positions = (members.cumsum(1) * members).sum(0)
        pairs = (positions[:, None] != positions).to(kernel.dtype)
        return members @ (kernel * pairs) @ members.T / (members @ pairs @ members.T).clamp_min(1)
