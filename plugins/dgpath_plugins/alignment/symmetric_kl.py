import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import AlignmentLoss, SiteOutput, option


class SymmetricKL(AlignmentLoss):
    """Symmetric KL divergence between two sites' soft confusion matrices (MASF's global class alignment)."""

    name = "symmetric_kl"

    temperature: float = option(2.0, "Softmax temperature τ", gt=0)

    def forward(self, a: SiteOutput, b: SiteOutput) -> Tensor:
        (log_p, in_a), (log_q, in_b) = self._confusion(a), self._confusion(b)
        divergences = 0.5 * ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(1)
        return (divergences * (in_a & in_b)).mean()

    def _confusion(self, site: SiteOutput) -> tuple[Tensor, Tensor]:
        """Each class's log-softmax of its mean logits, and whether the site has the class."""
        classes = torch.arange(site.logits.shape[1], device=site.logits.device)
        members = (classes[:, None] == site.labels).to(site.logits.dtype)
        counts = members.sum(1, keepdim=True)
        means = members @ site.logits / counts.clamp_min(1)
        return F.log_softmax(means / self.temperature, dim=1), counts[:, 0] > 0
