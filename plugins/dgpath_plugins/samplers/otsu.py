import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from dgpath import PatchGrid, PatchSampler, option

_MIN_CONTRAST = 30  # Grey levels below the glass. Uneven lighting stays within that.
_MIN_STAIN = 10  # Spread between the colour channels, beyond the glass's own tint.


class Otsu(PatchSampler):
    """A grid over the tissue that Otsu's threshold (Otsu 1979) and a morphological closing find.

    Otsu's method always splits a histogram, be the slide blank or all tissue. So unless ``plain`` is set,
    tissue must also differ from the glass, and whatever is stained counts as tissue, however pale.
    """

    name = "otsu"

    min_tissue: float = option(0.5, "Least share of a patch that is tissue.", ge=0, le=1)
    threshold: int | None = option(
        None, "Tissue is darker than this grey level. Default: found.", ge=1, le=256
    )
    closing: float = option(0.25, "Width of the gaps that are closed, as a share of a patch.", ge=0, le=8)
    plain: bool = option(False, "Only Otsu's threshold and the closing, with no care for pale tissue or fat.")

    def sample(self, grid: PatchGrid) -> PatchGrid:
        mask = self.tissue(grid)
        width = round(self.closing * grid.patch_size_overview) | 1
        mask = ndimage.minimum_filter(ndimage.maximum_filter(mask, width), width)
        if not self.plain:
            mask = _fill_holes(mask, grid.patch_size_overview**2)
        return grid.select(grid.share(mask & ~grid.unusable) >= self.min_tissue)

    def tissue(self, grid: PatchGrid) -> np.ndarray:
        """bool (H, W) over the overview, before gaps are closed."""
        channels = [grid.overview[..., channel].astype(np.int16) for channel in range(3)]
        grey = (channels[0] * 27 + channels[1] * 92 + channels[2] * 9 + 64) >> 7  # Rec. 709 luma
        usable = ~grid.unusable
        if self.threshold is not None:
            return usable & (grey < self.threshold)
        counts = np.bincount(grey[usable], minlength=256)
        otsu = threshold_otsu(hist=counts) if np.count_nonzero(counts) > 1 else -1
        if self.plain:
            return usable & (grey <= otsu)
        glass = _glass_colour(grid.overview, grey, usable)
        glass_grey = int(np.dot(glass, (27, 92, 9))) >> 7
        red, green, blue = (channel - level for channel, level in zip(channels, glass, strict=True))
        spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        is_stained = (spread >= _MIN_STAIN) & (grey < glass_grey - 4)
        return usable & (is_stained | (grey <= min(otsu, glass_grey - _MIN_CONTRAST)))


def _glass_colour(overview: np.ndarray, grey: np.ndarray, usable: np.ndarray) -> list[int]:
    """The median of what is bright, even and not pink, or white if the image has no such part."""
    step = max(max(grey.shape) // 256, 1)
    is_even = np.abs(np.diff(grey[::step], axis=1, append=grey[::step, -1:]))[:, ::step] <= 2
    colours = overview[::step, ::step][is_even & usable[::step, ::step]].astype(np.int16)
    red, green, blue = colours.T
    darkest = colours.min(axis=1)
    is_glass = (darkest > 160) & (np.minimum(red, blue) - green < 8) & (np.ptp(colours, axis=1) < 32)
    # Scanners fill what they skip with pure white, which is brighter than their glass.
    for candidates in (is_glass & (darkest < 254), is_glass):
        if candidates.sum() > 0.02 * is_even.size:
            return np.median(colours[candidates], axis=0).astype(int).tolist()
    return [255, 255, 255]


def _fill_holes(mask: np.ndarray, max_area: float) -> np.ndarray:
    """Fat and clear cells are glass within a thin stained wall."""
    holes, _ = ndimage.label(~mask)
    return mask | (np.bincount(holes.ravel()) <= max_area)[holes]
