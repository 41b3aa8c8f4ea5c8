import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct

import dgpath
from dgpath.cohort.targets import Classification, Regression, Survival
from dgpath.deploy.adapter import adapted_logits, fitted
from dgpath.deploy.sources import SourceSummary, summarise_sources
from dgpath_plugins.adapters.anchored import Anchored

FIXTURES = Path(__file__).parents[1] / "formats" / "v2"
TARGET = Classification(["0", "1"])


def draw(random, count, share=0.5, shift=0.0):
    """Synthetic slides whose first feature, but for the site's ``shift``, gives true log-odds."""
    labels = (random.random(count) < share).astype(int)
    descriptors = random.normal(size=(count, 8))
    descriptors[:, 0] += 1.5 * (labels - 0.5) + shift
    ids = np.arange(count).astype(str)
    rows = pd.DataFrame({"id": ids, "patient": ids, "slide": ids, "site": "a", "label": labels.astype(str)})
    return rows, descriptors, descriptors[:, :1] * [-0.75, 0.75]


@pytest.fixture(scope="module")
def sources():
    rows, descriptors, logits = draw(np.random.default_rng(0), 1000)
    return SourceSummary.from_arrays(summarise_sources(descriptors, logits, rows, TARGET))


def test_it_averages_gaussian_processes_by_their_evidence(sources):
    rows, descriptors, logits = draw(np.random.default_rng(1), 10, shift=1)
    adapter = fitted(Anchored(), dgpath.NewSite.of(rows, descriptors, logits, sources, TARGET))
    # With two classes the errors lie along one direction, and are counted in standard deviations.
    scale = (sources.logit_variance / 2) ** 0.5
    errors = (logits - sources.class_logits[rows["label"].astype(int)])[:, 1] / scale
    coordinates, means, evidence = sources.space.coordinates(descriptors), [], []
    for size in (1e-12, 0.5, 1, 2):
        kernel = size * adapter.looseness * DotProduct(0.15**0.5)
        process = GaussianProcessRegressor(kernel, alpha=1, optimizer=None).fit(coordinates, errors)
        means.append(scale * process.predict(coordinates))
        evidence.append(process.log_marginal_likelihood())
    change = (adapted_logits(adapter, descriptors, logits) - logits)[:, 1]
    assert change == pytest.approx(-softmax(evidence) @ means, abs=1e-4)


@pytest.mark.parametrize(
    ("share", "shift", "least_gain"), [(0.5, 0, -0.015), (0.05, 0, -0.015), (0.5, 1.2, 0.06)]
)
def test_ten_labels_correct_a_shift_and_cost_little_whatever_the_prevalence(
    sources, share, shift, least_gain
):
    random, gains = np.random.default_rng(2), []
    others, *scored = draw(random, 4000, shift=shift)
    for _ in range(30):
        adapter = fitted(Anchored(), dgpath.NewSite.of(*draw(random, 10, share, shift), sources, TARGET))
        calls = (each.argmax(1).astype(str) for each in (scored[1], adapted_logits(adapter, *scored)))
        gains.append(np.diff([(each == others["label"]).mean() for each in calls]))
    assert np.mean(gains) > least_gain


def test_ten_labels_correct_a_shifted_number_and_cost_little_without_a_shift(sources):
    random, target = np.random.default_rng(3), Regression(0.0, 1.0, [0.0])

    def site(count, shift):
        rows, descriptors, _ = draw(random, count)
        truth = descriptors[:, 0] + shift + 0.5 * random.normal(size=count)
        return rows.assign(label=truth), descriptors, descriptors[:, :1]

    def error_ratio(shift):
        adapter = fitted(Anchored(), dgpath.NewSite.of(*site(10, shift), sources, target))
        rows, *scored = site(500, shift)
        before, after = (
            np.abs(x[:, 0] - rows["label"]) for x in (scored[1], adapted_logits(adapter, *scored))
        )
        return after.mean() / before.mean()

    assert np.mean([error_ratio(1.5) for _ in range(20)]) < 0.5
    assert np.mean([error_ratio(0) for _ in range(20)]) < 1.03


def test_many_follow_ups_teach_a_risk_that_only_the_new_site_has():
    random, target = np.random.default_rng(4), Survival(1.0)
    rows, descriptors, _ = draw(random, 600)
    rows = rows.assign(time=random.exponential(np.exp(-descriptors[:, 3])), event=random.random(600) < 0.7)
    risks = np.zeros((600, 1), np.float32)
    sources = SourceSummary.from_arrays(summarise_sources(descriptors, risks, rows, target))

    def change(count):
        site = dgpath.NewSite.of(rows[:count], descriptors[:count], risks[:count], sources, target)
        return adapted_logits(fitted(Anchored(), site), descriptors[300:], risks[300:])[:, 0]

    assert np.corrcoef(change(300), descriptors[300:, 3])[0, 1] > 0.9
    assert change(10).std() < 0.1 < change(300).std()


def test_a_model_of_the_last_release_is_adapted_again_and_loses_its_hashes(
    tmp_path, tmp_path_factory, capsys
):
    stored = shutil.copytree(
        FIXTURES / "models" / "adapted-anchored", tmp_path_factory.mktemp("old") / "model"
    )
    assert b".hashes" in (stored / "summary.safetensors").read_bytes()
    dgpath.adapt(stored, FIXTURES / "data", tmp_path, where=["site=north"])
    assert "Their probabilities changed by" in capsys.readouterr().out
    assert b".hashes" not in (tmp_path / "summary.safetensors").read_bytes()
    first, second = json.loads((tmp_path / "model.json").read_bytes())["notes"]["adaptations"]
    assert "folder" not in first["from"] and 0 < second["mean_change"] < 0.5
    with pytest.raises(dgpath.InputError, match="not from dgpath adapt"):
        dgpath.adapt(tmp_path, FIXTURES / "data", stored)
