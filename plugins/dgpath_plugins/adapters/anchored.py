from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from dgpath import LinearAdapter, NewSite, option

_SHARED_NOISE = 0.5  # The correlation between the errors of one patient's slides or patches.
_TRUST = 0.75
_SIZES = np.array([0, 0.5, 1, 2])  # How much a site may differ, as multiples of `looseness`.


class Anchored(LinearAdapter):
    """Takes from the logits the part of their error that the labelled patients have in common.

    A slide's error is how far its logits lie from those that its class usually has at the sources. Unlike an
    error from 0 or 1, that does not depend on how common the class is here. The errors are modelled as noise
    plus a Gaussian process that is linear in the features. Its size is unknown and may be zero, so each
    of a few sizes counts by how well it explains them. Errors that look like noise change the model little.
    For a number the error is the prediction's own, and for survival it is the martingale residual.
    """

    name = "anchored"
    tasks = ("classification", "regression", "survival")

    looseness: float = option(
        1.0, "Prior variance of a site's error, as a share of the variance within a class", gt=0, le=1e4
    )
    trust: float | None = option(
        None, f"Prior probability that a site needs a change. Default: {_TRUST}", ge=0, le=1
    )

    kept: Tensor

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        # The share of the model's logits that is kept. It is below 1 only in models of earlier releases.
        self.register_buffer("kept", torch.ones(1))

    def fit(self, site: NewSite) -> None:
        errors = _ERRORS[site.target.task](site)
        coordinates = site.sources.space.coordinates(site.descriptors)
        is_alike = (site.patients[:, None] == site.patients) & errors.have_one_label
        noise = _SHARED_NOISE * is_alike + (1 - _SHARED_NOISE) * np.eye(len(is_alike))
        looseness = self.looseness * errors.looseness

        covariances = _SIZES[:, None, None] * looseness * (coordinates @ coordinates.T + errors.shift) + noise
        solved = np.linalg.solve(covariances, errors.values[None])
        squares = (solved * errors.values).sum((1, 2))
        # Where the noise's variance is unknown, each size takes that which suits it best.
        misfits = squares / errors.variance if errors.variance else len(noise) * np.log(squares + 1e-12)
        evidence = -(misfits + max(site.logits.shape[1] - 1, 1) * np.linalg.slogdet(covariances)[1]) / 2
        trust = _TRUST if self.trust is None else self.trust
        prior = np.where(_SIZES > 0, trust / (len(_SIZES) - 1), 1 - trust)
        chances = softmax(evidence + np.log(prior, where=prior > 0, out=np.full(len(prior), -np.inf)))

        dual = -looseness * np.tensordot(chances * _SIZES, solved, 1)
        self.set_head(site.sources, coordinates.T @ dual, errors.shift * dual.sum(0))

    def forward(self, descriptors: Tensor, logits: Tensor) -> Tensor:
        return self.kept * logits + self.head(descriptors)


class _Errors(NamedTuple):
    """The ``values`` (N, outputs) to explain, and the ``variance`` of their noise if it is known.

    As shares of that variance, ``looseness`` is the prior's for the linear part. ``shift`` is that of a
    shift of the whole site, beside the linear part's.
    """

    values: np.ndarray
    variance: float | None
    looseness: float
    shift: float
    have_one_label: np.ndarray | bool = True


def _of_classes(site: NewSite) -> _Errors:
    sources, labels = site.sources, site.labels
    values = site.logits - site.logits.mean(1, keepdims=True) - sources.class_logits[labels]
    return _Errors(values, sources.logit_variance, 1.0, 0.15, labels[:, None] == labels)


def _of_numbers(site: NewSite) -> _Errors:
    """A laboratory may measure higher or lower on the whole, so a shift is as likely as any other change."""
    return _Errors(site.logits - site.labels[:, None], None, 0.25, 1.0)


def _of_survival(site: NewSite) -> _Errors:
    """One Newton step of the Cox loss. It compares patients with each other, and so cannot see a shift."""
    risks, events = torch.tensor(site.logits, requires_grad=True), site.labels[:, 1]
    (slopes,) = torch.autograd.grad(site.target.loss(risks, torch.tensor(site.labels)), risks)
    curvature = max(events.mean(), 1 / len(events))
    return _Errors(len(events) * slopes.double().numpy(), 1 / curvature, 0.05 * curvature, 0.0)


_ERRORS = {"classification": _of_classes, "regression": _of_numbers, "survival": _of_survival}
