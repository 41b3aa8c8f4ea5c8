"""What the methods share in order to keep a batch's balance of classes where its sites differ in size."""

import torch
from torch import Tensor

from dgpath import Batch

EVERY_TASK = ("classification", "regression", "survival")


def site_shares(batch: Batch, like: Tensor) -> Tensor:
    """Each site's share of the batch. A plain mean over sites would favour the small ones' classes."""
    shares = torch.tensor(batch.site_sizes, dtype=like.dtype) / len(batch)
    return shares.to(like.device, non_blocking=True)


def site_indices(batch: Batch) -> Tensor:
    """``batch.site_ids`` on the batch's device."""
    return torch.tensor(batch.site_ids).to(batch.sites.device, non_blocking=True)
