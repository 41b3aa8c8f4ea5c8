"""The files that make up a slide, and a key for their content. Importing this module loads no reader."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from dgpath.messages import InputError, some
from dgpath.slides.read.formats import UNREAD_FORMATS, credible, is_dicom
from dgpath.storage import digest, file_digest, sampled_digest

_READ_WHOLE = 32 << 20
_BLOCKS = 64
_MAX_INDEX_BYTES = 1 << 20
# The keys that name files of pixels or positions. A label or macro image is no loss.
_MIRAX_KEYS = r"FILE_\d+|INDEXFILE"
_HAMAMATSU_KEYS = r"ImageFile(?:\([\d, ]*\))?|MapFile"


def slide_files(path: Path) -> list[Path]:
    """``path`` and its companions. Raises `InputError` if one is missing, or if the format is not read."""
    suffix = path.suffix.lower()
    if not path.is_file():
        return [path]  # Opening it says why.
    if suffix in UNREAD_FORMATS:
        raise InputError(
            f"Cannot read {path.name}: its format, {UNREAD_FORMATS[suffix]}, is not supported. Convert it to "
            "a pyramidal OME-TIFF."
        )
    if suffix == ".mrxs":
        return [path, *_mirax_files(path)]
    if suffix in (".vms", ".vmu"):
        return [path, *_all_there(path, named_files(path, _HAMAMATSU_KEYS))]
    return [path]


def named_files(index: Path, keys: str = r"\w+File(?:\([\d, ]*\))?|MacroImage") -> list[Path]:
    """The files beside an INI file that it names under ``keys``: by default, all of a Hamamatsu slide's."""
    with index.open("rb") as file:
        text = file.read(_MAX_INDEX_BYTES).decode("utf-8-sig", "surrogateescape")
    names = re.findall(rf"^[ \t]*(?:{keys})[ \t]*=[ \t]*([^\s\0][^\r\n\0]{{0,250}})", text, re.MULTILINE)
    return [index.parent / name.strip() for name in names]


def _mirax_files(path: Path) -> list[Path]:
    folder = path.with_suffix("")
    if path.suffix != ".mrxs":
        raise InputError(f"Cannot read {path.name}: OpenSlide needs its suffix in lower case. Rename it.")
    if not folder.is_dir():
        raise InputError(
            f"Cannot read {path.name}: its data folder {folder.name}/, with Slidedat.ini, is missing, and "
            "the file itself is only a preview. Copy that folder beside it."
        )
    (index,) = _all_there(path, [folder / "Slidedat.ini"])
    return [index, *_all_there(path, named_files(index, _MIRAX_KEYS))]


def _all_there(path: Path, files: list[Path]) -> list[Path]:
    if missing := [str(file).removeprefix(f"{path.parent}/") for file in files if not file.is_file()]:
        raise InputError(f"Cannot read {path.name}: {missing_files(missing)}.")
    return files


def missing_files(names: list[str]) -> str:
    return f"files that belong to it are missing ({some(names)}). Copy the slide's whole folder"


def content_key(files: Sequence[Path]) -> str:
    """A key for the ``files`` of one slide, wherever they lie, that does not take reading gigabytes.

    Small and uncompressed files count whole. In a large compressed file, other pixels give another length
    and shift all that follows, so its length and blocks spread over it are enough.
    """
    keys = [sampled_digest(file, _BLOCKS) if _can_be_sampled(file) else file_digest(file) for file in files]
    return digest([*keys, "read in full"] if _was_misread(files[0]) else keys)


def resolutions_outside_key(path: Path) -> list[float]:
    """Each µm/px that the slide states, or 0 for none, if `content_key` could miss an edit to it."""
    if not _can_be_sampled(path):
        return []
    from dgpath.slides.read.opening import open_sources

    with suppress(InputError), ExitStack() as stack:  # Tiling will tell why it does not open.
        planes = [stack.enter_context(closing(plane)) for scene in open_sources(path) for plane in scene]
        return sorted({credible(plane.mpp) or 0.0 for plane in planes})
    return []


def _was_misread(path: Path) -> bool:
    """Whether earlier releases may have tiled the wrong image or colours. Their stores must not serve."""
    if is_dicom(path):
        with path.open("rb") as file:
            if b"YBR_ICT" in file.read(_MAX_INDEX_BYTES):
                return True
    import tifffile  # Not at the top: reusing stores needs no reader.

    from dgpath.slides.read.tiff_layout import scans

    with suppress(Exception), tifffile.TiffFile(path) as tiff:  # It may have any other format, or be damaged.
        (_, (pyramid, *other_planes)), *other_scenes = scans(tiff).regions
        has_other_images = len(tiff.series) > 1 if tiff.is_ome else pyramid[0][0] is not tiff.pages.first
        return bool(other_planes or other_scenes or has_other_images)
    return False


def _can_be_sampled(path: Path) -> bool:
    if path.stat().st_size <= _READ_WHOLE:
        return False
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            return file.pages.first.compression != tifffile.COMPRESSION.NONE
    except Exception:  # Another format, or damaged: tiling will tell.
        return path.suffix.lower() != ".ngr"  # Hamamatsu's raw pixels
