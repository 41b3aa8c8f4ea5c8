import torch.nn.functional as F
from torch import Tensor

from dgpath import Batch, StepAlgorithm


class ERM(StepAlgorithm):
    """Empirical risk minimisation: cross-entropy on all source sites together. Every study's baseline."""

    name = "erm"

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.network(batch.inputs).logits, batch.labels)
