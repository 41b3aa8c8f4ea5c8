"""What the methods share in order to keep a batch's balance of classes where its sites differ in size."""

from typing import NamedTuple

import torch
from torch import Tensor

from dgpath import Batch

EVERY_TASK = ("classification", "regression", "survival")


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


def site_shares(batch: Batch, like: Tensor) -> Tensor:
    """Each site's share of the batch. A plain mean over sites would favour the small ones' classes."""
    return (
        torch.tensor(batch.site_sizes, dtype=like.dtype).div_(len(batch)).to(like.device, non_blocking=True)
    )


def site_indices(batch: Batch) -> Tensor:
    """``batch.site_ids`` on the batch's device."""
    return torch.tensor(batch.site_ids).to(batch.sites.device, non_blocking=True)
