import torch
from torch import Tensor

from dgpath import Transform


class Flips(Transform):
    """One of the eight flips and quarter turns for each image. Tissue has no up or down."""

    name = "flips"

    def forward(self, images: Tensor) -> Tensor:
        mirror, flip, transpose = torch.rand(3, len(images), 1, 1, 1, device=images.device) < 0.5
        images = torch.where(mirror, images.flip(3), images)
        images = torch.where(flip, images.flip(2), images)
        return torch.where(transpose, images.transpose(2, 3), images)
