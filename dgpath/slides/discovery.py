"""From files and folders to slides with distinct ids."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from dgpath.errors import InputError
from dgpath.slides.formats import PICTURE_SUFFIXES, SLIDE_SUFFIXES


def find_slides(inputs: Iterable[Path], skip: Path) -> dict[str, Path]:
    """The slides by id. A folder is searched at any depth, but for hidden files and dgpath's own previews."""
    found: dict[Path, Path] = {}
    for given in inputs:
        if not given.exists():
            raise InputError(f"{given} does not exist. Check the path.")
        paths = list(_search(given, skip.resolve())) if given.is_dir() else [given]
        if not paths:
            suffixes = ", ".join(sorted(SLIDE_SUFFIXES | PICTURE_SUFFIXES))
            raise InputError(f"{given} holds no slides. Their names end in one of: {suffixes}.")
        for path in paths:
            found.setdefault(path.resolve(), Path(os.path.abspath(path)))  # noqa: PTH100 (keeps a link's name)
    if not found:
        raise InputError("No slides were given. Name a slide, a folder or a list of slides.")
    paths = list(found.values())
    root = Path(os.path.commonpath([path.parent for path in paths]))
    # An id is the file's stem, or its path below the common folder where stems are shared.
    taken = Counter(name.casefold() for path in paths for name in {path.stem, path.name})
    return {
        path.stem if taken[path.stem.casefold()] == 1 else path.relative_to(root).as_posix(): path
        for path in paths
    }


def _search(root: Path, skip: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        is_output = "stores" in subfolders and "slides.csv" in names
        subfolders[:] = sorted(
            name
            for name in subfolders
            if name[0] != "." and Path(folder, name).resolve() != skip and not (is_output and name == "masks")
        )
        paths = [Path(folder, name) for name in sorted(names) if name[0] != "."]
        # Beside a Hamamatsu index, the JPEG files are that slide's parts.
        has_index = any(path.suffix.lower() in (".vms", ".vmu") for path in paths)
        suffixes = SLIDE_SUFFIXES if has_index else SLIDE_SUFFIXES | PICTURE_SUFFIXES
        seen: set[str] = set()
        for path in paths:
            if path.suffix.lower() in suffixes and (series := _series(path)) not in seen:
                seen.add(series)
                yield path


def _series(path: Path) -> str:
    """Equal for the files of one DICOM slide, of which any opens the whole."""
    if path.suffix.lower() != ".dcm":
        return path.name
    import openslide

    try:
        with openslide.OpenSlide(path) as slide:
            return slide.properties.get("dicom.SeriesInstanceUID", path.name)
    except openslide.OpenSlideError:
        return path.name
