from typing import Any

import torch
from torch import Tensor

from dgpath import Normaliser

from ._colour import CieLab, map_planes


class Reinhard(Normaliser):
    """Reinhard normalisation (Reinhard et al. 2001) to the source sites' average colour statistics.

    Each image gets their mean and standard deviation in each channel of CIELAB.
    https://doi.org/10.1109/38.946629
    """

    name = "reinhard"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.lab = CieLab()
        self.style = torch.nn.Buffer(torch.zeros(3, 2))

    def fit(self, images: Tensor) -> None:
        self.style.copy_(self.lab.styles(images, self.name).mean(0))

    def forward(self, images: Tensor) -> Tensor:
        return map_planes(lambda rgb: self.lab.restyle(rgb, self.style), images)
