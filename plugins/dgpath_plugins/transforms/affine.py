import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Transform, Uniform, option

from ._colour import uniform


class Affine(Transform):
    """Turn each image by any angle, and zoom, stretch and shift it a little. Mirroring fills the gaps."""

    name = "affine"

    degrees: float = option(180.0, "It turns by ± this angle", ge=0, le=180)
    zoom: float = option(0.05, "Its size is scaled by exp(± this)", search=Uniform(0, 0.3), ge=0, le=1)
    stretch: float = option(0.05, "Each axis is scaled again by exp(± this)", ge=0, le=1)
    shift: float = option(0.03, "It moves by ± this share of its side", ge=0, le=0.5)

    def forward(self, images: Tensor) -> Tensor:
        count = len(images)
        angle = uniform(math.radians(self.degrees), count, like=images)
        zoom = uniform(self.zoom, count, 1, 1, like=images)
        stretch = uniform(self.stretch, count, 1, 2, like=images)
        shift = uniform(2 * self.shift, count, 1, 1, 2, like=images)  # The grid runs from -1 to 1.
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(count, 2, 2)
        across, down = (rotation * (zoom + stretch).exp()).view(count, 1, 1, 2, 2).unbind(4)
        side = images.shape[3]
        centres = torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
        grid = (centres.view(side, 1) * across + shift) + centres.view(side, 1, 1) * down
        # Bilinear sampling would blur every training image, and no test image.
        return F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False).clamp_(0, 1)
