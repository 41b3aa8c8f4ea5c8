"""Precomputed features, one file a slide, as CLAM, TRIDENT, STAMP and people's own scripts write them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

import numpy as np

from dgpath.features.files.arrays import (
    ENCODER_KEYS,
    FeatureArray,
    NoFeaturesError,
    RowLayout,
    check_downloaded,
    stated_encoder,
)
from dgpath.messages import InputError, counted, some

# To add a format, write its `FeatureArray` in a module of this package, and list its suffixes here.
# Each is imported only for its own files, since h5py and torch are slow to load.
_FORMATS = {
    ".h5": "hdf5:Hdf5Features",
    ".hdf5": "hdf5:Hdf5Features",
    ".pt": "torch_files:TorchFeatures",
    ".h5ad": "anndata_files:AnnDataFeatures",
    ".safetensors": "safetensors_files:SafetensorsFeatures",
    ".npy": "numpy_files:NumpyFeatures",
    ".npz": "numpy_files:NumpyFeatures",
    ".pth": "torch_files:TorchFeatures",
}
FEATURE_SUFFIXES = tuple(_FORMATS)
# Beside images these are as often masks or weights, so they count only where there is nothing else.
LESSER_SUFFIXES = (".npy", ".npz", ".pth", ".safetensors")
_HDF5_SUFFIXES = (".h5", ".hdf5")
_MANY_NUMBERS = 2**17
_MOST_OPEN_FILES = 64
_MOST_HELD_BYTES = 2**28
_MOST_REMEMBERED_FILES = 200_000


class FeatureCoords(NamedTuple):
    """Where a slide's patches lie: (N, 2) top-left corners and their side, in level-0 pixels or in µm.

    They count from the slide's corner. ``bounds`` are the x, y, width and height of its scanned area, in the
    same unit, where the file states them.
    """

    xy: np.ndarray
    side: float
    unit: Literal["px", "um"]
    bounds: tuple[float, ...] | None = None


class Description(NamedTuple):
    """What opening a feature file once tells. ``layout`` is False if it is yet to be worked out."""

    rows: int
    width: int
    encoder: str
    layout: RowLayout | Literal[False] | None


class FeatureFiles:
    """A `SampleSource` of feature vectors. A file with one vector for the whole slide holds one sample."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = [str(path) for path in paths]
        described = [describe(path) for path in self.paths]
        by_width: dict[int, list[str]] = {}
        for path, (rows, width, encoder, _) in zip(self.paths, described, strict=True):
            if rows:
                by_width.setdefault(width, []).append(f"{path} (by {encoder})" if encoder else path)
        if len(by_width) != 1:
            found = [
                f"{width} in {files[0]}" + (f" and {counted(len(files) - 1, 'other')}" if files[1:] else "")
                for width, files in by_width.items()
            ]
            advice = "Use one encoder for all slides"
            if len(by_width) > 2 and len({each.rows for each in described}) == 1:
                advice = "They seem to be saved as (width, patches): transpose them"
            raise InputError(
                f"The features need one width ({some(found) or 'every file is empty'}). {advice}."
            )
        self.width: int = next(iter(by_width))
        self.counts = np.array([each.rows for each in described], dtype=np.int64)
        self._layouts = [each.layout for each in described]
        self._local = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    def read(self, items: np.ndarray, offsets: np.ndarray, into: np.ndarray | None = None) -> np.ndarray:
        """float32 (N, width). It is quickest where each file's rows come together, in ascending order."""
        items, offsets = np.asarray(items), np.asarray(offsets, dtype=np.int64)
        if ((offsets < 0) | (offsets >= self.counts[items])).any():
            raise IndexError("An offset lies outside its feature file.")
        features = np.empty((len(items), self.width), np.float32) if into is None else into
        order = np.lexsort((offsets, items))
        cuts = np.flatnonzero(np.diff(items[order], prepend=-1, append=-1)).tolist()
        with np.errstate(over="ignore", invalid="ignore"):  # Such values are named below.
            for begin, end in pairwise(cuts):
                places = order[begin:end]
                item, is_in_place = int(items[places[0]]), end == begin + 1 or (np.diff(places) == 1).all()
                out = (
                    features[places[0] : places[-1] + 1]
                    if is_in_place
                    else np.empty_like(features[begin:end])
                )
                with reading(self.paths[item]):
                    self._read_into(out, item, offsets[places])
                if not is_in_place:
                    features[places] = out
        if not (finite := np.isfinite(features).all(axis=1)).all():
            bad = finite.argmin()
            raise InputError(
                f"Row {offsets[bad]} of {self.paths[items[bad]]} holds NaN or infinity. "
                "Extract that slide's features again, or leave it out."
            )
        return features

    def whole(self, item: int) -> np.ndarray:
        """All of a file's rows."""
        return self.read(np.full(self.counts[item], item), np.arange(self.counts[item]))

    def coords(self, item: int) -> FeatureCoords | None:
        """The patches' places, if the file has them."""
        path, rows = self.paths[item], self.counts[item]
        with reading(path), closing(_open(path)) as array:
            xy = array.coords() if rows else None
            if xy is None or xy.dtype.kind not in "fiu" or xy.size != 2 * rows or xy.shape[-1] != 2:
                return None
            xy = xy.reshape(rows, 2)
            stated = array.attributes(("unit", "tile_size_um", "tile_size", "patch_size_level0", "bounds"))
            is_stamps = array.name == "feats" and path.lower().endswith(_HDF5_SUFFIXES)
            in_microns = stated.get("unit", "um" if is_stamps else "px") in ("um", b"um")
            side = stated.get("tile_size_um", stated.get("tile_size")) if in_microns else None
            side = side or stated.get("patch_size_level0") or _grid_step(xy)
            bounds = (
                tuple(map(float, stated["bounds"])) if np.shape(stated.get("bounds", ())) == (4,) else None
            )
            return FeatureCoords(xy, float(side), "um" if in_microns else "px", bounds) if side else None

    def _read_into(self, out: np.ndarray, item: int, offsets: np.ndarray) -> None:
        """Fill ``out`` with the rows at sorted ``offsets``."""
        if self._layouts[item] is False:
            with closing(_open(self.paths[item])) as array:
                self._layouts[item] = array.layout()
        if not (layout := self._layouts[item]):
            _convert(self._opened(item).read(offsets), out)
        elif layout.dtype == out.dtype:
            layout.read(self.paths[item], offsets, out)
        else:
            layout.read(self.paths[item], offsets, stored := np.empty(out.shape, layout.dtype))
            _convert(stored, out)

    def _opened(self, item: int) -> FeatureArray:
        """From this thread's most recently used files. A forked process opens its own."""
        cache = vars(self._local).setdefault(str(os.getpid()), OrderedDict())
        if item in cache:
            cache.move_to_end(item)
            return cache[item]
        cache[item] = _open(self.paths[item])
        while len(cache) > _MOST_OPEN_FILES or (
            len(cache) > 1 and sum(array.held_bytes for array in cache.values()) > _MOST_HELD_BYTES
        ):
            cache.popitem(last=False)[1].close()
        return cache[item]


