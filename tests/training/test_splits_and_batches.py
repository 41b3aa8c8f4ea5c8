from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dgpath import Cohort, Splitter
from dgpath.cohort import readers
from dgpath.cohort.batches import BalancedSampler, prefetch, read_units
from dgpath.cohort.samples import ArrayReader, FlatReader, Units, share_evenly, starts_of
from dgpath.features.files.reading import FeatureFiles

SHARES = (0.15, 0.15)


def split_fold(items, holdout, seed, shares):
    return np.asarray(
        Splitter(Cohort("toy", "patches", items), shares=shares).hold_out([holdout], seed).splits
    )


def messy_items(rng):
    """Patients with several slides, labels and sites; slides with no patient; patches with neither."""
    rows = []
    for slide in range(rng.integers(6, 60)):
        site, patient = "abc"[slide % 3], f"p{rng.integers(30)}" * (rng.random() < 0.8)
        name = f"s{slide}" * (rng.random() < 0.9)
        rows += [
            (f"{slide}-{n}", site, rng.choice(list("xyz")), patient, name) for n in range(rng.integers(1, 4))
        ]
    return pd.DataFrame(rows, columns=["id", "site", "label", "patient", "slide"])


def even_items(patients):
    rows = [(f"{site}{label}{n}", site, label) for site in "abc" for label in "xy" for n in range(patients)]
    return pd.DataFrame(rows, columns=["id", "site", "label"]).assign(patient=lambda t: t["id"], slide="")


@pytest.mark.parametrize("seed", range(25))
def test_no_patient_or_slide_is_on_two_sides(seed):
    rng = np.random.default_rng(seed)
    items = messy_items(rng)
    items["split"] = sides = split_fold(items, "a", seed, SHARES)
    assert ((sides == "holdout") == (items["site"] == "a")).all()
    for column in ("patient", "slide"):
        used = items[(items[column] != "") & (sides != "dropped")]
        assert (used.groupby(column)["split"].nunique() == 1).all()
    assert set(items["patient"][sides == "dropped"]) <= set(items["patient"][sides == "holdout"]) - {""}

    shuffled = items.sample(frac=1, random_state=seed)
    shuffled["label"] = shuffled["label"].mask(shuffled["site"] == "a", "other")
    assert list(split_fold(shuffled, "a", seed, SHARES)) == list(shuffled["split"])


@pytest.mark.parametrize(
    ("patients", "shares", "expected"),
    [(1, SHARES, (1, 0, 0)), (2, SHARES, (1, 1, 0)), (3, SHARES, (1, 1, 1)), (20, SHARES, (14, 3, 3)),
     (20, (0.45, 0.1), (9, 9, 2)), (5, (0, 0), (5, 0, 0))],
)  # fmt: skip
def test_each_site_and_class_is_shared_out(patients, shares, expected):
    items = even_items(patients)
    items["split"] = split_fold(items, "a", 0, shares)
    for _, cell in items[items["site"] != "a"].groupby(["site", "label"]):
        assert tuple((cell["split"] == side).sum() for side in ("train", "validation", "test")) == expected


def test_the_seed_changes_the_split_and_a_datasets_own_split_wins():
    items = even_items(20)
    assert list(split_fold(items, "a", 0, SHARES)) != list(split_fold(items, "a", 1, SHARES))
    items["split"] = np.where(items["site"] == "b", "validation", "train")
    sides = split_fold(items, "a", 0, SHARES)
    assert set(zip(items["site"], sides, strict=True)) == {
        ("a", "holdout"),
        ("b", "validation"),
        ("c", "train"),
    }


def units_of(labels, sites, counts=None, views=1):
    """Sample p of view v is the row (p + 1, v)."""
    counts = np.ones(len(labels), int) if counts is None else counts
    readers = [
        ArrayReader(np.array([(p + 1, v) for p in range(counts.sum())], np.float32)) for v in range(views)
    ]
    return Units(
        readers,
        starts_of(counts),
        counts,
        np.asarray(labels),
        np.asarray(sites),
        None,
        np.arange(len(counts)),
    )


