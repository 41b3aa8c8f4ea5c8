"""A region saved as a PNG or JPEG."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from dgpath.slides.formats import MAX_DECODED_PIXELS
from dgpath.slides.source import Box, Region, Source, too_large_to_decode, without_needless_alpha


class PictureSource(Source):
    def __init__(self, path: Path) -> None:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                self._image = Image.open(path, formats=["PNG", "JPEG"])
        except Image.DecompressionBombError:
            raise too_large_to_decode("the picture") from None
        try:
            if self._image.width * self._image.height > MAX_DECODED_PIXELS:
                raise too_large_to_decode("the picture")
            self._image.load()
        except Exception:
            self._image.close()
            raise
        super().__init__([self._image.size])
        dots_per_inch = float(self._image.info.get("dpi", (0, 0))[0])
        self.mpp = 25_400 / dots_per_inch if dots_per_inch else None

    def reader(self, level: int, boxes: Iterable[Box]) -> Callable[[Box], Region]:
        return self._read

    def close(self) -> None:
        self._image.close()

    def _read(self, box: Box) -> Region:
        x, y, width, height = box
        piece = self._image.crop((x, y, x + width, y + height))
        if piece.mode.startswith("I"):  # 16-bit grey, which Pillow would clip.
            piece = Image.fromarray((np.asarray(piece) >> 8).astype(np.uint8))
        mode = "RGBA" if piece.has_transparency_data else "RGB"
        return Region(without_needless_alpha(np.asarray(piece.convert(mode))))