def describe(path: str) -> Description:
    """A file's description, for which a process opens it only once while it stays the same."""
    with reading(path):
        status = os.stat(path)  # noqa: PTH116
        return _describe(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(_MOST_REMEMBERED_FILES)
def _describe(path: str, *size_and_times: int) -> Description:
    with closing(_open(path)) as array:
        layout: RowLayout | Literal[False] | None
        layout = None if not array.rows else array.layout() if array.is_layout_quick else False
        return Description(array.rows, array.width, stated_encoder(array.attributes(ENCODER_KEYS)), layout)


def feature_shape(path: str) -> tuple[int, int]:
    """The number of a file's patches, and their width."""
    return describe(path)[:2]


def holds_features(path: str) -> bool:
    """False for an HDF5 file with no features, such as CLAM's and TRIDENT's patch coordinates."""
    try:
        if path.lower().endswith(_HDF5_SUFFIXES):
            describe(path)
    except InputError as error:
        return not isinstance(error.__cause__, NoFeaturesError)  # Reading will report a damaged one.
    return True


def reader_of(path: str) -> type[FeatureArray]:
    reader = _FORMATS.get(os.path.splitext(path)[1].lower(), _FORMATS[".h5"])  # noqa: PTH122
    return resolve_name(f"{__package__}.{reader}")


def _open(path: str) -> FeatureArray:
    return reader_of(path)(path)


@contextmanager
def reading(path: str, fix: str = " Replace it, or leave it out.") -> Iterator[None]:
    """Turn whatever a format's library raises for the file into an `InputError`."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # HDF5, zip and pickle readers raise a dozen kinds for a damaged file.
        cause = str(error) if isinstance(error, OSError | ValueError) else f"it is damaged ({error})"
        try:
            check_downloaded(path)
        except (OSError, ValueError) as plainer:
            cause = str(plainer)
        raise InputError(f"Cannot read features from {path}: {cause}.{fix}") from error


def _convert(stored: np.ndarray, out: np.ndarray) -> None:
    if stored.dtype == np.float16 and stored.size > _MANY_NUMBERS:
        import torch  # It widens them several times as fast, and whoever reads so many has loaded it.

        torch.from_numpy(out).copy_(torch.from_numpy(stored))
    else:
        out[...] = stored


def _grid_step(xy: np.ndarray) -> float | None:
    """The usual distance between neighbours in a row or column: the side, where patches do not overlap."""
    steps = []
    for along, across in (xy.T, xy.T[::-1]):
        order = np.lexsort((along, across))
        steps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None
