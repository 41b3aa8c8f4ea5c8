"""The checks of alignment losses and metric losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath.testing._subject import Subject, require, require_repeatable, shape_of
from dgpath.testing._toys import CLASSES
from dgpath.training.batch import SiteOutput

_WIDTH = 8
_LABELS = torch.arange(CLASSES).repeat(8)
_SAFELY = "Mask empty groups, clamp what you divide by, and add a small number under a square root."


def has_a_gradient(subject: Subject) -> None:
    """It must return a scalar tensor whose gradient reaches its inputs."""
    gradient = _gradient(subject, _mixed(), _LABELS, "On an ordinary batch")
    require(gradient.any(), "Its gradient is zero. Look for .detach(), .item(), argmax or torch.no_grad().")


def is_deterministic(subject: Subject) -> None:
    """One seed must give the same value."""
    require_repeatable(subject, lambda loss: _value(loss, _mixed(), _LABELS))


def grows_as_sites_part(subject: Subject) -> None:
    """It must be higher for two sites that differ than for two that are alike."""
    loss, site, twin = subject.make(), _clustered(0), _clustered(1)
    alike, apart = (
        _value(loss, torch.cat([site, other]), _LABELS.repeat(2)) for other in (twin, 2 * twin.roll(1, 1) + 1)
    )
    require(
        alike < apart,
        f"It is {alike:.3g} for two sites that are alike, and {apart:.3g} for two that differ. It is "
        "minimised: check its sign.",
    )


def survives_a_missing_class(subject: Subject) -> None:
    """Its value and gradient must be finite where a site lacks a class."""
    for case, labels in {
        "a site lacks a class": [0, 1, 2, 2, 0, 0, 1, 1],
        "sites share no class": [0] * 4 + [1] * 4,
    }.items():
        _gradient(subject, _mixed()[:8], torch.tensor(labels), f"Where {case}")


def survives_equal_samples(subject: Subject) -> None:
    """Its value and gradient must be finite at distance zero, since a batch can hold a sample twice."""
    _gradient(subject, _mixed()[:6].repeat(2, 1), _LABELS[:12], "Where samples repeat")
    _gradient(subject, torch.ones(12, _WIDTH), _LABELS[:12], "Where all samples are equal")


def prefers_clustered_classes(subject: Subject) -> None:
    """It must be lower when classes form clusters than when they are mixed."""
    loss, embeddings = subject.make(), _clustered(0)
    clustered, mixed = (_value(loss, embeddings, labels) for labels in (_LABELS, _LABELS.sort().values))
    require(
        clustered < mixed,
        f"It is {clustered:.3g} for clustered classes, and {mixed:.3g} for mixed ones. It is minimised: "
        "check its sign.",
    )


def survives_nothing_to_compare(subject: Subject) -> None:
    """It must stay finite and differentiable on one class, and on one sample of each class."""
    _gradient(subject, _mixed()[:4], torch.zeros(4, dtype=torch.long), "On a batch of one class")
    _gradient(subject, _mixed()[:CLASSES], _LABELS[:CLASSES], "On one sample of each class")


ALIGNMENT_CHECKS = (
    has_a_gradient,
    is_deterministic,
    grows_as_sites_part,
    survives_a_missing_class,
    survives_equal_samples,
)
METRIC_CHECKS = (
    has_a_gradient,
    is_deterministic,
    prefers_clustered_classes,
    survives_nothing_to_compare,
    survives_equal_samples,
)


def _mixed(number: int = 0) -> Tensor:
    return torch.randn(len(_LABELS), _WIDTH, generator=torch.Generator().manual_seed(number))


def _clustered(number: int) -> Tensor:
    return 3 * F.one_hot(_LABELS, _WIDTH) + 0.2 * _mixed(number)


def _value(loss: Any, features: Tensor, labels: Tensor) -> Tensor:
    """For an alignment loss, the two halves are the sites and the first features are the logits."""
    if loss.kind == "metric":
        value = loss(features, labels)
    else:
        halves = zip(features.chunk(2), labels.chunk(2), strict=True)
        value = loss.mean_over([SiteOutput(half, half[:, :CLASSES], its) for half, its in halves])
    require(
        isinstance(value, Tensor) and value.ndim == 0,
        f"It returned {shape_of(value)}, not a scalar tensor. End with .mean(), and not with .item().",
    )
    return value


def _gradient(subject: Subject, features: Tensor, labels: Tensor, case: str) -> Tensor:
    features = features.clone().requires_grad_()
    value = _value(subject.make(), features, labels)
    require(value.isfinite(), f"{case} it is {value.item()}. {_SAFELY}")
    require(
        value.requires_grad,
        f"{case} it has no gradient. Look for .detach(); for a constant zero, return 0 * inputs.sum().",
    )
    (gradient,) = torch.autograd.grad(value, features, materialize_grads=True)
    require(gradient.isfinite().all(), f"{case} its gradient is not finite. {_SAFELY}")
    return gradient
