"""Where a feature file's rows lie on disk, so that reading one needs neither HDF5 nor torch.

Opening either kind of file takes about a millisecond, and a training batch draws on a hundred files.
"""

import struct
import zipfile
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np


class Layout(NamedTuple):
    """Stretches of consecutive rows: the number of each one's first row, and its first byte in the file."""

    dtype: np.dtype
    width: int
    first_rows: np.ndarray
    first_bytes: np.ndarray

    def read(self, path: str, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), self.width), self.dtype)
        row_bytes = out.strides[0]
        stretch = self.first_rows.searchsorted(rows, side="right") - 1
        starts = self.first_bytes[stretch] + (rows - self.first_rows[stretch]) * row_bytes
        cuts = [0, *(np.flatnonzero(starts[1:] != starts[:-1] + row_bytes) + 1).tolist(), len(rows)]
        with open(path, "rb") as file:  # noqa: PTH123
            for begin, end in pairwise(cuts):
                file.seek(starts[begin])
                if file.readinto(out[begin:end].view(np.uint8).data) < (end - begin) * row_bytes:
                    raise ValueError("it is truncated")
        return out


def hdf5_layout(dataset: Any) -> Layout | None:
    """None if the rows are compressed, cut into pieces or not all written."""
    width = dataset.shape[-1]
    if dataset.file.userblock_size:
        return None
    if (start := dataset.id.get_offset()) is not None:
        return Layout(dataset.dtype, width, np.array([0]), np.array([start]))
    if (
        dataset.ndim != 2
        or (dataset.chunks or ())[1:] != (width,)
        or dataset.id.get_create_plist().get_nfilters()
    ):
        return None
    chunks: list[tuple[int, int]] = []
    dataset.id.chunk_iter(lambda chunk: chunks.append((chunk.chunk_offset[0], chunk.byte_offset)))
    if len(chunks) * dataset.chunks[0] < len(dataset):
        return None
    rows, starts = np.array(sorted(chunks)).T
    # CLAM writes a chunk for each row, but most lie back to back.
    is_first = np.r_[True, np.diff(starts) != np.diff(rows) * width * dataset.dtype.itemsize]
    return Layout(dataset.dtype, width, rows[is_first], starts[is_first])


def torch_layout(path: str, tensor: Any) -> Layout | None:
    """None unless the file is a zip archive with the tensor's rows stored plainly, as `torch.save` writes."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in ("float16", "float32", "float64") or not (
        tensor.is_contiguous() and zipfile.is_zipfile(path)
    ):
        return None
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:  # noqa: PTH123
        members = [member for member in archive.infolist() if member.filename.split("/")[-2:-1] == ["data"]]
        if len(members) != 1 or members[0].compress_type != zipfile.ZIP_STORED:
            return None
        file.seek(members[0].header_offset + 26)  # The lengths of a local header's two variable fields.
        start = sum(struct.unpack("<HH", file.read(4))) + file.tell()
    start += tensor.storage_offset() * tensor.element_size()
    return Layout(np.dtype(name), tensor.shape[-1], np.array([0]), np.array([start]))
