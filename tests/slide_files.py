"""Small synthetic slides for tests."""

import numpy as np
import tifffile
from PIL import Image

GLASS = (243, 243, 243)
PINK = (215, 130, 185)


def tissue(height, width, colour=PINK, contrast=25, seed=0):
    """Stained texture with sharp detail."""
    grain = np.random.default_rng(seed).normal(0, contrast, (-(-height // 2), -(-width // 2), 1))
    coarse = np.clip(np.add(colour, grain), 0, 255).astype(np.uint8)
    return coarse.repeat(2, 0).repeat(2, 1)[:height, :width]


def glass(height, width, colour=GLASS, seed=0):
    return np.add(colour, np.random.default_rng(seed).integers(-2, 3, (height, width, 3))).astype(np.uint8)


def section(side=512, **texture):
    """Glass with tissue on its central quarter: 16 patches of 64 px at the default side."""
    pixels = glass(side, side)
    pixels[side // 4 : side * 3 // 4, side // 4 : side * 3 // 4] = tissue(side // 2, side // 2, **texture)
    return pixels


def write_slide(
    path, pixels=None, *, mpp=0.5, magnification=None, downsamples=(1,), colour="rgb", tile=128, codec="jpeg"
):
    """An Aperio-style file. ``colour`` is JPEG's colour space; OpenSlide reads the other codecs."""
    pixels = section() if pixels is None else pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    stated = (f"|AppMag = {magnification}" if magnification else "") + (f"|MPP = {mpp}" if mpp else "")
    jpeg = {
        "compressionargs": {"level": 90, "outcolorspace": "RGB" if colour == "rgb" else "YCBCR"},
        "subsampling": (1, 1) if colour == "rgb" else (2, 2),
    }
    with tifffile.TiffWriter(path) as file:
        for downsample in downsamples:
            size = (pixels.shape[1] // downsample, pixels.shape[0] // downsample)
            file.write(
                np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BOX)),
                tile=(tile, tile),
                photometric="rgb",
                compression=codec,
                description=f"Aperio Image Library v12\n{size[0]}x{size[1]}{stated}",
                metadata=None,
                **(jpeg if codec == "jpeg" else {}),
            )
    return path


def sample_every_slide(monkeypatch):
    """Small slides are then keyed as large ones are, by a few blocks."""
    monkeypatch.setattr("dgpath.slides.read.files._READ_WHOLE", 0)
    monkeypatch.setattr("dgpath.slides.read.files._BLOCKS", 2)
    monkeypatch.setattr("dgpath.storage._BLOCK", 16)


def restate(path, old, new):
    """Edit the metadata in place."""
    assert len(old) == len(new) and old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def damage_tile(path, index, how, level=0):
    """Make a tile ``missing``, garble its ``start`` or ``middle``, or put ``zeros`` in it."""
    with tifffile.TiffFile(path, mode="r+b") as file:
        page = file.pages[level]
        offset, length = page.dataoffsets[index], page.databytecounts[index]
        if how == "missing":
            counts = list(page.databytecounts)
            counts[index] = 0
            page.tags["TileByteCounts"].overwrite(counts)
            return
    with path.open("r+b") as file:
        file.seek(offset if how == "start" else offset + length // 2)
        file.write(bytes(length // 3) if how == "zeros" else np.random.default_rng(0).bytes(length // 3))


def write_leica_slide(path, pixels, offset, canvas):
    """A Leica SCN file at 0.5 µm/px: ``pixels`` lie at ``offset`` (x, y) in a transparent ``canvas``."""
    height, width = pixels.shape[:2]
    description = f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{canvas * 500}" sizeY="{canvas * 500}"><image>
<creationDate>2020-01-01T00:00:00Z</creationDate><device model="test" version="1"/>
<pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
<view sizeX="{width * 500}" sizeY="{height * 500}" offsetX="{offset[0] * 500}" offsetY="{offset[1] * 500}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>"""
    resolution = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, tile=(128, 128), description=description, metadata=None, **resolution)
    return path


def tile_one(path, **options):
    """Tile one slide, beside itself, into patches of 64 px."""
    import dgpath

    (result,) = dgpath.tile(path, path.parent / "out", **{"size": 64, **options})
    return result


def corners(result):
    """The (x, y) of a result's patches, as a set."""
    import dgpath

    return set(map(tuple, dgpath.PatchStore(result.store).coords.tolist())) if result.store else set()


def cells(left, top, right, bottom, side=64):
    """The (x, y) of the patches that fill a rectangle."""
    return {(x, y) for x in range(left, right, side) for y in range(top, bottom, side)}


SECTION_CELLS = cells(128, 128, 384, 384)
