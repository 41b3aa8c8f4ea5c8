from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import SiteOutput, option

from ._pairwise import Pairwise


class SymmetricKL(Pairwise):
    """Symmetric KL divergence between two sites' soft confusion matrices (MASF's global class alignment).

    A number or a risk counts as the logit of high against low, in each bin. https://arxiv.org/abs/1910.13580
    """

    name = "symmetric_kl"

    temperature: float = option(2.0, "Softmax temperature τ", gt=0)

    def over_pairs(self, sites: Sequence[SiteOutput], members: Tensor, pairs: Tensor) -> Tensor:
        logits = torch.cat([site.logits for site in sites])
        labels = torch.cat([site.labels for site in sites])
        classes = logits.shape[1]
        if classes == 1:
            logits, classes = F.pad(logits, (1, 0)), int(labels.max()) + 1
        cells = members[:, None] * (torch.arange(classes, device=labels.device)[:, None] == labels)
        counts = cells.sum(2, keepdim=True)
        log_p = (cells / (self.temperature * counts.clamp_min(1)) @ logits).log_softmax(2)[pairs]
        weights = counts[pairs].amin(0).sign() / (2 * classes * pairs.shape[1])
        return (log_p.exp().diff(dim=0) * log_p.diff(dim=0) * weights).sum()
