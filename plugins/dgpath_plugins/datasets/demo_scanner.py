"""Stain and scan the demo's tissue as each fictional hospital does."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image, ImageFilter

from dgpath_plugins.datasets.demo_tissue import Section

_RGB = tuple[float, float, float]
_NUCLEAR_SHARE = 0.18  # of the tissue's area, about the same in every subtype
_TILE = 256


class Hospital(NamedTuple):
    haematoxylin: _RGB  # optical density of a nucleus
    eosin: _RGB  # optical density of cytoplasm
    glass: _RGB
    blur: float  # the Gaussian's standard deviation, in pixels
    jpeg_quality: int


HOSPITALS = {
    "hospital-a": Hospital((1.05, 1.45, 0.60), (0.10, 0.52, 0.24), (244, 243, 245), 0.5, 90),
    "hospital-b": Hospital((1.22, 1.45, 0.57), (0.18, 0.52, 0.21), (238, 241, 247), 0.9, 60),
    "hospital-c": Hospital((0.92, 1.55, 0.75), (0.09, 0.63, 0.34), (248, 243, 238), 0.7, 45),
    "hospital-d": Hospital((0.75, 1.00, 0.50), (0.14, 0.40, 0.26), (241, 241, 236), 1.1, 75),
}


def scan(section: Section, hospital: Hospital, rng: np.random.Generator) -> Image.Image:
    glass = np.array(hospital.glass, np.float32)
    haematoxylin = np.array(hospital.haematoxylin, np.float32) * section.patient.haematoxylin
    eosin = np.array(hospital.eosin, np.float32) * section.patient.eosin
    nuclei, cytoplasm = section.nuclei[section.tissue], section.cytoplasm[section.tissue]
    light = np.exp(-np.outer(haematoxylin, nuclei) - np.outer(eosin, cytoplasm * (1 - nuclei)))
    # The stain alone sets the mean colour, so that it says nothing of the subtype.
    mean = _NUCLEAR_SHARE * np.exp(-haematoxylin) + (1 - _NUCLEAR_SHARE) * np.exp(-eosin)
    light += (mean - light.mean(axis=1))[:, None]
    planes = np.ones((3, *section.tissue.shape), np.float32)
    for plane, values in zip(planes, light, strict=True):
        plane[section.tissue] = values
    planes = planes * glass[:, None, None] + 3 * rng.standard_normal(section.tissue.shape, np.float32)
    image = Image.merge("RGB", [Image.fromarray(plane) for plane in planes.clip(0, 255).astype(np.uint8)])
    return image.filter(ImageFilter.GaussianBlur(hospital.blur))


def write_slide(path: Path, image: Image.Image, quality: int) -> None:
    """An Aperio-style pyramid of JPEG tiles, at 0.5 and 2 µm per pixel."""
    with tifffile.TiffWriter(path) as tiff:
        for level in (image, image.reduce(4)):
            # OpenSlide knows the format by the first word, and reads the fields after each bar.
            description = (
                f"Aperio-style synthetic slide by dgpath\r\n{level.width}x{level.height} ({_TILE}x{_TILE}) "
                f"JPEG/RGB Q={quality}|AppMag = 20|MPP = 0.5"
            )
            tiff.write(
                np.asarray(level),
                photometric="rgb",
                tile=(_TILE, _TILE),
                compression="jpeg",
                compressionargs={"level": quality},
                description=description,
                metadata=None,
                maxworkers=1,
            )
