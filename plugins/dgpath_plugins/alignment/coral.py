from torch import Tensor

from ._site_distance import SiteDistance


class CoralLoss(SiteDistance):
    """Mean squared difference of two sites' feature covariances (Sun and Saenko 2016) and means."""

    name = "coral"

    def inner_products(self, features: Tensor, members: Tensor) -> Tensor:
        counts, width = members.sum(1, keepdim=True), features.shape[1]
        means = members @ features / counts
        centred = features - members.T @ means
        # ⟨AᵀA, BᵀB⟩ = ‖ABᵀ‖², so no D × D covariance is ever formed.
        weights = members / (counts - 1).clamp_min(1)
        covariances = weights @ (centred @ centred.T).square() @ weights.T
        offsets = means - means.mean(0).detach()  # Keeps the distances from cancelling.
        return offsets @ offsets.T / width + covariances / width**2
