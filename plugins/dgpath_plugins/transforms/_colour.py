"""Colour arithmetic that the transforms share, on planes (N, 3, pixels).

A channel at a time is several times faster on a CPU than three interleaved. Nothing here reads a value back
from the device, and constants are buffers because a copy to the device would wait for it too.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dgpath import InputError

MIN_TISSUE_SHARE = 0.02
_CACHED_PIXELS = 2**17


def map_planes(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply a function of planes, which treats each image alone, to images (N, 3, H, W)."""
    planes = images.flatten(2)
    if not images.is_cpu:
        return function(planes.contiguous()).reshape(images.shape)
    # A few images at a time stay in the processor's cache through all of the function's passes.
    count = max(1, _CACHED_PIXELS // planes.shape[2])
    result = images.new_empty(planes.shape)
    for source, target in zip(planes.split(count), result.split(count), strict=True):
        target.copy_(function(source.contiguous()))
    return result.view(images.shape)


def uniform(radius: float, *shape: int, like: Tensor) -> Tensor:
    """Draws between -radius and radius."""
    return like.new_empty(shape).uniform_(-radius, radius)


def has_tissue(planes: Tensor) -> Tensor:
    """(N, 1, 1): whether an image has texture, and enough pixels that are coloured and darker than glass."""
    sample = planes[:, :, :: 7 if planes.shape[2] > 4096 else 1].contiguous()
    darkest, lightest = sample.amin(1, keepdim=True), sample.amax(1, keepdim=True)
    stained = (darkest < 0.8) & (lightest - darkest > 0.05)
    is_textured = moments(darkest)[1] > 0.015
    return is_textured & (stained.float().mean(2, keepdim=True) >= MIN_TISSUE_SHARE)


def rows_with_tissue(values: Tensor, usable: Tensor, transform: str) -> Tensor:
    """The usable images' values, to fit a reference on."""
    if not usable.any():
        raise InputError(
            f"{transform} found no stained tissue in {len(values)} patches of the source sites, so it has no "
            "reference. Check that the patches are brightfield colour images, or leave this transform out."
        )
    return values[usable.flatten()]


def moments(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Each plane's mean and standard deviation, (N, C, 1). On a CPU, `torch.std_mean` is far slower."""
    mean = planes.mean(2, keepdim=True)
    return mean, (planes - mean).square_().mean(2, keepdim=True).sqrt_()


class CieLab(nn.Module):
    """sRGB in [0, 1] ↔ CIELAB under D65, with L from 0 to 100."""

    xyz_from_rgb: Tensor
    rgb_from_xyz: Tensor
    lab_from_roots: Tensor
    roots_from_lab: Tensor

    def __init__(self) -> None:
        super().__init__()
        primaries = [
            [0.412453, 0.35758, 0.180423],
            [0.212671, 0.71516, 0.072169],
            [0.019334, 0.119193, 0.950227],
        ]
        xyz = torch.tensor(primaries) / torch.tensor([[0.95047], [1.0], [1.08883]])
        lab = torch.tensor([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]])
        self.register_buffer("xyz_from_rgb", xyz, persistent=False)
        self.register_buffer("rgb_from_xyz", xyz.inverse(), persistent=False)
        self.register_buffer("lab_from_roots", lab, persistent=False)
        self.register_buffer("roots_from_lab", lab.inverse(), persistent=False)

    def from_rgb(self, rgb: Tensor) -> Tensor:
        linear = _curve(rgb, 0.04045, 1 / 12.92, lambda x: _power(x.add_(0.055).div_(1.055), 2.4))
        roots = _curve(mix(self.xyz_from_rgb, linear), 0.008856, 7.787, lambda x: _power(x, 1 / 3))
        return mix(self.lab_from_roots, roots.sub_(16 / 116))

    def to_rgb(self, lab: Tensor) -> Tensor:
        roots = mix(self.roots_from_lab, lab).add_(16 / 116)
        linear = mix(self.rgb_from_xyz, _curve(roots, 0.2068966, 1 / 7.787, lambda x: x.pow_(3)))
        rgb = _curve(linear, 0.0031308, 12.92, lambda x: _power(x, 1 / 2.4).mul_(1.055).sub_(0.055))
        return rgb.clamp_(0, 1)

    def styles(self, images: Tensor, transform: str) -> Tensor:
        """(M, 3, 2): the mean and standard deviation of L, a and b in each image that has tissue."""
        parts = [part.contiguous() for part in images.flatten(2).split(8)]
        styles = torch.cat([torch.cat(moments(self.from_rgb(part)), 2) for part in parts])
        return rows_with_tissue(styles, has_tissue(images.flatten(2)), transform)

    def restyle(self, rgb: Tensor, style: Tensor) -> Tensor:
        """Give each image that has tissue the means and standard deviations in ``style``, (..., 3, 2)."""
        lab = self.from_rgb(rgb)
        mean, std = moments(lab)
        lab.sub_(mean).mul_(style[..., 1:] / std.clamp_min(1e-2)).add_(style[..., :1])
        return torch.where(has_tissue(rgb), self.to_rgb(lab), rgb)


def mix(matrix: Tensor, planes: Tensor) -> Tensor:
    """Multiply each pixel by a matrix (C, 3), or by its image's matrix (N, C, 3)."""
    return torch.bmm(matrix.expand(len(planes), -1, -1), planes)


def _curve(values: Tensor, knee: float, slope: float, above: Callable[[Tensor], Tensor]) -> Tensor:
    """A continuous curve that is straight below its knee. Clamping is cheaper than choosing by a mask."""
    upper = values.clamp_min(knee)
    below = values - upper
    return above(upper).add_(below, alpha=slope)


def _power(values: Tensor, exponent: float) -> Tensor:
    """In place, of positive values. Faster on a CPU than `torch.pow`."""
    return values.log_().mul_(exponent).exp_()
