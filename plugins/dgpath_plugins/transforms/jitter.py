import math
from typing import Any

import torch
from torch import Tensor

from dgpath import Transform, Uniform, option

from ._colour import map_planes, mix, uniform


class ColourJitter(Transform):
    """Random brightness, contrast, saturation and hue for each image, at DomainBed's strengths.

    Gulrajani and Lopez-Paz 2021: https://arxiv.org/abs/2007.01434
    """

    name = "jitter"

    brightness: float = option(0.3, "Brightness is scaled by 1 ± this", search=Uniform(0, 0.5), ge=0, le=1)
    contrast: float = option(0.3, "Contrast is scaled by 1 ± this", search=Uniform(0, 0.5), ge=0, le=1)
    saturation: float = option(0.3, "Saturation is scaled by 1 ± this", search=Uniform(0, 0.5), ge=0, le=1)
    hue: float = option(0.3, "Hue turns by ± this share of a circle", search=Uniform(0, 0.5), ge=0, le=0.5)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.to_grey = torch.nn.Buffer(torch.tensor([[0.299, 0.587, 0.114]]), persistent=False)
        quarter_turn = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
        self.quarter_turn = torch.nn.Buffer(quarter_turn, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return map_planes(self._jitter, images)

    def _jitter(self, rgb: Tensor) -> Tensor:
        brightness, contrast, saturation = (
            1 + uniform(radius, len(rgb), 1, 1, like=rgb)
            for radius in (self.brightness, self.contrast, self.saturation)
        )
        angle = uniform(2 * math.pi * self.hue, len(rgb), 1, 1, like=rgb)
        # With hue as a rotation about the grey axis, all four are one affine map of the pixels.
        identity = torch.eye(3, device=rgb.device)
        rotation = 1 / 3 + angle.cos() * (identity - 1 / 3) + angle.sin() * self.quarter_turn
        matrix = brightness * contrast * rotation @ (saturation * identity + (1 - saturation) * self.to_grey)
        offset = brightness * (1 - contrast) * mix(self.to_grey, rgb.mean(2, keepdim=True))
        return mix(matrix, rgb).add_(offset).clamp_(0, 1)
