"""From a transformer's tokens to one vector."""

from typing import Literal

import torch
from torch import Tensor

Pooling = Literal["cls", "mean", "cls+mean"]


def pool_tokens(tokens: Tensor, prefix: int, pooling: str) -> Tensor:
    """(N, T, D) → the class token, the mean patch token or both. Patches start at ``prefix``."""
    if pooling == "cls":
        return tokens[:, 0]
    mean = tokens[:, prefix:].mean(1)
    return mean if pooling == "mean" else torch.cat([tokens[:, 0], mean], dim=1)


def centre(images: Tensor, side: int) -> Tensor:
    """The central ``side`` px of (N, 3, H, W)."""
    margin = (images.shape[-1] - side) // 2
    return images[..., margin : margin + side, margin : margin + side]
