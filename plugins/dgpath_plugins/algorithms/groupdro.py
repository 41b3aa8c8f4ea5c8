import torch
from torch import Tensor

from dgpath import Batch, LogUniform, StepAlgorithm, option

from ._uneven import site_indices, site_shares


class GroupDRO(StepAlgorithm):
    """Group distributionally robust optimisation (Sagawa et al. 2020): sites with a high loss gain weight.

    https://arxiv.org/abs/1911.08731
    """

    name = "groupdro"
    min_sites = 2
    tasks = ("classification", "regression")  # A site's Cox loss grows with its size.

    eta: float = option(0.01, "Rate η at which the sites' weights move", search=LogUniform(1e-3, 0.1), ge=0)

    log_weights: Tensor

    def build(self) -> None:
        self.register_buffer("log_weights", torch.zeros(self.task.num_sites))

    def loss(self, batch: Batch) -> Tensor:
        risks, present = batch.site_losses(self.network(batch.inputs).logits), site_indices(batch)
        shares = site_shares(batch, risks)
        with torch.no_grad():
            # Moves are measured from the mean risk, so that an absent site neither gains nor loses.
            moved = self.log_weights.index_add(0, present, risks - shares @ risks, alpha=self.eta)
            self.log_weights.copy_(moved.log_softmax(0))
        return (self.log_weights[present] + shares.log()).softmax(0) @ risks
