import torch
from torch import Tensor

from dgpath import MetricLoss, option


class Contrastive(MetricLoss):
    """Contrastive loss (Hadsell et al. 2006): pairs of one class attract, and others repel up to a margin.

    https://doi.org/10.1109/CVPR.2006.100
    """

    name = "contrastive"

    margin: float = option(1.0, "Euclidean distance beyond which two classes stop repelling", gt=0)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        squared = self.squared_distances(embeddings)
        distances = squared.clamp_min(1e-12).sqrt()  # The root has no slope at zero.
        losses = torch.where(labels[:, None] == labels, squared, (self.margin - distances).relu().square())
        pairs = len(labels) * (len(labels) - 1) // 2
        return 0.5 * losses.triu(1).sum() / max(pairs, 1)
