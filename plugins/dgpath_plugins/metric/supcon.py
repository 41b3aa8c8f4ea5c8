import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import MetricLoss, option


class SupCon(MetricLoss):
    """Supervised contrastive loss (Khosla et al. 2020, Eq. 2), on cosine similarities.

    https://arxiv.org/abs/2004.11362
    """

    name = "supcon"

    temperature: float = option(0.1, "Softmax temperature τ", gt=0)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        unit = F.normalize(embeddings, dim=1)
        itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        log_p = (unit @ unit.T / self.temperature).masked_fill(itself, -1e9).log_softmax(1)
        positives = (labels[:, None] == labels) & ~itself
        counts = positives.sum(1)
        losses = -(log_p * positives).sum(1) / counts.clamp_min(1)
        return losses.sum() / (counts > 0).sum().clamp_min(1)
