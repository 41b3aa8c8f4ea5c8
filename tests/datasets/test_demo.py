from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openslide
import pandas as pd
import pytest
from scipy import ndimage
from skimage.filters import threshold_otsu

from dgpath import InputError
from dgpath_plugins.datasets import demo
from dgpath_plugins.datasets.demo import Demo


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def cohort(folder):
    with ThreadPoolExecutor(2) as pool:  # As two commands at once would.
        first, second = pool.map(Demo(patients=2).load, [folder, folder])
    assert first.items.equals(second.items)
    return first


@pytest.fixture(scope="module")
def measures(cohort):
    return cohort.items.join(pd.DataFrame(map(measure, cohort.items["path"])))


def measure(path):
    with openslide.OpenSlide(path) as slide:
        pixels = np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))
        overview = np.asarray(slide.read_region((0, 0), 1, slide.level_dimensions[1]).convert("L").reduce(3))
    shares = (overview <= threshold_otsu(overview)).reshape(7, 8, 8, 8).mean(axis=(1, 3))
    centre = pixels[186:486, 234:534].astype(float)
    grey = ndimage.gaussian_filter(centre.mean(axis=2), 2)
    edges = np.stack(np.gradient(grey)).reshape(2, -1)
    across, along = np.linalg.eigvalsh(np.cov(edges))[::-1]
    return {
        **dict(zip("rgb", centre.mean(axis=(0, 1)), strict=True)),
        "patches": (shares >= 0.5).sum(),
        "nuclei": ndimage.label(grey < np.quantile(grey, 0.1))[1],
        "alignment": across / along,
    }


def test_the_cohort(cohort):
    items = cohort.items
    assert (cohort.kind, cohort.synthetic, cohort.label_level) == ("slides", True, "slide")
    assert items.groupby(["site", "label"])["patient"].nunique().tolist() == [2] * 12
    assert items["id"].is_unique and set(items["patient"].value_counts()) == {1, 2}
    with openslide.OpenSlide(items["path"][0]) as slide:
        assert slide.properties["openslide.vendor"] == "aperio"
        assert (slide.properties["openslide.mpp-x"], slide.level_downsamples) == ("0.5", (1, 4))


def test_plain_otsu_keeps_the_tissue_of_every_subtype(measures):
    assert measures["patches"].between(19, 31).all()
    assert np.ptp(measures.groupby("label")["patches"].mean()) < 4


def test_mean_colour_tells_the_hospital_and_not_the_subtype(measures):
    def spread(column):
        return np.ptp(measures.groupby(column)[list("rgb")].mean(), axis=0)

    assert spread("label").max() < 6  # of 255, which is the patients' own variation
    assert spread("site").min() > 20


def test_morphology_tells_the_subtype_in_every_hospital(measures):
    dense, haloed, spindle = (rows for _, rows in measures.groupby("label"))
    assert dense["nuclei"].min() > haloed["nuclei"].max()
    assert spindle["alignment"].min() > 2 * max(dense["alignment"].max(), haloed["alignment"].max())


def test_only_a_missing_slide_is_written_again_and_it_is_the_same(cohort, folder):
    lost, kept = map(Path, cohort.items["path"][:2])
    content, written_at = lost.read_bytes(), kept.stat().st_mtime_ns
    lost.rename(lost.with_suffix(".partial"))  # What a killed writer leaves.
    Demo(patients=2).load(folder)
    assert (lost.read_bytes(), kept.stat().st_mtime_ns) == (content, written_at)
    assert not list(folder.rglob("*.partial"))


def test_another_seed_or_source_never_reuses_slides(cohort, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "HOSPITALS", dict(list(demo.HOSPITALS.items())[:1]))
    original = Path(cohort.items["path"][0])
    assert Path(Demo(patients=2, seed=1).load(folder).items["path"][0]).read_bytes() != original.read_bytes()

    monkeypatch.setattr(demo, "__file__", str(tmp_path / "demo.py"))
    keys = set()
    for source in ("old", "new"):
        (tmp_path / "demo_tissue.py").write_text(source)
        keys.add(Demo()._key())
    assert len(keys) == 2


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--cache"):
        Demo().load(tmp_path / "file")
