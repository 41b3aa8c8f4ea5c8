from torch import Tensor

from dgpath import Batch, LogUniform, Output, option

from ._late_penalty import LatePenalty
from ._uneven import site_shares


class VREx(LatePenalty):
    """Variance risk extrapolation (Krueger et al. 2021): all source sites should have the same loss.

    https://arxiv.org/abs/2003.00688
    """

    name = "vrex"
    tasks = ("classification", "regression")  # A site's Cox loss grows with its size.

    weight: float = option(
        10.0, "Weight β of the variance of the sites' losses", search=LogUniform(0.1, 1e4), ge=0
    )

    def penalty(self, batch: Batch, output: Output) -> Tensor:
        risks = batch.site_losses(output.logits)
        shares = site_shares(batch, risks)
        return shares @ (risks - shares @ risks).square()
