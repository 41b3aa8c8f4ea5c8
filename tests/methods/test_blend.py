"""`blend` against a direct solution in explicit features, and on awkward cohorts. All data are synthetic."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_sample_weight

from dgpath import load_model
from dgpath.training.in_memory import prepare
from dgpath.training.loop import fit
from dgpath_plugins.algorithms._calibration import FOLDS, calibration_folds
from dgpath_plugins.algorithms._site_ridge import site_ridge
from method_steps import create


def cohort(size, width=6, classes=3, sites=4, gap=2.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, size, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    at = rng.integers(sites, size=size)
    features = rng.normal(size=(size, width)) + 0.3 * rng.normal(size=(sites, width))[at]
    return (features + gap * np.eye(width)[labels]).astype(np.float32), labels, at


def trained(features, labels, sites, **options):
    model, data = prepare(create("algorithm", "blend", **options), features, labels, sites)
    fit(model, data, keep_best=False)
    return model, data


def direct_ridge(points, labels, sites, penalty, site_weight):
    """scikit-learn's coefficients, with one more row for the mean of each site and class."""
    weights, targets = compute_sample_weight("balanced", labels), np.eye(3)[labels] - 1 / 3
    cells = np.unique(3 * sites + labels)[:, None] == 3 * sites + labels
    means = cells / cells.sum(1, keepdims=True)
    rows = np.r_[points, means @ points], np.r_[targets, means @ targets]
    return Ridge(penalty, fit_intercept=False).fit(*rows, np.r_[weights, site_weight * cells @ weights]).coef_


@pytest.mark.parametrize(("size", "width"), [(24, 4), (24, 100), (400, 150)])
def test_every_subset_and_penalty_equals_a_direct_ridge(size, width):
    points, labels, sites = cohort(size, width)
    subsets, penalties = np.stack([np.arange(size) % 5 > 0, sites != 1]), [0.5 * width, 15.0 * width]
    given = points @ points.T, labels, sites, subsets, np.float32(penalties)
    found = site_ridge(*map(torch.from_numpy, given), site_weight=2).numpy() @ points
    for (at, penalty), (which, kept) in ((p, s) for p in enumerate(penalties) for s in enumerate(subsets)):
        expected = direct_ridge(points[kept].astype(float), labels[kept], sites[kept], penalty, 2)
        assert np.linalg.norm(found[at, which] - expected) < 5e-3 * np.linalg.norm(expected)


def test_the_model_is_the_mean_of_heads_calibrated_on_left_out_sites():
    model, data = trained(*cohort(300), penalties=[1, 10], tolerance=9)
    sample = data.training_sample(1000)
    labels, sites = sample.labels.numpy(), sample.sites.numpy()
    queries = model.scaler(torch.from_numpy(cohort(50, seed=1)[0]))

    def expand(features):
        unit = features / np.sqrt((features**2).sum(1, keepdims=True) + 1)
        products = (unit[:, :, None] * unit[:, None]).reshape(len(unit), -1)
        return np.c_[np.ones(len(unit)), unit, products * 0.5**0.5]

    points, counts, heads = expand(sample.inputs.double().numpy()), np.bincount(labels)[labels, None], []
    truth = (counts * np.eye(3)[labels] + 1) / (counts + 3) / counts
    for penalty in points.var(0).sum() * np.array([1, 10]):
        scores = np.empty((len(labels), 3))
        for out in sites == np.arange(4)[:, None]:
            scores[out] = points[out] @ direct_ridge(points[~out], labels[~out], sites[~out], penalty, 1).T
        offsets = np.mean([scores[labels == label].mean(0) for label in range(3)], axis=0)
        slope = minimize_scalar(lambda t, s=scores - offsets: -(truth * log_softmax(t * s, 1)).sum()).x
        heads.append(
            slope * (expand(queries.numpy()) @ direct_ridge(points, labels, sites, penalty, 1).T - offsets)
        )
    expected = np.exp(log_softmax(np.mean(heads, 0), 1))
    np.testing.assert_allclose(model.algorithm(queries).logits.exp(), expected, atol=0.015)


def test_a_faint_signal_under_loud_noise_drops_strong_penalties_and_the_quadratic_term():
    def draw(seed):
        features, labels, sites = cohort(400, width=40, gap=0, classes=2, seed=seed)
        features[:, 0] += 4 * labels
        loudness = np.r_[1, np.geomspace(1, 30, 39)]
        return (
            np.float32(features * loudness @ np.random.default_rng(9).normal(size=(40, 100))),
            labels,
            sites,
        )

    features, labels, _ = draw(1)
    chosen, every = (trained(*draw(0), **options)[0].predict(features) for options in ({}, {"tolerance": 99}))
    assert log_loss(labels, chosen) < 0.8 * log_loss(labels, every)


@pytest.mark.parametrize("gap", [0, 1.5])
def test_confidence_is_about_the_accuracy_at_new_sites_though_the_sources_can_be_memorised(gap):
    model, _ = trained(*cohort(300, width=200, gap=gap))
    features, labels, _ = cohort(3000, width=200, gap=gap, sites=50, seed=1)
    probabilities, weights = model.predict(features), compute_sample_weight("balanced", labels)
    accuracy = np.average(probabilities.argmax(1) == labels, weights=weights)
    assert accuracy == pytest.approx(np.average(probabilities.max(1), weights=weights), abs=0.08)
    assert accuracy > 0.5 or not gap


@pytest.mark.parametrize(
    "sites", [[0] * 40, [0] * 20 + [1] * 20, [0] * 19 + [1] * 21], ids=["one", "a class each", "nearly"]
)
def test_folds_are_patients_where_sites_would_starve_a_class(sites):
    labels, patients = torch.tensor([0] * 20 + [1] * 18 + [2] * 2), torch.arange(40) // 2
    folds = calibration_folds(labels, torch.tensor(sites), patients)
    assert folds[::2].equal(folds[1::2]) and (folds[-2:] == FOLDS).all()
    assert set(folds[:20].tolist()) == set(folds[20:38].tolist()) == set(range(FOLDS))


@pytest.mark.parametrize(
    ("values", "labels", "sites"),
    [
        ([-1, 1], [0, 1], [0, 0]),
        ([-1, -1, 1, 1], [0, 0, 2, 2], [0, 0, 1, 1]),
        ([1, 1, 1], [0, 1, 1], [0, 1, 2]),
    ],
    ids=["two samples", "site is class", "equal features"],
)
def test_tiny_cohorts_give_the_plain_answer(values, labels, sites):
    features = np.float32(values)[:, None]
    probabilities = trained(features, np.array(labels), np.array(sites))[0].predict(features)
    if len(set(values)) == 1:
        np.testing.assert_allclose(probabilities, 0.5, atol=0.05)
    else:
        assert probabilities.argmax(1).tolist() == labels


def test_a_saved_model_predicts_alike_and_does_not_grow_with_its_samples(tmp_path):
    small, large = (trained(*cohort(size, width=20), components=8)[0] for size in (50, 200))
    assert [each.shape for each in small.buffers()] == [each.shape for each in large.buffers()]
    large.save(tmp_path)
    queries = cohort(10, width=20, seed=1)[0]
    np.testing.assert_array_equal(load_model(tmp_path, device="cpu").predict(queries), large.predict(queries))
