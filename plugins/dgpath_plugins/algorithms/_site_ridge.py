"""Kernel ridge regression on classes, for many subsets and penalties at once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_LANCZOS_STEPS = 40
_EXHAUSTED = 1e-4


def site_ridge(
    kernel: Tensor, labels: Tensor, sites: Tensor, subsets: Tensor, penalties: Tensor, site_weight: float
) -> Tensor:
    """Dual coefficients (penalties, subsets, classes, N) of functions that predict centred one-hot labels.

    Each minimises ``Σ w · (error² + site_weight · cell error²) + penalty · |f|²`` over the rows of its
    subset, where a cell error is the mean error of the row's site and class, and the weights w, of mean 1,
    balance the classes.

    Args:
        kernel: (N, N) inner products of the rows.
        labels: (N,) classes, from 0 with no gaps.
        sites: (N,) site indices.
        subsets: (subsets, N) masks, each with every class.
        penalties: (penalties,) weights of the squared norm.
        site_weight: Weight of the error that a site's rows of one class share.
    """
    one_hot, kept = F.one_hot(labels).T.to(kernel.dtype), subsets.to(kernel.dtype)
    classes = len(one_hot)
    weights = kept * kept.sum(1, keepdim=True) / classes / (kept @ one_hot.T)[:, labels]
    cells = (sites * classes + labels).unique(return_inverse=True)[1]
    kept, root_weights = kept[:, None], weights.sqrt()[:, None]

    def cell_sums(values: Tensor) -> Tensor:
        sums = values.new_zeros(*values.shape[:-1], int(cells.max()) + 1)
        return sums.index_add_(-1, cells, values)[..., cells]

    stretch = ((1 + site_weight) ** 0.5 - 1) / cell_sums(kept).clamp_min(1)

    def root(errors: Tensor) -> Tensor:
        """The symmetric square root of the loss's quadratic form."""
        return root_weights * (errors + stretch * cell_sums(kept * errors))

    targets = root(one_hot - 1 / classes)
    return root(_solve_shifted(lambda rows: root(root(rows) @ kernel), targets, penalties))


def _solve_shifted(multiply: Callable[[Tensor], Tensor], targets: Tensor, shifts: Tensor) -> Tensor:
    """Solve (A + shift · I) x = b for each shift, and each row b of ``targets`` (..., N).

    One Lanczos basis serves all shifts, and takes a few dozen products where a factorisation takes N³.
    """
    steps = min(_LANCZOS_STEPS, targets.shape[-1])
    basis = targets.new_zeros(*targets.shape[:-1], steps, targets.shape[-1])
    projected = targets.new_zeros(*targets.shape[:-1], steps, steps)
    vector = F.normalize(targets, dim=-1)
    for step in range(steps):
        basis[..., step, :] = vector
        known, product = basis[..., : step + 1, :], multiply(vector)[..., None, :]
        overlaps = product @ known.mT
        projected[..., step, : step + 1] = overlaps[..., 0, :]
        rest = product - overlaps @ known
        rest = rest - rest @ known.mT @ known  # A second pass removes what rounding left.
        is_new = rest.norm(dim=-1) > _EXHAUSTED * product.norm(dim=-1)
        vector = F.normalize(rest[..., 0, :], dim=-1) * is_new
    values, vectors = torch.linalg.eigh(projected)
    spectrum = vectors[..., 0, :] * targets.norm(dim=-1, keepdim=True)
    solved = torch.stack([spectrum / (values.clamp_min(0) + shift) for shift in shifts], dim=-2)
    return (solved @ vectors.mT @ basis).movedim(-2, 0)
