import torch
from torch import Tensor

from dgpath import MetricLoss, option


class SemiHardTriplet(MetricLoss):
    """Triplet loss with semi-hard negatives (Schroff et al. 2015), on squared Euclidean distances.

    Each anchor and positive take the nearest negative that is farther than the positive, else the farthest.
    """

    name = "triplet"

    margin: float = option(10.0, "How much farther than the positive a negative should be", ge=0)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        distances = self.squared_distances(embeddings)
        same = labels[:, None] == labels
        negatives = (~same).sum(1, keepdim=True)
        with torch.no_grad():
            # A sort and a binary search per anchor take N² memory; the usual mask over triplets takes N³.
            ranked, order = distances.masked_fill(same, torch.inf).sort(dim=1)
            rank = torch.searchsorted(ranked, distances, right=True).minimum(negatives - 1).clamp_min(0)
        losses = (distances - distances.gather(1, order.gather(1, rank)) + self.margin).relu()
        pairs = same & (negatives > 0) & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        return (losses * pairs).sum() / pairs.sum().clamp_min(1)
