"""Which files are slides, and how large they may be. Light: this imports no reader."""

from typing import NamedTuple

# OpenSlide's formats, with plain and OME TIFF.
SLIDE_SUFFIXES = frozenset(
    {".avs", ".bif", ".btf", ".czi", ".dcm", ".mrxs", ".ndpi", ".scn", ".svs", ".svslide"}
    | {".tf2", ".tf8", ".tif", ".tiff", ".vms", ".vmu"}
)
# Regions saved as ordinary pictures. They can be tiled too, but such a file is more often a patch.
PICTURE_SUFFIXES = frozenset({".jpeg", ".jpg", ".png"})

MAX_SIDE = 1_000_000
# A PNG, a JPEG, or one strip or tile of a TIFF is decoded whole, and must fit a worker's 1 GB.
MAX_DECODED_PIXELS = 170_000_000


class Bounds(NamedTuple):
    """The scanned area of a slide, in level-0 pixels."""

    x: int
    y: int
    width: int
    height: int


class Level(NamedTuple):
    """One level of a pyramid: its size in its own pixels, and how many level-0 pixels each of those spans."""

    width: int
    height: int
    downsample: float
