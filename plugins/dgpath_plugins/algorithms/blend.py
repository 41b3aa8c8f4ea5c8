from typing import Annotated, NamedTuple

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from dgpath import Batch, Choice, option

from ._calibration import FOLDS, calibrate, calibration_folds
from ._site_ridge import site_ridge
from .classical import Classical


class _Head(NamedTuple):
    dual: Tensor
    offsets: Tensor
    loss: Tensor


class Blend(Classical):
    """The mean of quadratic ridge classifiers, each calibrated on source sites that it did not see.

    A few sites cannot single out a penalty, so the heads of all good ones are averaged. They add up to one
    quadratic form, so the saved model holds no sample's features.
    """

    name = "blend"

    samples: int = option(6000, "Most training samples; memory grows with their square", ge=2, le=20_000)
    penalties: Annotated[list[PositiveFloat], Field(min_length=1)] = option(
        [0.015, 0.05, 0.15, 0.5, 1.5, 5.0, 15.0],
        "Each head's ridge penalty, as a multiple of the kernel's variance",
    )
    tolerance: float = option(
        0.1, "A head is dropped if its left-out loss exceeds the best by this share", ge=0
    )
    site_weight: float = option(
        1.0,
        "Extra weight of the error that a site's samples of one class share",
        search=Choice(0, 1, 4),
        ge=0,
    )
    quadratic: float = option(0.5, "Weight of the kernel's quadratic term", search=Choice(0, 0.5, 2), ge=0)
    components: int = option(128, "Principal components that the quadratic term sees", ge=1, le=1024)

    def build(self) -> None:
        super().build()
        self.declare("bias", "weight", "axes", "forms")

    def learn_from(self, sample: Batch, labels: Tensor) -> None:
        points, sites = _directions(sample.inputs.cpu()), sample.own_sites.cpu()
        self.axes = torch.svd_lowrank(points, min(self.components, *points.shape))[2].contiguous()
        leading = points @ self.axes
        folds = calibration_folds(labels, sites, sample.groups.cpu())
        kernel, quadratic = (points @ points.T).add_(1), 0.0
        head = self._blend(kernel, labels, sites, folds)
        if self.quadratic:
            kernel.add_((leading @ leading.T).square_(), alpha=self.quadratic)
            curved = self._blend(kernel, labels, sites, folds)
            # The quadratic term drowns a signal that lies in faint directions. Short of that, it helps.
            if curved.loss <= (1 + self.tolerance) * head.loss:
                head, quadratic = curved, self.quadratic
        self.bias, self.weight = head.dual.sum(1) - head.offsets, head.dual @ points
        self.forms = torch.stack([quadratic * (leading.T * of_class) @ leading for of_class in head.dual])

    def _blend(self, kernel: Tensor, labels: Tensor, sites: Tensor, folds: Tensor) -> _Head:
        # About 1, unless the rows are equal.
        variance = (kernel.diagonal().mean() - kernel.mean()).clamp_min(0.1)
        # The last subset leaves no row out.
        subsets = (folds != torch.arange(FOLDS + 1)[:, None]) | (folds == FOLDS)
        penalties = variance * torch.tensor(self.penalties)
        heads = site_ridge(kernel, labels, sites, subsets, penalties, self.site_weight)

        rows = torch.arange(len(labels))
        fits = [calibrate(scores[folds, :, rows], labels) for scores in heads @ kernel]
        slopes, offsets, losses = map(torch.stack, zip(*fits, strict=True))
        is_kept = losses <= (1 + self.tolerance) * losses.min()
        shares = slopes * is_kept / is_kept.sum()
        return _Head(torch.tensordot(shares, heads[:, -1], dims=1), shares @ offsets, losses.min())

    def scores(self, features: Tensor) -> Tensor:
        points = _directions(features)
        leading = points @ self.axes
        return self.bias + points @ self.weight.T + (leading @ self.forms * leading).sum(2).T


def _directions(features: Tensor) -> Tensor:
    """Rows of about unit length. The 1 keeps the length of rows that have too few features to lose it."""
    return features * (features.square().sum(1, keepdim=True) + 1).rsqrt()
