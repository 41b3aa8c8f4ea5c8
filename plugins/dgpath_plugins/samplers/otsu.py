import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from dgpath import PatchGrid, PatchSampler, option

_CLEAR_GLASS = 243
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
        # What each channel lacks of the glass's light, as it would be on clear glass.
        red, green, blue = (
            np.rint((level - np.arange(256)) * max(_CLEAR_GLASS / level, 1)).astype(np.int16).take(channel)
            for channel, level in zip(channels, grid.glass, strict=True)
        )
        shade = (red.astype(np.int32) * 27 + green.astype(np.int32) * 92 + blue.astype(np.int32) * 9) >> 7
        spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        is_stained = (spread >= _MIN_STAIN) & (shade > 4)
        return usable & (is_stained | ((grey <= otsu) & (shade >= _MIN_CONTRAST)))


def _fill_holes(mask: np.ndarray, max_area: float) -> np.ndarray:
    """Fat and clear cells are glass within a thin stained wall."""
    holes, _ = ndimage.label(~mask)
    return mask | (np.bincount(holes.ravel()) <= max_area)[holes]
