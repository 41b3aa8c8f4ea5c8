import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from dgpath import InputError
from dgpath.data.feature_files import FeatureFiles

GRID = np.array([[0, 0], [1, 0], [2, 0], [5, 0], [0, 1]])


def write(path, features, name="features", coords=None, attrs=(), coords_attrs=(), **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset(name, data=features, **storage)
        file.attrs.update(attrs)
        if coords is not None:
            file.create_dataset("coords", data=coords).attrs.update(coords_attrs)
    return path


def test_random_rows_of_every_layout_are_the_stored_ones(tmp_path):
    import torch

    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=(rows, 6)).astype(np.float16).astype(np.float32) for rows in [99] * 8 + [1, 1, 0]
    ]
    torch.save(torch.tensor(np.r_[arrays[0], arrays[6]])[99:], tmp_path / "clam.pt")
    torch.save(torch.tensor(arrays[7]).half(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    paths = [
        write(tmp_path / "clam.h5", arrays[0], chunks=(1, 6), maxshape=(None, 6)),
        write(tmp_path / "chunks.h5", arrays[1], chunks=(32, 6)),
        write(tmp_path / "columns.h5", arrays[2], chunks=(32, 4)),
        write(tmp_path / "stamp.h5", arrays[3].astype(np.float16), "feats"),
        write(tmp_path / "gzip.h5", arrays[4], compression="gzip"),
        write(tmp_path / "big_endian.h5", arrays[5].astype(">f8")),
        tmp_path / "clam.pt",
        tmp_path / "old.pt",
        write(tmp_path / "slide.h5", arrays[8][0]),
        write(tmp_path / "trident_slide.h5", arrays[9][0], chunks=(1,)),
        write(tmp_path / "empty.h5", np.empty(0)),
    ]
    source = FeatureFiles(paths)
    assert (source.width, source.counts.tolist()) == (6, [len(array) for array in arrays])

    def check(count):
        own = np.random.default_rng(count)
        items = own.integers(0, 10, count)
        offsets = own.integers(0, source.counts[items])
        features = source.read(items, offsets)
        assert features.dtype == np.float32
        assert features.tolist() == [arrays[i][at].tolist() for i, at in zip(items, offsets, strict=True)]

    check(30)
    source = pickle.loads(pickle.dumps(source))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, [0, 1, 25, 40, 2000]))


def test_a_file_that_grew_batch_by_batch_beside_its_coordinates(tmp_path):
    features = np.random.default_rng(0).normal(size=(600, 64)).astype(np.float32)
    with h5py.File(tmp_path / "clam.h5", "w") as file:
        for name, width in {"features": 64, "coords": 2}.items():
            file.create_dataset(name, (0, width), "f4", chunks=(1, width), maxshape=(None, width))
        for end in range(100, 601, 100):
            for dataset in file.values():
                dataset.resize(end, axis=0)
                dataset[end - 100 :] = features[end - 100 : end, : dataset.shape[1]]
    source = FeatureFiles([tmp_path / "clam.h5"])
    np.testing.assert_array_equal(source.read(np.zeros(600, int), np.arange(600)), features)


def test_few_files_stay_open(tmp_path):
    paths = [write(tmp_path / f"{n}.h5", np.full((2, 2), n), compression="gzip") for n in range(100)]
    source = FeatureFiles(paths)
    assert source.read(np.arange(100), np.ones(100, int))[:, 0].tolist() == list(range(100))
    assert sum(Path(file.path).parent == tmp_path for file in psutil.Process().open_files()) <= 64


def test_coordinates_come_with_their_side_and_unit(tmp_path):
    features = np.ones((5, 2))
    microns = {"unit": "um", "tile_size_um": 128.5}
    source = FeatureFiles(
        [
            write(
                tmp_path / "trident.h5", features, coords=GRID * 256, coords_attrs={"patch_size_level0": 512}
            ),
            write(tmp_path / "clam.h5", features, coords=GRID * 256),
            write(tmp_path / "stamp.h5", features, "feats", coords=GRID * 256.0, attrs=microns),
            write(tmp_path / "no_coords.h5", features, coords=np.empty(0)),
            write(tmp_path / "slide.h5", features[0], coords=GRID),
        ]
    )
    assert [source.coords(item)[1:] for item in range(3)] == [(512, "px"), (256, "px"), (128.5, "um")]
    assert (source.coords(0).xy == GRID * 256).all()
    assert source.coords(3) is source.coords(4) is None


def test_bad_features_are_named(tmp_path):
    good = write(tmp_path / "good.h5", np.ones((2, 3)))
    (tmp_path / "text.h5").write_text("not HDF5")
    for path, message in {
        write(tmp_path / "wide.h5", np.ones((2, 4))): "3 in .*good.h5, 4 in .*wide.h5",
        write(tmp_path / "places.h5", GRID, "coords"): "places.h5: it has no numbers .* only: coords",
        write(tmp_path / "cube.h5", np.ones((2, 2, 3))): r"cube.h5: their shape is \(2, 2, 3\)",
        tmp_path / "text.h5": "Cannot read features from .*text.h5",
    }.items():
        with pytest.raises(InputError, match=message):
            FeatureFiles([good, path])
    source = FeatureFiles([good, write(tmp_path / "nan.h5", [[1, 1, 1], [1, np.nan, 1]])])
    with pytest.raises(InputError, match=r"Row 1 of .*nan.h5 holds NaN"):
        source.read(np.array([0, 1]), np.array([0, 1]))


def test_a_torch_file_is_never_run(tmp_path):
    import torch

    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Toucher(), tmp_path / "a.pt")
    with pytest.raises(InputError, match="Python objects"):
        FeatureFiles([tmp_path / "a.pt"])
    assert not (tmp_path / "ran").exists()
