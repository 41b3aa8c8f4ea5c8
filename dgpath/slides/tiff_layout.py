"""What a TIFF file says about itself: its pyramid, its resolution, and whether it is whole."""

import logging
import struct
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from dgpath.slides.source import UnreadableError

# One level: a page, or three if red, green and blue each have their own, as OME-TIFF allows.
Planes = list[Any]

_MICRONS = {"nm": 1e-3, "µm": 1.0, "um": 1.0, "micron": 1.0, "\\u00B5m": 1.0, "mm": 1e3, "cm": 1e4}
_TIFF_UNIT_MICRONS = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}

# tifffile logs what it finds in a damaged file, with no name. The slide's own reason says it better.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def check_whole(file: tifffile.TiffFile) -> None:
    """Refuse a file that ends before its last directory or tile."""
    pages: list[Any] = list(file.pages)
    handle = file.filehandle
    is_whole = bool(pages)
    if is_whole:
        handle.seek(file.pages.next_page_offset or 0)
        is_whole = handle.read(file.tiff.offsetsize) == struct.pack(file.tiff.offsetformat, 0)
    for page in pages:
        if page.index and not page.is_tiled and not file.is_ome:
            continue  # A label or preview, which tools that de-identify slides leave in odd states.
        offsets, counts = page.dataoffsets, page.databytecounts
        is_whole &= 0 < len(offsets) == len(counts) and np.add(offsets, counts).max() <= handle.size
        is_whole &= all(offset < handle.size for offset in page.subifds or ())
    if not is_whole:
        raise UnreadableError("the file is truncated. Copy or download it again")


def pyramid(file: tifffile.TiffFile) -> list[Planes]:
    """The levels of the main image, the largest first."""
    if file.is_ome:
        return [_planes(level) for level in file.series[_main_series(file)].levels]
    base = file.pages.first
    levels = [base]
    for page in [*(base.pages or ()), *file.pages[1:]]:
        page = page.aspage()
        # Labels and previews are stored in strips, or have another shape.
        has_shape = abs(page.imagewidth * base.imagelength / base.imagewidth - page.imagelength) <= 2 + (
            base.imagelength / base.imagewidth
        )
        if page.is_tiled and has_shape and page.imagewidth < levels[-1].imagewidth:
            levels.append(page)
    return [[page] for page in levels]


def stated_mpp(file: tifffile.TiffFile) -> float | None:
    """µm per pixel from OME's or ImageJ's metadata, or else from the resolution tags."""
    if file.is_ome:
        pixels = ElementTree.fromstring(str(file.ome_metadata)).findall(".//{*}Pixels")[_main_series(file)]
        unit = _MICRONS.get(pixels.get("PhysicalSizeXUnit", "µm"))
        if unit and "PhysicalSizeX" in pixels.attrib:
            return float(pixels.attrib["PhysicalSizeX"]) * unit
    page = file.pages.first
    unit = _MICRONS.get((file.imagej_metadata or {}).get("unit", "")) or _TIFF_UNIT_MICRONS.get(
        page.resolutionunit
    )
    pixels_per_unit, divisor = page.tags.valueof("XResolution", (0, 1))
    return unit * divisor / pixels_per_unit if unit and pixels_per_unit else None


def _main_series(file: tifffile.TiffFile) -> int:
    return int(np.argmax([each.keyframe.imagewidth * each.keyframe.imagelength for each in file.series]))


def _planes(level: tifffile.TiffPageSeries) -> Planes:
    channels = level.sizes.get("channel", 1)
    if channels == 1 or level.keyframe.samplesperpixel > 1:
        return [level.pages[0]]
    if channels != 3 or len(level.pages) != 3:
        raise UnreadableError(f"it has {channels} channels in {len(level.pages)} planes. Export it as RGB")
    return list(level.pages)
