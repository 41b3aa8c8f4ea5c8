import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Batch, LogUniform, StepAlgorithm, option


class GroupDRO(StepAlgorithm):
    """Group distributionally robust optimisation (Sagawa et al. 2020): sites with a high risk gain weight."""

    name = "groupdro"
    min_sites = 2

    eta: float = option(0.01, "Rate η at which the sites' weights move", search=LogUniform(1e-3, 0.1), ge=0)

    log_weights: Tensor

    def build(self) -> None:
        self.register_buffer("log_weights", torch.zeros(self.task.num_sites))

    def loss(self, batch: Batch) -> Tensor:
        losses = F.cross_entropy(self.network(batch.inputs).logits, batch.labels, reduction="none")
        risks = batch.site_means(losses)
        self.log_weights.copy_((self.log_weights + self.eta * risks.detach()).log_softmax(0))
        return self.log_weights.exp() @ risks
