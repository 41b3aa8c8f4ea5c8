import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Batch, LogUniform, Output, Uniform, option

from ._late_penalty import LatePenalty


class Fishr(LatePenalty):
    """Fishr (Ramé et al. 2022): the classifier's per-sample gradients should vary alike at every site."""

    name = "fishr"
    early_weight = 0.0

    weight: float = option(1000.0, "Weight λ of the penalty", search=LogUniform(10, 1e4), ge=0)
    warm_up = 0.3
    ema: float = option(
        0.95, "Decay γ of the variances' moving average", search=Uniform(0.9, 0.99), ge=0, lt=1
    )

    variances: Tensor

    def build(self) -> None:
        shape = (self.task.num_sites, self.task.num_classes, self.network.width + 1)
        self.register_buffer("variances", torch.zeros(shape))

    def penalty(self, batch: Batch, output: Output) -> Tensor:
        # A sample's gradient is the outer product of its error and its features, with a 1 for the bias.
        classes = torch.arange(self.task.num_classes, device=batch.labels.device)
        errors = output.logits.softmax(1) - (batch.labels[:, None] == classes).to(output.logits.dtype)
        errors = errors.unflatten(0, (batch.num_sites, -1)).mT
        features = F.pad(output.features, (0, 1), value=1.0).unflatten(0, (batch.num_sites, -1))
        size = batch.site_sizes[0]
        current = errors.square() @ features.square() / size - (errors @ features / size).square()
        variances = self.ema * self.variances + (1 - self.ema) * current
        self.variances.copy_(variances.detach())
        # Dividing by 1 − γ gives this step's variances a slope of 1, whatever γ is.
        return ((variances - variances.mean(0)) / (1 - self.ema)).square().mean()
