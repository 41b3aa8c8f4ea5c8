from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Normaliser

from ._colour import MIN_TISSUE_SHARE, has_tissue, map_planes, mix, rows_with_tissue

_GLASS = 240  # Of 255: the light that passes where there is no stain.
_MIN_DENSITY = 0.15  # The paper's β.
_TAIL = 0.01  # The paper's α, and the share of pixels above a stain's robust maximum.
# Below these, an image shows one stain only, and scaling the other would amplify noise.
_MIN_SINE_BETWEEN_STAINS = 0.02
_MIN_PEAK = 0.05
_GROUP = 8


class _Estimate(NamedTuple):
    stains: Tensor  # (N, 2, 3): unit optical densities of haematoxylin and eosin
    amounts: Tensor  # (N, 2, pixels)
    peaks: Tensor  # (N, 2, 1): the robust maxima of the amounts
    usable: Tensor  # (N, 1, 1); the other fields mean nothing where this is false


class Macenko(Normaliser):
    """Macenko normalisation (Macenko et al. 2009) of H&E images to the source sites' median stains.

    Each image is unmixed into its own two stains, and mixed again with the reference's colours and strengths.
    https://doi.org/10.1109/ISBI.2009.5193250
    """

    name = "macenko"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.stains = torch.nn.Buffer(torch.zeros(2, 3))
        self.peaks = torch.nn.Buffer(torch.zeros(2, 1))

    def fit(self, images: Tensor) -> None:
        estimates = [_estimate(part.contiguous()) for part in images.flatten(2).split(8)]
        found = torch.cat([torch.cat([each.stains, each.peaks], 2) for each in estimates])
        usable = torch.cat([each.usable for each in estimates])
        median = rows_with_tissue(found, usable, self.name).quantile(0.5, dim=0)
        self.stains.copy_(F.normalize(median[:, :3], dim=1))
        self.peaks.copy_(median[:, 3:])

    def forward(self, images: Tensor) -> Tensor:
        return map_planes(self._normalise, images)

    def _normalise(self, rgb: Tensor) -> Tensor:
        own = _estimate(rgb)
        remixed = mix(-(self.stains * self.peaks / own.peaks).mT, own.amounts)
        return torch.where(own.usable, remixed.exp_().mul_(_GLASS / 255).clamp_max_(1), rgb)


def _estimate(rgb: Tensor) -> _Estimate:
    density = rgb.mul(255 / _GLASS).add_(1 / _GLASS).log_().neg_()
    # Weights of 0 and 1 stand in for selecting the stained pixels, whose number only the device knows.
    stained = density.amin(1, keepdim=True).ge_(_MIN_DENSITY)
    count = stained.sum(2, keepdim=True)
    stains = _stain_vectors(density, stained, count)

    cosine = stains.prod(1, keepdim=True).sum(2, keepdim=True)
    sine_squared = 1 - cosine**2
    least_squares = (stains - cosine * stains.flip(1)) / sine_squared
    amounts = mix(least_squares, density)
    peaks = _largest(amounts)[..., -1:]
    usable = (
        has_tissue(rgb)
        & (count >= MIN_TISSUE_SHARE * rgb.shape[2])
        & (sine_squared > _MIN_SINE_BETWEEN_STAINS**2)
        & (peaks > _MIN_PEAK).all(1, keepdim=True)
    )
    return _Estimate(stains, amounts, peaks, usable)


def _stain_vectors(density: Tensor, stained: Tensor, count: Tensor) -> Tensor:
    """The extreme directions in the plane where the stained pixels vary most, haematoxylin first."""
    centred = density * stained
    mean = centred.sum(2, keepdim=True) / count
    centred.addcmul_(mean, stained, value=-1)
    normal = _least_axis(centred @ centred.mT)
    across = F.normalize(torch.linalg.cross(normal, mean.mT), dim=2)
    along = torch.linalg.cross(across, normal)

    x, y = mix(torch.cat([along, across], 1), density).split(1, dim=1)
    # Slopes rank as angles do. They lie on both sides of the mean's, zero, where the unstained pixels go.
    slopes = y.div_(x.clamp_min_(1e-3)).mul_(stained)
    rank = (_TAIL * (count - 1)).round().long().clamp_min(0)
    extremes = torch.cat([_largest(slopes).gather(2, rank), -_largest(-slopes).gather(2, rank)], 1)
    stains = F.normalize(along + extremes * across, dim=2)
    # Haematoxylin absorbs more red than eosin does.
    return torch.where(stains[:, :1, :1] > stains[:, 1:, :1], stains, stains.flip(1))


def _least_axis(scatter: Tensor) -> Tensor:
    """(N, 1, 3): the eigenvector of least eigenvalue. `torch.linalg.eigh` would wait for the device.

    That vector dominates the adjugate, so repeated squaring leaves nothing else.
    """
    scatter = scatter / scatter.norm(dim=(1, 2), keepdim=True)
    power = torch.linalg.cross(scatter.roll(1, 1), scatter.roll(2, 1))
    for _ in range(4):
        power = power / power.norm(dim=(1, 2), keepdim=True)
        power = power @ power
        power = power @ power
    longest = power.diagonal(dim1=1, dim2=2).argmax(1)
    return F.normalize(power.take_along_dim(longest[:, None, None], 1), dim=2)


def _largest(planes: Tensor) -> Tensor:
    """The upper tail of each plane, in falling order."""
    pixels = planes.shape[2]
    count, spare = round(_TAIL * (pixels - 1)) + 1, pixels % _GROUP
    if pixels >= _GROUP:
        # The k largest values lie in the k groups with the largest maxima, which are cheap to find.
        groups = planes[..., spare:].unflatten(2, (_GROUP, -1))
        best = groups.amax(2, keepdim=True).topk(count, sorted=False).indices
        planes = torch.cat([planes[..., :spare], groups.take_along_dim(best, 3).flatten(2)], 2)
    return planes.topk(count).values