@pytest.mark.parametrize("seed", range(25))
def test_batches_are_balanced_and_depend_on_the_step_alone(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 12, (rng.integers(1, 5), rng.integers(2, 5)))
    sizes[:, 0] += 1
    cells = rng.permutation(np.repeat(np.arange(sizes.size), sizes.ravel()))
    sites, labels = np.divmod(cells, sizes.shape[1])
    wanted = rng.integers(2, 60)
    sampler, resumed = (BalancedSampler(units_of(labels, sites), wanted, seed, "sites") for _ in range(2))
    batches = [sampler.units_at(step) for step in range(120)]
    for batch in batches:
        assert len(batch) == wanted and (np.diff(sites[batch]) >= 0).all()
        drawn = np.bincount(cells[batch], minlength=sizes.size).reshape(sizes.shape)
        assert np.ptp(drawn.sum(axis=1)) <= 1
        assert all(np.ptp(own[has]) <= 1 for own, has in zip(drawn, sizes > 0, strict=True))
    uses = np.bincount(np.concatenate(batches), minlength=len(cells))
    assert all(np.ptp(uses[cells == cell]) <= 1 for cell in set(cells))
    assert list(resumed.units_at(107)) == list(batches[107])


def uneven_cells(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 9, (7, 3)) * (rng.random((7, 3)) < 0.5)
    sizes[:, 0] += 1
    sizes[:4] += 1
    return np.divmod(rng.permutation(np.repeat(np.arange(sizes.size), sizes.ravel())), 3)


@pytest.mark.parametrize("seed", range(10))
def test_batches_balance_classes_first_and_then_the_sites_of_each_class(seed):
    sites, labels = uneven_cells(seed)
    sampler = BalancedSampler(units_of(labels, sites), 42, seed)
    for step in range(5):
        batch = sampler.units_at(step)
        assert list(np.bincount(labels[batch])) == [14, 14, 14] and (np.diff(sites[batch]) >= 0).all()
        for label in range(3):
            drawn = np.bincount(sites[batch][labels[batch] == label], minlength=7)
            assert np.ptp(drawn[np.unique(sites[labels == label])]) <= 1


