from typing import Any

import torch
from torch import Tensor

from dgpath import InputError, Normaliser, option

from ._colour import has_tissue, map_planes, mix

_LEVELS = 256


class ColourBalance(Normaliser):
    """Colour balancing (Kowsari et al. 2019): clip each channel's tails and stretch it to the full range.

    The result is then (gain · matrix · illuminant · RGB) ^ gamma.
    https://arxiv.org/abs/1904.05773
    """

    name = "balance"
    is_random = True

    percentages: list[float] = option(
        [0.01, 0.1, 10.0, 50.0], "Percentages of pixels to clip; each training image draws one"
    )
    test_percentage: float = option(1.0, "The percentage for validation and test images", ge=0, lt=100)
    gain: float = option(1.0, "Exposure gain", gt=0)
    illuminant: tuple[float, float, float] = option((1, 1, 1), "Factors for red, green and blue")
    matrix: list[float] = option([1, 0, 0, 0, 1, 0, 0, 0, 1], "Colour matrix: nine numbers, row by row")
    gamma: float = option(1.0, "Exponent of the result", gt=0)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.tails = torch.nn.Buffer(torch.tensor(self.percentages) / 200, persistent=False)
        correction = self.gain * torch.tensor(self.matrix).view(3, 3) * torch.tensor(self.illuminant)
        self.correction = torch.nn.Buffer(correction, persistent=False)

    def check_options(self) -> None:
        if not self.percentages or not all(0 <= each < 100 for each in self.percentages):
            raise InputError(
                f"balance.percentages cannot be {self.percentages}: give one or more, from 0 to below 100."
            )
        if len(self.matrix) != 9:
            raise InputError(f"balance.matrix has {len(self.matrix)} numbers: give nine, row by row.")
        if min(self.illuminant) <= 0:
            raise InputError(f"balance.illuminant cannot be {self.illuminant}: give three positive factors.")

    def forward(self, images: Tensor) -> Tensor:
        return map_planes(self._balance, images)

    def _balance(self, rgb: Tensor) -> Tensor:
        if self.training:
            tail = self.tails[torch.randint(len(self.tails), (len(rgb), 1, 1), device=rgb.device)]
        else:
            tail = rgb.new_full((len(rgb), 1, 1), self.test_percentage / 200)
        low, high = _quantiles(rgb, tail)
        # A channel that is flat between its quantiles has no range to stretch.
        is_flat = high == low
        stretched = (
            (rgb - low.masked_fill(is_flat, 0)).div_((high - low).masked_fill(is_flat, 1)).clamp_(0, 1)
        )
        balanced = mix(self.correction, stretched).clamp_(0, 1).pow_(self.gamma)
        return torch.where(has_tissue(rgb), balanced, rgb)


def _quantiles(rgb: Tensor, tail: Tensor) -> tuple[Tensor, Tensor]:
    """Each plane's values at ``tail`` and 1 - ``tail``, to an 8-bit level. Counting beats sorting."""
    levels = rgb.mul(_LEVELS - 1).round_().long()
    counts = rgb.new_zeros(len(rgb), 3, _LEVELS).scatter_add_(2, levels, rgb.new_ones(()).expand_as(rgb))
    at_most = counts.cumsum(2)
    last = rgb.shape[2] - 1
    rank = (tail * last).round()
    low, high = ((at_most <= each).sum(2, keepdim=True) / (_LEVELS - 1) for each in (rank, last - rank))
    return low, high
