"""Regions that the user drew in QuPath."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from dgpath.errors import InputError

# The outline and then any holes, each (N, 2) in level-0 pixels from the corner of the scanned area.
Polygon = list[np.ndarray]


def find_regions(regions: Path, slide_id: str, slide_path: Path) -> Path:
    """The GeoJSON file of one slide: ``regions`` itself, or the one in that folder with the slide's name."""
    if not regions.is_dir():
        return regions
    for name in (slide_id, slide_path.name, slide_path.stem):
        for suffix in (".geojson", ".json"):
            if (file := regions / f"{name}{suffix}").is_file():
                return file
    raise InputError(f"{regions} has no {slide_id}.geojson. Export its regions, or leave the slide out.")


def read_polygons(path: Path, classes: Collection[str] = ()) -> list[Polygon]:
    """The areas in the file, of ``classes`` if any are named. Points and lines have none."""
    try:
        polygons = list(_polygons(json.loads(path.read_bytes()), {name.casefold() for name in classes}))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is not readable GeoJSON ({error}). Export it again from QuPath.") from error
    if not polygons:
        of_classes = f" of class {' or '.join(classes)}" if classes else ""
        raise InputError(f"{path} holds no area{of_classes}. Draw one, or leave the slide out.")
    return polygons


def _polygons(node: Any, classes: set[str]) -> Iterator[Polygon]:
    if isinstance(node, list):
        for item in node:
            yield from _polygons(item, classes)
    elif node["type"] == "FeatureCollection":
        yield from _polygons(node["features"], classes)
    elif node["type"] == "Feature":
        stated = (node.get("properties") or {}).get("classification") or {}
        names = [stated] if isinstance(stated, str) else [stated.get("name", ""), *stated.get("names", ())]
        if not classes or classes & {name.casefold() for name in names}:
            yield from _polygons(node["geometry"] or [], classes)
    elif node["type"] == "GeometryCollection":
        yield from _polygons(node["geometries"], classes)
    elif node["type"] in ("Polygon", "MultiPolygon"):
        for rings in [node["coordinates"]] if node["type"] == "Polygon" else node["coordinates"]:
            if rings:
                yield [np.asarray_chkfinite(ring, float)[:, [0, 1]] for ring in rings]


def rasterise(polygons: list[Polygon], area: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    """A bool mask of ``shape`` (H, W) over a scanned ``area`` (width, height)."""
    mask = np.zeros(shape, bool)
    size = shape[::-1]
    for polygon in polygons:
        rings = [ring * np.divide(size, area) for ring in polygon]
        left, top = np.floor(rings[0].min(axis=0)).clip(0, size).astype(int).tolist()
        right, bottom = np.ceil(rings[0].max(axis=0)).clip(0, size).astype(int).tolist()
        # On a canvas of its own, so that a hole does not erase another region that lies in it.
        canvas = Image.new("1", (right - left, bottom - top))
        for number, ring in enumerate(rings):
            if len(ring) > 2:
                ImageDraw.Draw(canvas).polygon((ring - (left, top)).ravel().tolist(), fill=int(number == 0))
        mask[top:bottom, left:right] |= np.asarray(canvas)
    return mask
