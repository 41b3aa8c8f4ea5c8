import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dgpath import InputError, PatchStore, tile
from dgpath.slides.read import files
from slide_files import damage_tile, restate, sample_every_slide, section, tile_one, write_slide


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


FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("encoding", ["jpeg", "zstd"])
def test_every_format_opens(version, encoding):
    store = PatchStore(FORMATS / version / f"{encoding}.patches")
    store.verify()
    assert store.coords.tolist() == [[x, y] for y in (0, 16) for x in (0, 16, 32)]
    expected = np.array([[200, 60 + 20 * index, 180] for index in range(6)])
    assert np.abs(store.read(range(6)) - expected[:, None, None]).max() <= 2


def test_no_changed_byte_goes_unnoticed(tmp_path):
    data, path = (FORMATS / "v2" / "zstd.patches").read_bytes(), tmp_path / "a.patches"
    with path.open("wb", buffering=0) as file:  # Written in place, since truncating a file is slow.
        for at in range(len(data)):
            file.seek(0)
            file.write(data[:at] + bytes([data[at] ^ (1 << at % 8)]) + data[at + 1 :])
            with pytest.raises(InputError, match=r"a\.patches"):
                PatchStore(path).verify()


def test_an_edited_store_is_named_when_read_and_made_again_when_tiled(slide):
    path = tile_one(slide).store
    data, before = path.read_bytes(), path.stat()
    opened = PatchStore(path)
    path.write_bytes(data[:1000] + bytes(20) + data[1020:])  # It still decodes.
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=path.name):
        opened.read(range(16))
    edited = path.read_bytes()
    assert tile_one(slide).store.read_bytes() == data
    assert [each.read_bytes() for each in slide.parent.glob("out/history/*/stores/*/*")] == [edited]


def test_another_slides_store_in_its_place_is_not_used(slide):
    path, other = (tile_one(each).store for each in (slide, write_slide(slide.with_name("b.svs"))))
    data = path.read_bytes()
    shutil.copy(other, path)
    assert tile_one(slide).store.read_bytes() == data


def forbid(monkeypatch, target):
    monkeypatch.setattr(target, lambda *_: pytest.fail(f"{target} was called"))


def test_a_second_run_reads_neither_the_slide_nor_the_patches(slide, monkeypatch):
    first = tile_one(slide)
    forbid(monkeypatch, "dgpath.slides.jobs.content_key")
    forbid(monkeypatch, "dgpath.PatchStore.verify")
    assert tile_one(slide) == first


def test_a_moved_or_copied_slide_keeps_its_store(slide, tmp_path, monkeypatch):
    first = tile_one(slide)
    (tmp_path / "far").mkdir()
    copy = Path(shutil.copy(slide, tmp_path / "far" / "renamed.svs"))
    assert tile_one(copy).store.name == first.store.name  # in another output folder
    slide.unlink()
    shutil.rmtree(tmp_path / "out" / "stores" / ".seen")
    forbid(monkeypatch, "dgpath.slides.store.extraction.extract")
    assert tile(copy, tmp_path / "out", size=64)[0].store == first.store


def test_large_slides_are_sampled_only_where_that_is_safe(tmp_path, monkeypatch):
    sample_every_slide(monkeypatch)
    edited = section()
    edited[300, 300] = 0
    for codec in (None, "jpeg"):
        slides = [
            write_slide(tmp_path / f"{at}.svs", each, codec=codec)
            for at, each in enumerate([section(), edited])
        ]
        assert files.content_key(slides[:1]) != files.content_key(slides[1:])

    # A corrupt download, and then a sound one, which the samples cannot tell apart.
    path = write_slide(tmp_path / "a.svs")
    sound_key = files.content_key([path])
    damage_tile(path, 5, "start")
    assert files.content_key([path]) == sound_key
    assert tile_one(path).patches == 12
    assert tile_one(write_slide(path)).patches == 16


@pytest.mark.parametrize("options", [{}, {"level": 0}])
@pytest.mark.parametrize(("stated", "mpp"), [(b"0.50", 0.5), (b"0.23", 0.23), (b"72.0", None)])
def test_a_resolution_corrected_in_a_large_file_is_noticed(stated, mpp, options, tmp_path, monkeypatch):
    sample_every_slide(monkeypatch)
    path = write_slide(tmp_path / "a.svs", mpp=stated.decode())
    first, content = tile_one(path, **options), files.content_key([path])
    assert tile_one(path, **options) == first
    assert first.status == ("ok" if mpp or options else "failed")

    restate(path, b"MPP = " + stated, b"MPP = 0.25")
    assert files.content_key([path]) == content
    corrected = tile_one(path, **options)
    store = PatchStore(corrected.store)
    assert (store.mpp, store.patch_size_level0) == ((0.25, 64) if options else (0.5, 128))
    assert corrected.key != first.key

    forbid(monkeypatch, "dgpath.slides.jobs.resolutions_outside_key")
    assert tile_one(path, **options) == corrected


def test_copies_with_other_metadata_share_a_pixel_key(tmp_path):
    slide = tile_one(write_slide(tmp_path / "a.svs"))
    copy = tile_one(write_slide(tmp_path / "b.svs", magnification=20, mpp=0.499), max_patches=3)
    other = tile_one(write_slide(tmp_path / "c.svs", section(seed=1)))
    slide, copy, other = (PatchStore(each.store).pixel_key for each in (slide, copy, other))
    assert slide == copy != other
