from typing import Any

import torch
from torch import Tensor

from dgpath import Transform, Uniform, option

from ._colour import CieLab, map_planes

# A normal draw can be zero or negative, which would erase or invert the image.
_MIN_SHARE_OF_USUAL_STD = 0.1


class RandStainNA(Transform):
    """RandStainNA (Shen et al. 2022): Reinhard normalisation of training images to a random template.

    A template's CIELAB means and standard deviations are drawn from normals fitted on the source sites.
    https://arxiv.org/abs/2206.12694
    """

    name = "randstainna"

    spread: float = option(
        1.0, "How widely templates vary, relative to the source patches", search=Uniform(0.5, 1.5), ge=0
    )
    probability: float = option(
        0.5, "The share of training images that it restyles", search=Uniform(0.2, 1), ge=0, le=1
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.lab = CieLab()
        self.style_mean = torch.nn.Buffer(torch.zeros(3, 2))
        self.style_std = torch.nn.Buffer(torch.zeros(3, 2))

    def fit(self, images: Tensor) -> None:
        styles = self.lab.styles(images, self.name)
        self.style_mean.copy_(styles.mean(0))
        self.style_std.copy_(styles.std(0, correction=0))

    def forward(self, images: Tensor) -> Tensor:
        return map_planes(self._restyle, images)

    def _restyle(self, rgb: Tensor) -> Tensor:
        draws = torch.randn(len(rgb), 3, 2, device=rgb.device)
        style = self.style_mean + self.spread * self.style_std * draws
        style[..., 1].clamp_min_(_MIN_SHARE_OF_USUAL_STD * self.style_mean[:, 1])
        restyled = self.lab.restyle(rgb, style)
        if self.probability == 1:
            return restyled
        return torch.where(torch.rand(len(rgb), 1, 1, device=rgb.device) < self.probability, restyled, rgb)
