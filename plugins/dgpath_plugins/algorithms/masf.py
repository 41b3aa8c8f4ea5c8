from collections.abc import Sequence
from itertools import pairwise
from types import MappingProxyType

import torch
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

from ._uneven import EVERY_TASK, MetaSplit, draw_meta_split


class MASF(StepAlgorithm):
    """Model-agnostic learning of semantic features (Dou et al. 2019), as in hospital-agnostic learning.

    After a trial step on the meta-train sites, their class relations should match the meta-test site's, and
    all samples should cluster by class in the space of a metric net.

    https://arxiv.org/abs/1910.13580
    """

    name = "masf"
    min_sites = 2
    tasks = EVERY_TASK
    defaults = MappingProxyType({"masf.sites_by_size": True})

    inner_lr: float = option(
        0.01, "Rate α of the trial step; 0 needs one pass only", search=LogUniform(1e-3, 0.1), ge=0
    )
    clip_norm: float = option(2.0, "Largest L2 norm of each tensor's gradient in the trial step", gt=0)
    beta1: float = option(1.0, "Weight of the alignment loss", search=LogUniform(0.1, 10), ge=0)
    beta2: float = option(0.005, "Weight of the metric loss", search=LogUniform(5e-4, 0.05), ge=0)
    second_order: bool = option(False, "Differentiate through the trial step")
    sites_by_size: bool = option(
        False, "Weigh each meta-train site's loss by its share of the batch. A study turns this on unless set"
    )
    metric_widths: list[int] | None = option(
        None, "Layer widths of the metric net. Default: 1024,256, or D,D on D features if D is under 128"
    )
    metric_lr: float | None = option(None, "Rate γ of the metric net. Default: train.lr", gt=0)
    alignment: AlignmentLoss = part("symmetric_kl", "Aligns each meta-train site with the meta-test site")
    metric: MetricLoss = part("triplet", "Clusters the metric net's embeddings by class")

    @property
    def takes_uneven_sites(self) -> bool:  # type: ignore[override]
        return self.alignment.takes_uneven_sites

    def build(self) -> None:
        width, widths = self.network.width, self.metric_widths
        if widths is None:
            widths = [width, width] if width < 128 else [1024, 256]
        self.metric_net = nn.Sequential()
        for inputs, outputs in pairwise([width, *widths]):
            self.metric_net.extend([nn.Linear(inputs, outputs), nn.LeakyReLU(0.2)])
        own_rate = {"lr": self.metric_lr} if self.metric_lr else {}
        self.metric_optimizer = self.make_optimizer(self.metric_net.parameters(), **own_rate)

    def update(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        self.metric_optimizer.zero_grad()
        split = draw_meta_split(batch)
        inner = batch.of_sites(split.train)
        pairs = [(site, split.test) for site in range(batch.num_sites) if site != split.test]
        if self.inner_lr == 0:
            output = self.network(batch.inputs)
            pieces = batch.split(output.logits)
            task_loss = self._task_loss(inner, torch.cat([pieces[site] for site in split.train]), split)
            meta_loss = self._meta_loss(batch, output, pairs)
            (task_loss + meta_loss).backward()
        else:
            logits = self.network(
                inner.inputs, track_statistics=False, twice_differentiable=self.second_order
            ).logits
            task_loss = self._task_loss(inner, logits, split)
            backward = self._second_order if self.second_order else self._first_order
            meta_loss = backward(batch, task_loss, pairs)
        self.optimizer.step()
        self.metric_optimizer.step()
        return task_loss + meta_loss

    def _task_loss(self, inner: Batch, logits: Tensor, split: MetaSplit) -> Tensor:
        # The paper's plain mean (Eq. 1) undoes the balance of classes where sites differ in size.
        if self.sites_by_size:
            return split.train_factor * inner.loss(logits)
        return inner.site_losses(logits).mean()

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
        features = output.features.detach().lerp(output.features, self.beta2)
        metric = self.metric(self.metric_net(features), batch.labels)
        return metric.add(alignment, alpha=self.beta1).add(metric.detach(), alpha=self.beta2 - 1)
