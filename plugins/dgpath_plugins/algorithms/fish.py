import random

import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Batch, LogUniform, StepAlgorithm, option


class Fish(StepAlgorithm):
    """Fish (Shi et al. 2022): align the sites' gradients: step on each in turn, keep part of the move."""

    name = "fish"
    min_sites = 2

    meta_lr: float = option(0.5, "Share ε of the move that is kept", search=LogUniform(0.05, 1), gt=0, le=1)

    def update(self, batch: Batch) -> Tensor:
        weights = self.network.trainable()
        start = [weight.detach().clone() for weight in weights]
        sites = list(zip(batch.split(batch.inputs), batch.split(batch.labels), strict=True))
        random.shuffle(sites)
        losses = []
        for inputs, labels in sites:
            self.optimizer.zero_grad()
            losses.append(F.cross_entropy(self.network(inputs, track_statistics=False).logits, labels))
            losses[-1].backward()
            self.optimizer.step()
        with torch.no_grad():
            for weight, before in zip(weights, start, strict=True):
                weight.lerp_(before, 1 - self.meta_lr)
            if list(self.network.buffers()):
                self.network(batch.inputs)  # BatchNorm's running statistics come from all sites together.
            return torch.stack(losses).mean()
