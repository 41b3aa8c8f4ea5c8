import torch
from torch import Tensor

from ._pairwise import FeatureDistance


class CoralLoss(FeatureDistance):
    """Mean squared difference of two sites' feature covariances (Sun and Saenko 2016) and means.

    Where a site has one sample, only the means are compared. https://arxiv.org/abs/1607.01719
    """

    name = "coral"

    def distances(
        self, features: Tensor, labels: Tensor, members: Tensor, sides: Tensor
    ) -> tuple[Tensor, Tensor]:
        width, counts = features.shape[1], sides.sum(2, keepdim=True)
        fewest, shares = counts.amin(0), sides / counts.clamp_min(1)
        mean_gaps = (shares.diff(dim=0)[0] @ features).square().sum(1)
        # Shifting a site changes no covariance, and keeps the sums below from cancelling.
        centred = features - members.T @ (members @ features.detach() / members.sum(1, keepdim=True))

        # A covariance is c · (Σ share · xxᵀ − mmᵀ) with c = n / (n − 1). Since ⟨xxᵀ, yyᵀ⟩ = (x · y)², the
        # squared difference of two needs only inner products, and no D × D matrix is ever formed.
        factors = (fewest > 1) * counts / (counts - 1).clamp_min(1)
        factors[1].neg_()
        weights, products = (factors * shares).sum(0), centred @ centred.T
        with_means = shares @ products
        of_samples = weights @ products.square() - (2 * factors * with_means.square()).sum(0)
        of_means = (with_means[:, None] * shares).sum(3, keepdim=True).square() * (factors[:, None] * factors)
        covariance_gaps = torch.linalg.vecdot(of_samples, weights) + of_means.sum((0, 1, 3))
        return torch.add(mean_gaps, covariance_gaps, alpha=1 / width) / width, fewest[:, 0] > 0
