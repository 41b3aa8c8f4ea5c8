import torch
from torch import Tensor

from dgpath import MetricLoss, option


class SemiHardTriplet(MetricLoss):
    """Triplet loss with semi-hard negatives (Schroff et al. 2015), on squared Euclidean distances.

    Each anchor and positive take the nearest negative that is farther than the positive, else the farthest.

    https://arxiv.org/abs/1503.03832
    """

    name = "triplet"

    margin: float = option(10.0, "How much farther than the positive a negative should be", ge=0)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        centred = embeddings - embeddings.detach().mean(0)
        # Given its triplets, the loss is a quadratic form, so autograd follows one product and no mining.
        form, hinged_share = self._mine(self.squared_distances(centred.detach()), labels)
        return (form @ centred * centred).sum() + self.margin * hinged_share

    def _mine(self, distances: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's (N, N) form, and the share of pairs inside the margin.

        One sort per anchor takes N² memory; the usual mask over triplets takes N³.
        """
        same = (labels[:, None] == labels).to(distances.dtype)
        # A negative at a positive's very distance is not farther. The anchor itself comes last.
        ranked, order = (
            distances.nextafter(distances + same * (distances + 1))
            .fill_diagonal_(-1)
            .sort(1, descending=True)
        )
        positive = same.gather(1, order)
        negative = 1 - positive
        has_negative, farthest = negative.max(1, keepdim=True)
        places = torch.arange(len(labels), dtype=same.dtype, device=same.device)
        partner = (negative * places).cummax(1).values.long().maximum(farthest)
        pairs = positive.mul_(has_negative)
        pairs[:, -1] = 0
        hinged = (ranked - ranked.gather(1, partner)).add_(self.margin).gt_(0).mul_(pairs)
        hinged /= pairs.sum().clamp_min(1)
        weights = torch.empty_like(hinged).scatter_(1, order, hinged.scatter_add(1, partner, -hinged))
        # Σ w·|a − b|² in inner products. Each row of w sums to zero.
        return weights.sum(0).diag().sub_(weights, alpha=2), hinged.sum()
