"""What goes into a network, and what comes out."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Output(NamedTuple):
    """``features`` (N, D) and ``logits`` (N, classes), in float32 whatever the precision."""

    features: Tensor
    logits: Tensor


class SiteOutput(NamedTuple):
    """One site's share of an `Output`, with its ``labels`` (N,)."""

    features: Tensor
    logits: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Batch:
    """Samples on the training device, ordered by site. In a training batch all sites have the same number.

    ``inputs`` are normalised images (N, 3, H, W), features (N, D) or bags of features (N, bag, D); an
    algorithm need not know which. ``labels`` and ``sites`` are (N,) indices. ``site_sizes`` counts each
    site's samples.
    """

    inputs: Tensor
    labels: Tensor
    sites: Tensor
    site_sizes: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_sites(self) -> int:
        return len(self.site_sizes)

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Cut any per-sample tensor into one piece a site."""
        return values.split(list(self.site_sizes))

    def site_means(self, values: Tensor) -> Tensor:
        """Each site's mean of a per-sample tensor, stacked: (N, ...) → (sites, ...)."""
        return torch.stack([piece.mean(0) for piece in self.split(values)])

    def by_site(self, output: Output) -> list[SiteOutput]:
        pieces = self.split(output.features), self.split(output.logits), self.split(self.labels)
        return [SiteOutput(*site) for site in zip(*pieces, strict=True)]

    def of_sites(self, positions: Sequence[int]) -> "Batch":
        """The samples of some sites, given by their positions in ``site_sizes``."""

        def pick(values: Tensor) -> Tensor:
            pieces = self.split(values)
            return torch.cat([pieces[position] for position in positions])

        sizes = tuple(self.site_sizes[position] for position in positions)
        return Batch(pick(self.inputs), pick(self.labels), pick(self.sites), sizes)

    def meta_split(self) -> tuple[list[int], int]:
        """Draw one site as meta-test. Returns the other sites' positions, and its position."""
        meta_test = random.randrange(self.num_sites)
        return [site for site in range(self.num_sites) if site != meta_test], meta_test
