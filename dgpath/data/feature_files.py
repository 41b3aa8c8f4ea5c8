"""Precomputed features, one file a slide, as CLAM, TRIDENT and STAMP write them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from dgpath.data.feature_layout import Layout, hdf5_layout, torch_layout
from dgpath.errors import InputError

FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt")
_DATASETS = ("features", "feats")
_MOST_OPEN_FILES = 64


class FeatureCoords(NamedTuple):
    """Where a slide's patches lie: (N, 2) top-left corners and their side, in level-0 pixels or in µm."""

    xy: np.ndarray
    side: float
    unit: Literal["px", "um"]


class FeatureFiles:
    """A `Source` of feature vectors. A file with one vector for the whole slide holds one sample."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = [str(path) for path in paths]
        shapes = [feature_shape(path) for path in self.paths]
        by_width = {width: path for path, (rows, width) in zip(self.paths, shapes, strict=True) if rows}
        if len(by_width) != 1:
            found = (
                ", ".join(f"{width} in {path}" for width, path in by_width.items()) or "every file is empty"
            )
            raise InputError(f"The features need one width ({found}). Use one encoder for all slides.")
        self.width: int = next(iter(by_width))
        self.counts = np.array([rows for rows, _ in shapes], dtype=np.int64)
        self._layouts: dict[int, Layout | None] = {}
        self._local = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    def read(self, items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """float32 (N, width)."""
        items, offsets = np.asarray(items), np.asarray(offsets, dtype=np.int64)
        if ((offsets < 0) | (offsets >= self.counts[items])).any():
            raise IndexError("An offset lies outside its feature file.")
        features = np.empty((len(items), self.width), dtype=np.float32)
        order = np.lexsort((offsets, items))
        for places in np.split(order, np.flatnonzero(np.diff(items[order])) + 1) if len(order) else ():
            item = int(items[places[0]])
            with _reading(self.paths[item]):
                features[places] = self._rows(item, offsets[places])
        if not (finite := np.isfinite(features).all(axis=1)).all():
            bad = finite.argmin()
            raise InputError(
                f"Row {offsets[bad]} of {self.paths[items[bad]]} holds NaN or infinity. "
                "Extract that slide's features again, or leave it out."
            )
        return features

    def coords(self, item: int) -> FeatureCoords | None:
        """The patches' places, if the file has them."""
        import h5py

        path = self.paths[item]
        if _is_torch(path):
            return None
        with _reading(path), h5py.File(path, "r", locking=False) as file:
            stored = file.get("coords")
            if stored is None or stored.shape != (self.counts[item], 2) or not self.counts[item]:
                return None
            xy, attributes = stored[:], {**file.attrs, **stored.attrs}
            in_microns = "feats" in file and attributes.get("unit", "um") in ("um", b"um")
        side = attributes.get("tile_size_um", attributes.get("tile_size")) if in_microns else None
        side = side or attributes.get("patch_size_level0") or _grid_step(xy)
        return FeatureCoords(xy, float(side), "um" if in_microns else "px") if side else None

    def _rows(self, item: int, offsets: np.ndarray) -> np.ndarray:
        """The rows at sorted ``offsets``."""
        path = self.paths[item]
        if item not in self._layouts:
            array = _open_array(path)
            self._layouts[item] = torch_layout(path, array) if _is_torch(path) else hdf5_layout(array)
        if layout := self._layouts[item]:
            return layout.read(path, offsets)
        array = self._opened(item)
        if _is_torch(path):
            return array.reshape(-1, self.width)[offsets.tolist()].float().numpy()
        if array.ndim == 1:
            return array[:]
        first, last = offsets[0], offsets[-1]
        if last - first < 8 * len(offsets):
            return array[first : last + 1][offsets - first]
        return np.stack([array[offset] for offset in offsets])

    def _opened(self, item: int) -> Any:
        """From this thread's most recently used files. A forked process opens its own."""
        cache = vars(self._local).setdefault(str(os.getpid()), OrderedDict())
        cache[item] = cache.pop(item) if item in cache else _open_array(self.paths[item])
        if len(cache) > _MOST_OPEN_FILES:
            cache.popitem(last=False)
        return cache[item]


def holds_features(path: str) -> bool:
    """False for an HDF5 file with no features, such as CLAM's and TRIDENT's patch coordinates."""
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            return any(name in file for name in _DATASETS)
    except OSError:
        return True  # A torch file, or a damaged one that reading will report.


def _is_torch(path: str) -> bool:
    return path.lower().endswith(".pt")


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read features from {path}: {error}. Replace it, or leave it out."
        ) from error


def _open_array(path: str) -> Any:
    """An h5py dataset or a torch tensor, neither of them loaded."""
    if _is_torch(path):
        return _open_tensor(path)
    import h5py

    file = h5py.File(path, "r", locking=False)
    for name in _DATASETS:
        if isinstance(array := file.get(name), h5py.Dataset) and array.dtype.kind in "fiu":
            return array
    raise ValueError(f"it has no numbers called 'features' or 'feats', only: {', '.join(file) or 'nothing'}")


def _open_tensor(path: str) -> Any:
    import zipfile

    import torch

    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError:
        raise
    except Exception as error:
        raise ValueError("it is damaged, or holds Python objects, which are unsafe to load") from error
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"it holds a {type(tensor).__name__}, not one tensor")
    return tensor.detach()


def feature_shape(path: str) -> tuple[int, int]:
    with _reading(path):
        array = _open_array(path)
        if array.ndim not in (1, 2):
            raise ValueError(f"their shape is {tuple(array.shape)}, not (patches, width) or (width,)")
        rows, width = array.shape if array.ndim == 2 else (1, len(array))
        return rows if width else 0, width


def _grid_step(xy: np.ndarray) -> float | None:
    """The usual distance between neighbours in a row or column: the side, where patches do not overlap."""
    steps = []
    for along, across in (xy.T, xy.T[::-1]):
        order = np.lexsort((along, across))
        steps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None
