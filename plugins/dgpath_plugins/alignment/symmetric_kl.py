from collections.abc import Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import AlignmentLoss, SiteOutput, option


class SymmetricKL(AlignmentLoss):
    """Symmetric KL divergence between two sites' soft confusion matrices (MASF's global class alignment)."""

    name = "symmetric_kl"

    temperature: float = option(2.0, "Softmax temperature τ", gt=0)

    def forward(self, a: SiteOutput, b: SiteOutput) -> Tensor:
        return self.mean_over([a, b])

    def mean_over(
        self, sites: Sequence[SiteOutput], pairs: Sequence[tuple[int, int]] | None = None
    ) -> Tensor:
        log_p, has_class = self._confusions(sites)
        p = log_p.exp()
        divergences = 0.5 * ((p[:, None] - p) * (log_p[:, None] - log_p)).sum(3)
        by_pair = (divergences * (has_class[:, None] & has_class)).mean(2).flatten().unbind()
        chosen = pairs if pairs is not None else combinations(range(len(sites)), 2)
        return torch.stack([by_pair[a * len(sites) + b] for a, b in chosen]).mean()

    def _confusions(self, sites: Sequence[SiteOutput]) -> tuple[Tensor, Tensor]:
        """The log-softmax of mean logits (sites, classes, classes), and whether each site has each class."""
        logits = torch.cat([site.logits for site in sites])
        classes = logits.shape[1]
        cells = torch.cat([site.labels + at * classes for at, site in enumerate(sites)])
        members = (torch.arange(len(sites) * classes, device=logits.device)[:, None] == cells).to(
            logits.dtype
        )
        counts = members.sum(1, keepdim=True)
        means = (members @ logits / counts.clamp_min(1)).view(len(sites), classes, classes)
        return F.log_softmax(means / self.temperature, dim=2), counts.view(len(sites), classes) > 0
