from typing import ClassVar

from torch import Tensor

from dgpath import Batch, Output, StepAlgorithm, Uniform, option


class LatePenalty(StepAlgorithm):
    """The mean loss plus a penalty that takes its full ``weight`` after a warm-up."""

    min_sites = 2
    takes_uneven_sites = True
    early_weight: ClassVar[float] = 1.0

    weight: float
    warm_up: float = option(
        0.1, "Share of the steps before the penalty takes its full weight", search=Uniform(0, 0.5), ge=0, lt=1
    )

    def penalty(self, batch: Batch, output: Output) -> Tensor:
        raise NotImplementedError

    def loss(self, batch: Batch) -> Tensor:
        start = int(self.warm_up * self.task.steps)
        if self.step == start and self.weight > self.early_weight:
            self.optimizer.state.clear()  # Adam's moments are those of far smaller gradients.
        weight = self.weight if self.step >= start else min(self.weight, self.early_weight)
        output = self.network(batch.inputs)
        return batch.loss(output.logits) + weight * self.penalty(batch, output)
