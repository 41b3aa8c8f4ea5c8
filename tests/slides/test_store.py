import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dgpath import InputError, PatchStore
from slide_files import section, tile_one, write_slide


@pytest.fixture
def slide(tmp_path):
    return write_slide(tmp_path / "a.svs", codec=None)


@pytest.mark.parametrize(("encoding", "tolerance"), [("zstd", 0), ("jpeg", 4)])
def test_random_access_from_threads(slide, encoding, tolerance):
    store = pickle.loads(pickle.dumps(PatchStore(tile_one(slide, encoding=encoding).store)))
    pixels = section()
    expected = np.array([pixels[y : y + 64, x : x + 64] for x, y in store.coords], int)
    draws = np.random.default_rng(0).integers(0, 16, (20, 5))
    with ThreadPoolExecutor(4) as pool:
        patches = np.array(list(pool.map(store.read, draws)))
    assert patches.dtype == np.uint8
    assert np.abs(patches - expected[draws]).mean() <= tolerance
    assert store.read([]).shape == (0, 64, 64, 3)


def test_a_newer_format_is_refused(slide):
    path = tile_one(slide).store
    path.write_bytes(path.read_bytes().replace(b'"format": 2', b'"format": 3'))
    with pytest.raises(InputError, match="newer dgpath"):
        PatchStore(path)


@pytest.mark.parametrize("length", [0, 5, 1000, -1])
def test_a_cut_store_is_refused_and_made_again(slide, length):
    path = tile_one(slide).store
    data = path.read_bytes()
    path.write_bytes(data[:length])
    with pytest.raises(InputError, match="not a whole patch store"):
        PatchStore(path)
    assert tile_one(slide).store.read_bytes() == data
