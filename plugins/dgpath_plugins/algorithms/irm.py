from torch import Tensor

from dgpath import Batch, LogUniform, Output, option

from ._late_penalty import LatePenalty
from ._uneven import site_shares


class IRM(LatePenalty):
    """Invariant risk minimisation (Arjovsky et al. 2019): rescaling the logits should help no site.

    https://arxiv.org/abs/1907.02893
    """

    name = "irm"

    weight: float = option(1.0, "Weight λ of the IRMv1 penalty", search=LogUniform(0.1, 1e4), ge=0)

    def penalty(self, batch: Batch, output: Output) -> Tensor:
        logits, labels = output.logits, batch.labels
        # The derivative of each sample's loss in a factor on its logits, at 1.
        slopes = (logits.softmax(1) * logits).sum(1) - logits.gather(1, labels[:, None])[:, 0]
        # A squared batch mean is too large by its variance, which in a balanced batch lies within classes.
        peers = ((batch.sites[:, None] == batch.sites) & (labels[:, None] == labels)).to(slopes.dtype)
        counts = peers.sum(1)
        noise = (slopes - peers @ slopes / counts).square() * counts / (counts - 1).clamp_min(1)
        squares = site_shares(batch, slopes) @ batch.site_means(slopes).square()
        return squares - batch.site_means(noise).sum() / len(batch)