@pytest.mark.parametrize("balance", ["classes", "sites"])
@pytest.mark.parametrize("size", [2, 7, 96])
def test_a_batch_has_the_size_that_was_asked_for_however_many_sites(balance, size):
    sites, labels = np.divmod(np.arange(900) // 2, 3)
    sampler = BalancedSampler(units_of(labels, sites), size, 0, balance)
    batches = np.array([sampler.units_at(step) for step in range(450)])
    assert batches.shape == (450, size)
    assert set(np.bincount(sites[batches].ravel())) == {3 * size}
    for batch in batches:
        assert np.ptp(np.bincount(labels[batch], minlength=3)) <= (1 if balance == "classes" else 2)
        assert len(set(sites[batch])) > 1


def test_any_two_sites_meet_in_batches_that_cannot_hold_them_all():
    sites, labels = np.divmod(np.arange(300) // 5, 2)
    sampler, have_met = BalancedSampler(units_of(labels, sites), 16, 0), np.zeros((30, 30), bool)
    for step in range(400):
        present = sites[sampler.units_at(step)]
        have_met[present[:, None], present] = True
    assert have_met.all()


def test_bins_are_drawn_as_often_as_they_occur():
    sites, labels = uneven_cells(0)
    sampler = BalancedSampler(units_of(labels, sites), 42, 0, proportional=True)
    uses = np.bincount(np.concatenate([sampler.units_at(step) for step in range(len(sites))]))
    assert set(uses) == {42}


@pytest.mark.parametrize("seed", range(10))
def test_even_shares_fill_the_total_within_the_capacities(seed):
    rng = np.random.default_rng(seed)
    capacities, total = rng.integers(0, 20, 6), rng.integers(1, 100)
    shares = share_evenly(capacities, total, rng)
    assert shares.sum() == min(total, capacities.sum()) and (shares <= capacities).all()
    assert (shares[shares < capacities] >= shares.max() - 1).all()


def test_an_even_sample_repeats_nothing_and_favours_no_large_slide():
    sample = units_of([0, 0, 1], [0, 0, 0], np.array([100, 5, 50])).even_sample(20, np.random.default_rng(0))
    assert len(set(sample.starts)) == 20
    assert Counter(np.searchsorted([100, 105], sample.starts, "right")) == {0: 5, 1: 5, 2: 10}


def test_views_and_bags_stay_with_their_units():
    units, rng = units_of([0] * 30, [0] * 30, np.tile([2, 5], 15), views=3), np.random.default_rng(0)
    rows = read_units(units, rng, None, augmented=True)
    assert ((units.starts < rows[:, 0]) & (rows[:, 0] <= units.starts + units.counts)).all()
    assert set(rows[:, 1]) == {0, 1, 2}
    bags = read_units(units, rng, 4, augmented=False)
    assert not bags[..., 1].any()
    for bag, start, count in zip(bags[..., 0], units.starts, units.counts, strict=True):
        assert (
            len(set(bag) & set(range(start + 1, start + count + 1))) == np.count_nonzero(bag) == min(count, 4)
        )


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_prefetch_keeps_the_order_and_reads_only_a_little_ahead(threads):
    jobs = iter(range(100))
    results = prefetch(lambda job: -job, jobs, threads)
    assert [next(results) for _ in range(10)] == [-job for job in range(10)]
    assert next(jobs) < 20


def test_a_bags_rows_can_end_in_their_own_coordinates(tmp_path):
    corners = np.array([[0, 0], [256, 0], [0, 256], [256, 256]])
    np.savez(tmp_path / "placed.npz", features=corners + 0.5, coords=corners)
    np.save(tmp_path / "bare.npy", np.ones((2, 2)))
    files = FlatReader(FeatureFiles([tmp_path / "placed.npz", tmp_path / "bare.npy"]))
    for reader in (files, ArrayReader(files.read(np.arange(6)), originals=lambda: files)):
        units = replace(units_of([0, 1], [0, 0], np.array([4, 2])), views=[reader])
        placed, bare = read_units(units, np.random.default_rng(0), 3, augmented=False, coordinates=True)
        assert (placed[:, :2] == placed[:, 2:] + 0.5).all()
        assert np.isnan(bare[:2, 2:]).all() and not bare[2].any()


def test_the_smallest_files_stay_in_memory_and_only_drawn_rows_of_the_rest_are_read(tmp_path, monkeypatch):
    bags = [np.random.default_rng(count).normal(size=(count, 4)).astype("f4") for count in (50, 3, 5, 6)]
    paths = [str(tmp_path / f"{number}.npy") for number in range(4)]
    for path, bag in zip(paths, bags, strict=True):
        np.save(path, bag)
    cohort = Cohort("toy", "features", pd.DataFrame({"path": paths, "count": list(map(len, bags))}))
    monkeypatch.setattr(readers, "KEPT_BYTES", 10 * 4 * 4)
    kept, rows_read, read = {}, [], FeatureFiles.read
    monkeypatch.setattr(FeatureFiles, "read", lambda *given: rows_read.append(len(given[1])) or read(*given))
    positions = np.array([55, 1, 7, 50, 63, 51, 40])
    for expected in (4 + 3 + 5, 4):
        rows_read.clear()
        reader = readers.OpenRows.from_files(cohort, cohort.items, None, kept).views[0]
        assert (reader.read(positions) == np.concatenate(bags)[positions]).all()
        assert sum(rows_read) == expected
    assert sorted(kept) == paths[1:3]
