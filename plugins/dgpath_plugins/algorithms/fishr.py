import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Batch, LogUniform, Output, Uniform, option

from ._late_penalty import LatePenalty
from ._uneven import site_indices, site_shares


class Fishr(LatePenalty):
    """Fishr (Ramé et al. 2022): the classifier's per-sample gradients should vary alike at every site.

    https://arxiv.org/abs/2109.02934
    """

    name = "fishr"
    early_weight = 0.0

    weight: float = option(1000.0, "Weight λ of the penalty", search=LogUniform(10, 1e4), ge=0)
    warm_up = 0.3
    ema: float = option(
        0.95, "Decay γ of the variances' moving average", search=Uniform(0.9, 0.99), ge=0, lt=1
    )
    scale_free: bool | None = option(
        None, "Make the penalty independent of the features' size and of γ. Default: only for a linear head"
    )

    variances: Tensor

    def build(self) -> None:
        shape = (self.task.num_sites, self.task.num_classes, self.network.width + 1)
        self.register_buffer("variances", torch.zeros(shape))

    def penalty(self, batch: Batch, output: Output) -> Tensor:
        # A sample's gradient is the outer product of its error and its features, with a 1 for the bias.
        classes = torch.arange(self.task.num_classes, device=batch.labels.device)
        errors = output.logits.softmax(1) - (batch.labels[:, None] == classes).to(output.logits.dtype)
        # The penalty grows with the fourth power of the features, and would soon drown the loss.
        is_free = self.task.penalty is not None if self.scale_free is None else self.scale_free
        features = F.rms_norm(output.features, output.features.shape) if is_free else output.features
        features = F.pad(features, (0, 1), value=1.0)
        present, shares = site_indices(batch), site_shares(batch, errors)
        members = (present[:, None, None] == batch.sites) / (len(batch) * shares[:, None, None])
        current = members * errors.T.square() @ features.square() - (members * errors.T @ features).square()
        # One sample has no variance, so its site's average stays as it is, and takes no part.
        takes_part = shares > 1.5 / len(batch)
        variances = self.variances[present].lerp(
            current, (1 - self.ema) * takes_part.to(shares.dtype)[:, None, None]
        )
        self.variances[present] = variances.detach()
        weights = F.normalize(shares * takes_part, p=1, dim=0)
        gaps = variances - torch.tensordot(weights, variances, dims=1)
        # Only 1 − γ of an average has a gradient. DomainBed makes up for that before squaring, so twice.
        return weights @ gaps.square().mean((1, 2)) / (1 - self.ema) ** (1 if is_free else 2)
