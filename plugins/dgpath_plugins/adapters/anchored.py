import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from dgpath import LinearAdapter, NewSite, option

_SHIFT = 0.15  # The prior variance of a shift of the whole site, beside that of the linear part.
_SHARED_NOISE = 0.5  # The correlation between the errors of one patient's slides or patches.
_TRUST = 0.75
_SIZES = np.array([0, 0.5, 1, 2])  # How much a site may differ, as multiples of `looseness`.


class Anchored(LinearAdapter):
    """Takes from the logits the part of their error that the labelled patients have in common.

    A slide's error is how far its logits lie from those that its class usually has at the sources. Unlike an
    error from 0 or 1, that does not depend on how common the class is here. The errors are modelled as noise
    plus a Gaussian process that is linear in the features. Its size is unknown and may be zero, so each
    of a few sizes counts by how well it explains them. Errors that look like noise change the model little.
    """

    name = "anchored"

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
        sources, classes = site.sources, site.logits.shape[1]
        coordinates = sources.space.coordinates(site.descriptors)
        errors = site.logits - site.logits.mean(1, keepdims=True) - sources.class_logits[site.labels]
        is_alike = (site.patients[:, None] == site.patients) & (site.labels[:, None] == site.labels)
        noise = _SHARED_NOISE * is_alike + (1 - _SHARED_NOISE) * np.eye(len(errors))
        kernel = self.looseness * (coordinates @ coordinates.T + _SHIFT)

        covariances = _SIZES[:, None, None] * kernel + noise
        solved = np.linalg.solve(covariances, errors[None])
        misfits = (solved * errors).sum((1, 2)) / sources.logit_variance
        evidence = -(misfits + (classes - 1) * np.linalg.slogdet(covariances)[1]) / 2
        trust = _TRUST if self.trust is None else self.trust
        prior = np.where(_SIZES > 0, trust / (len(_SIZES) - 1), 1 - trust)
        chances = softmax(evidence + np.log(prior, where=prior > 0, out=np.full(len(prior), -np.inf)))

        dual = -self.looseness * np.tensordot(chances * _SIZES, solved, 1)
        self.set_head(sources, coordinates.T @ dual, _SHIFT * dual.sum(0))

    def forward(self, descriptors: Tensor, logits: Tensor) -> Tensor:
        return self.kept * logits + self.head(descriptors)
