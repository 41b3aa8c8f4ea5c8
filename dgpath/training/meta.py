"""Help for algorithms that look one gradient step ahead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def shifted_weights(
    weights: Sequence[Tensor], gradients: Sequence[Tensor], rate: float | Sequence[Tensor]
) -> Iterator[None]:
    """Inside the block each weight is ``weight - rate * gradient``; ``rate`` may be a scalar for each.

    The weights move in place and move back (to within rounding), so no copy of the model is made. Run the
    backward pass inside the block, and leave ``gradients`` unchanged until it ends.
    """

    @torch.no_grad()
    def move(sign: int) -> None:
        if isinstance(rate, Sequence):
            for weight, gradient, own_rate in zip(weights, gradients, rate, strict=True):
                weight.addcmul_(gradient, own_rate, value=sign)
        else:
            torch._foreach_add_(list(weights), list(gradients), alpha=sign * rate)

    move(-1)
    try:
        yield
    finally:
        move(+1)
