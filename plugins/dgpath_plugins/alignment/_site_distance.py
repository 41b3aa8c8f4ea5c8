from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from dgpath import AlignmentLoss, SiteOutput


class SiteDistance(AlignmentLoss):
    """The squared distance between two sites' summaries, from inner products taken once for all sites."""

    def inner_products(self, features: Tensor, members: Tensor) -> Tensor:
        """``features`` (N, D) and ``members`` (sites, N), a mask of zeros and ones → (sites, sites)."""
        raise NotImplementedError

    def forward(self, a: SiteOutput, b: SiteOutput) -> Tensor:
        return self.mean_over([a, b])

    def mean_over(
        self, sites: Sequence[SiteOutput], pairs: Sequence[tuple[int, int]] | None = None
    ) -> Tensor:
        features = torch.cat([site.features for site in sites])
        members = torch.block_diag(*(features.new_ones(len(site.features)) for site in sites))
        products = self.inner_products(features, members)
        squares = products.diagonal()
        distances = (squares[:, None] + squares - 2 * products).flatten().unbind()
        chosen = pairs if pairs is not None else combinations(range(len(sites)), 2)
        return torch.stack([distances[a * len(sites) + b] for a, b in chosen]).mean()
