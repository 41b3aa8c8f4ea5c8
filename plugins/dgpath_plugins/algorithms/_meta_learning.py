"""What MASF and MLDG share: a loss that is taken after a trial step on the meta-train sites."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dgpath import Batch, Output, StepAlgorithm, option, shifted_weights

from ._uneven import EVERY_TASK


class MetaSplit(NamedTuple):
    """Positions of sites, and factors on each side's mean loss, which are 1 where sites are equal.

    With them every sample counts the same over the draws, whatever the size of its site.
    """

    train: list[int]
    test: int
    train_factor: float
    test_factor: float


def draw_meta_split(batch: Batch) -> MetaSplit:
    """Draw the meta-test site. It trains too if the others have under two samples, as BatchNorm needs two."""
    train, test = batch.meta_split()
    size, total, sites = batch.site_sizes[test], len(batch), batch.num_sites
    if total - size < 2:
        return MetaSplit(list(range(sites)), test, 1.0, size * sites / total)
    return MetaSplit(train, test, (total - size) * sites / (total * (sites - 1)), size * sites / total)


class MetaLearning(StepAlgorithm):
    """It descends a task loss at its weights, plus a meta loss one trial step further on."""

    min_sites = 2
    tasks = EVERY_TASK

    inner_lr: float
    clip_norm: float = option(2.0, "Largest L2 norm of each tensor's gradient in the trial step", gt=0)
    second_order: bool = option(False, "Differentiate through the trial step")

    def trial_logits(self, meta_train: Batch) -> Tensor:
        """The logits that the task loss is taken from."""
        inputs = meta_train.inputs
        return self.network(inputs, track_statistics=False, twice_differentiable=self.second_order).logits

    def look_ahead(self, batch: Batch, task_loss: Tensor, meta_loss_of: Callable[[Output], Tensor]) -> Tensor:
        """Take the meta loss of ``batch`` after a trial step down ``task_loss``, and backpropagate both."""
        weights = self.network.trainable()
        gradients = torch.autograd.grad(
            task_loss, weights, create_graph=self.second_order, materialize_grads=True
        )
        # Clipping a tensor's gradient is the same as lowering its rate.
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        rates = (self.inner_lr * self.clip_norm / norms.clamp_min(self.clip_norm)).unbind()
        if self.second_order:
            steps = zip(weights, rates, gradients, strict=True)
            adapted = [weight - rate * gradient for weight, rate, gradient in steps]
            meta_loss = meta_loss_of(self.network.at(adapted, batch.inputs))
            (task_loss + meta_loss).backward()
        else:
            with shifted_weights(weights, gradients, rates):
                meta_loss = meta_loss_of(self.network(batch.inputs))
                meta_loss.backward()
            torch.autograd.backward(weights, gradients)  # Adds them to .grad, laid out as fused Adam needs.
        return meta_loss
