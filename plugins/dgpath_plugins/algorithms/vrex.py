import torch.nn.functional as F
from torch import Tensor

from dgpath import Batch, LogUniform, Output, option

from ._late_penalty import LatePenalty


class VREx(LatePenalty):
    """Variance risk extrapolation (Krueger et al. 2021): all source sites should have the same risk."""

    name = "vrex"

    weight: float = option(10.0, "Weight β of the variance of the risks", search=LogUniform(0.1, 1e4), ge=0)

    def penalty(self, batch: Batch, output: Output) -> Tensor:
        risks = batch.site_means(F.cross_entropy(output.logits, batch.labels, reduction="none"))
        return risks.var(correction=0)
