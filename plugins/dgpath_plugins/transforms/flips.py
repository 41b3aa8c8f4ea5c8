import torch
from torch import Tensor

from dgpath import Transform


class Flips(Transform):
    """One of the eight flips and quarter turns for each image. Tissue has no up or down."""

    name = "flips"

    def forward(self, images: Tensor) -> Tensor:
        mirror, flip, transpose = torch.rand(3, len(images), 1, device=images.device) < 0.5
        side = images.shape[3]
        steps = torch.arange(side, device=images.device)
        columns = torch.where(mirror, side - 1 - steps, steps)
        rows = torch.where(flip, side - 1 - steps, steps) * side
        down, across = torch.where(transpose, columns, rows), torch.where(transpose, rows, columns)
        # Working out where each pixel comes from moves the images once, not once for each choice.
        sources = (down[:, :, None] + across[:, None, :]).view(len(images), 1, -1)
        return images.flatten(2).gather(2, sources.expand(-1, 3, -1)).view(images.shape)
