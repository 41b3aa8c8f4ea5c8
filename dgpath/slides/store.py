"""The patch store: one file for each slide. docs/tiling.md gives the format."""

import json
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal

import imagecodecs
import numpy as np

from dgpath.errors import InputError
from dgpath.files import atomic_path
from dgpath.slides.formats import Bounds

FORMAT = 1
Encoding = Literal["jpeg", "zstd"]

_MAGIC = b"DGPATCH\n"
_FOOTER = struct.Struct("<Q8s")  # The length of the JSON before it, and the magic again.
_INDEX_TYPE = np.dtype("<i8")

ENCODERS: dict[str, Callable[[np.ndarray], Any]] = {
    "jpeg": lambda patch: imagecodecs.jpeg8_encode(patch, level=90, subsampling="420"),
    "zstd": lambda patch: imagecodecs.zstd_encode(patch.tobytes(), level=1),
}
DECODERS: dict[str, Callable[[bytes, np.ndarray], Any]] = {
    "jpeg": lambda data, out: imagecodecs.jpeg8_decode(data, out=out),
    "zstd": lambda data, out: imagecodecs.zstd_decode(data, out=out.reshape(-1).data),
}


class PatchStore:
    """The patches of one slide, row by row. It holds no file open, and threads and processes can share it.

    - ``patch_size``: a patch's side in pixels; ``patch_size_level0``: the side that it covers in level 0
    - ``mpp``: µm per pixel of the patches, or None if the slide's resolution is unknown
    - ``bounds``: ``x``, ``y``, ``width`` and ``height`` of the slide's scanned area, in level-0 pixels
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            with self.path.open("rb") as file:
                file.seek(-_FOOTER.size, os.SEEK_END)
                length, magic = _FOOTER.unpack(file.read())
                if magic != _MAGIC:
                    raise ValueError("no footer")
                file.seek(-_FOOTER.size - length, os.SEEK_END)
                self._header: dict[str, Any] = json.loads(file.read(length))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{path} is missing or is not a whole patch store. Tile the slide again."
            ) from error
        if self._header["format"] > FORMAT:
            raise InputError(
                f"{path} has format {self._header['format']}, from a newer dgpath. Upgrade dgpath."
            )
        self.patch_size: int = self._header["patch_size"]
        self.patch_size_level0: int = self._header["patch_size_level0"]
        self.mpp: float | None = self._header["mpp"]
        self.bounds = Bounds(*self._header["bounds"])

    def __len__(self) -> int:
        return self._header["patches"]

    @property
    def coords(self) -> np.ndarray:
        """(N, 2) x and y of each top left corner in level 0, as OpenSlide's ``read_region`` takes them.

        Subtract ``bounds.x`` and ``bounds.y`` for positions in the scanned area: a thumbnail's, or QuPath's.
        """
        return self._index[:, :2]

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Those patches as uint8 (N, patch_size, patch_size, 3)."""
        extents = self._index[np.asarray(indices, np.intp), 2:].tolist()
        patches = np.empty((len(extents), self.patch_size, self.patch_size, 3), np.uint8)
        decode = DECODERS[self._header["encoding"]]
        with self.path.open("rb", buffering=0) as file:
            for patch, (offset, length) in zip(patches, extents, strict=True):
                try:
                    decode(os.pread(file.fileno(), length, offset), patch)
                except (RuntimeError, ValueError) as error:
                    raise InputError(
                        f"{self.path} is damaged. Delete it and tile the slide again."
                    ) from error
        return patches

    @cached_property
    def _index(self) -> np.ndarray:
        return np.frombuffer(self._section("index"), _INDEX_TYPE).reshape(-1, 4)

    def _section(self, name: str) -> bytes:
        offset, length = self._header[name]
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(length)


class StoreWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = file.write(_MAGIC)
        self._rows: list[tuple[int, int, int, int]] = []

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def coords(self) -> np.ndarray:
        return self._index()[:, :2]

    def add(self, x: int, y: int, encoded: bytes) -> None:
        self._rows.append((x, y, *self._append(encoded)))

    def finish(self, header: Mapping[str, Any], preview: bytes) -> None:
        sections = {"preview": self._append(preview), "index": self._append(self._index().tobytes())}
        text = json.dumps({"format": FORMAT, "patches": len(self), **header, **sections}).encode()
        self._append(text + _FOOTER.pack(len(text), _MAGIC))

    def _index(self) -> np.ndarray:
        rows = np.array(self._rows, _INDEX_TYPE).reshape(-1, 4)
        return rows[np.lexsort((rows[:, 0], rows[:, 1]))]

    def _append(self, data: bytes) -> tuple[int, int]:
        start = self._position
        self._position += self._file.write(data)
        return start, len(data)


@contextmanager
def write_store(path: Path) -> Iterator[StoreWriter]:
    """The file appears only once the block has succeeded. Call ``finish`` last in it."""
    with atomic_path(path) as partial, partial.open("wb", buffering=1 << 20) as file:
        yield StoreWriter(file)
