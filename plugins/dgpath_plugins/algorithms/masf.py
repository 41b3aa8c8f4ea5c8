from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dgpath import (
    AlignmentLoss,
    Batch,
    LogUniform,
    MetricLoss,
    Output,
    StepAlgorithm,
    option,
    part,
    shifted_weights,
)


class MASF(StepAlgorithm):
    """Model-agnostic learning of semantic features (Dou et al. 2019), as in hospital-agnostic learning.

    After a trial step on the meta-train sites, their class relations should match the meta-test site's, and
    all samples should cluster by class in the space of a metric net.
    """

    name = "masf"
    min_sites = 2

    inner_lr: float = option(
        0.01, "Rate α of the trial step; 0 needs one pass only", search=LogUniform(1e-3, 0.1), ge=0
    )
    clip_norm: float = option(2.0, "Largest L2 norm of each tensor's gradient in the trial step", gt=0)
    beta1: float = option(1.0, "Weight of the alignment loss", search=LogUniform(0.1, 10), ge=0)
    beta2: float = option(0.005, "Weight of the metric loss", search=LogUniform(5e-4, 0.05), ge=0)
    second_order: bool = option(False, "Differentiate through the trial step")
    metric_widths: list[int] = option([1024, 256], "Layer widths of the metric net")
    metric_lr: float | None = option(None, "Rate γ of the metric net. Default: train.lr", gt=0)
    alignment: AlignmentLoss = part("symmetric_kl", "Aligns each meta-train site with the meta-test site")
    metric: MetricLoss = part("triplet", "Clusters the metric net's embeddings by class")

    def build(self) -> None:
        self.metric_net = nn.Sequential()
        for inputs, outputs in pairwise([self.network.width, *self.metric_widths]):
            self.metric_net.extend([nn.Linear(inputs, outputs), nn.LeakyReLU(0.2)])
        self.metric_optimizer = self.make_optimizer(
            self.metric_net.parameters(), lr=self.metric_lr or self.task.lr
        )

    def update(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        self.metric_optimizer.zero_grad()
        meta_train, meta_test = batch.meta_split()
        pairs = [(site, meta_test) for site in meta_train]
        if self.inner_lr == 0:
            output = self.network(batch.inputs)
            risks = batch.site_means(F.cross_entropy(output.logits, batch.labels, reduction="none")).unbind()
            task_loss = torch.stack([risks[site] for site in meta_train]).mean()
            meta_loss = self._meta_loss(batch, output, pairs)
            (task_loss + meta_loss).backward()
        else:
            inner = batch.of_sites(meta_train)
            logits = self.network(
                inner.inputs, track_statistics=False, twice_differentiable=self.second_order
            ).logits
            task_loss = inner.site_means(F.cross_entropy(logits, inner.labels, reduction="none")).mean()
            backward = self._second_order if self.second_order else self._first_order
            meta_loss = backward(batch, task_loss, pairs)
        self.optimizer.step()
        self.metric_optimizer.step()
        return task_loss + meta_loss

    def _first_order(self, batch: Batch, task_loss: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
        weights = self.network.trainable()
        gradients = torch.autograd.grad(task_loss, weights, materialize_grads=True)
        with shifted_weights(weights, gradients, self._rates(gradients)):
            meta_loss = self._meta_loss(batch, self.network(batch.inputs), pairs)
            meta_loss.backward()
        for weight, gradient in zip(weights, gradients, strict=True):
            # Fused Adam needs each gradient laid out like its weight.
            weight.grad = (
                torch.empty_like(weight).copy_(gradient)
                if weight.grad is None
                else weight.grad.add_(gradient)
            )
        return meta_loss

    def _second_order(self, batch: Batch, task_loss: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
        weights = self.network.trainable()
        gradients = torch.autograd.grad(task_loss, weights, create_graph=True, materialize_grads=True)
        steps = zip(weights, self._rates(gradients), gradients, strict=True)
        adapted = [weight - rate * gradient for weight, rate, gradient in steps]
        meta_loss = self._meta_loss(batch, self.network.at(adapted, batch.inputs), pairs)
        (task_loss + meta_loss).backward()
        return meta_loss

    def _rates(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Clipping a tensor's gradient is the same as lowering its rate."""
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        return (self.inner_lr * self.clip_norm / norms.clamp_min(self.clip_norm)).unbind()

    def _meta_loss(self, batch: Batch, output: Output, pairs: list[tuple[int, int]]) -> Tensor:
        alignment = self.alignment.mean_over(batch.by_site(output), pairs)
        # In one backward pass the metric net gets the whole gradient (Eq. 7), the network β2 of it (Eq. 6).
        constant = output.features.detach()
        metric = self.metric(
            self.metric_net(constant + self.beta2 * (output.features - constant)), batch.labels
        )
        return self.beta1 * alignment + self.beta2 * metric.detach() + (metric - metric.detach())
