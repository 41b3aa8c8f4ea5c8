import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch.nn.functional import cross_entropy

import dgpath
from dgpath import InputError
from dgpath.plugin.registry import registry
from dgpath.sklearn import Classifier, SiteSplit, site_auc, site_auc_scorer

RNG = np.random.default_rng(0)
SITES = np.repeat(["east", "north", "west"], 40)
PATIENTS = np.arange(120) // 2
Y = np.where(PATIENTS % 3 == 0, 10, 2)
X = (RNG.normal(size=(120, 12)) + (Y == 10)[:, None] * (np.arange(12) < 4) * 1.5).astype(np.float32)
METADATA = {"sites": SITES, "patients": PATIENTS}


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def test_scikit_learns_own_checks_pass():
    results = check_estimator(Classifier(), on_fail=None, on_skip=None)
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    assert len(results) > 40


@pytest.mark.parametrize("algo", ["erm", "recommended"])
def test_it_is_a_studys_final_model_and_predict_takes_it(algo, tmp_path):
    table = pd.DataFrame({"label": Y, "site": SITES, "patient": PATIENTS})
    table["slide"] = [f"s{row:03}" for row in table.index]
    quick = {"holdout": "east", "seeds": 1, "workers": 1, "report": False, "quiet": True}
    dgpath.run_study(table, algo, features=X, final=True, out=tmp_path / "study", **quick)
    fitted = Classifier(algo, encoder="uni2").fit(X, Y, **METADATA)
    final = dgpath.load_model(tmp_path / "study/final" / algo)
    order = [final.card.classes.index(str(each)) for each in fitted.classes_]
    np.testing.assert_allclose(fitted.predict_proba(X), final.predict(X)[:, order], atol=1e-4)

    fitted.save(tmp_path / "model")
    dgpath.predict(tmp_path / "model", table, features=X, out=tmp_path / "predicted", quiet=True)
    predicted = pd.read_csv(tmp_path / "predicted/predictions.csv")
    np.testing.assert_allclose(predicted[["p_2", "p_10"]], fitted.predict_proba(X), atol=1e-4)
    np.testing.assert_array_equal(predicted["predicted"], fitted.predict(X))
    assert dgpath.load_model(tmp_path / "model").card.encoder == "uni2"


def test_sites_and_patients_reach_every_part_of_a_search(routing):
    seen = []

    class Watching(Classifier):
        def fit(self, X, y, sites=None, patients=None):  # noqa: N803
            seen.append((len(set(sites)), len(set(patients))))
            return super().fit(X, y, sites, patients)

    pipeline = make_pipeline(StandardScaler(), Watching())
    search = GridSearchCV(
        pipeline, {"watching__algo": ["recommended", "coral"]}, cv=SiteSplit(), scoring=site_auc_scorer
    )
    assert search.fit(X, Y, **METADATA).cv_results_["mean_test_score"].min() > 0.85
    assert seen == [(2, 40)] * 6 + [(3, 60)]


def test_a_list_of_bags_cross_validates_under_an_attention_model(routing):
    bags = [row + RNG.normal(size=(RNG.integers(2, 7), 12)) for row in X]
    model = Classifier("erm", "abmil", settings={"train.steps": 40, "train.width": 16, "train.lr": 0.01})
    scoring = {"auc": site_auc_scorer, "calls": "balanced_accuracy"}
    found = cross_validate(
        model, bags, Y, cv=SiteSplit(2), scoring=scoring, params=METADATA, return_estimator=True
    )
    assert found["test_auc"].min() > 0.8
    fitted = found["estimator"][0]
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).predict_proba(bags), fitted.predict_proba(bags)
    )


class Smoothed(dgpath.StepAlgorithm):
    name = "smoothed"

    smoothing: float = dgpath.option(0.1, "How far the labels are smoothed")

    def loss(self, batch):
        return cross_entropy(self.network(batch.inputs).logits, batch.labels, label_smoothing=self.smoothing)


class Median(dgpath.FeaturePooling):
    name = "median"

    def pool(self, features):
        return np.median(features, axis=0)


def test_plugin_classes_are_cloned_fitted_pickled_and_saved(tmp_path):
    bags = [np.stack([row, row, 50 * RNG.normal(size=12)]) for row in X]
    model = Classifier(Smoothed, Median, settings={"smoothed.smoothing": 0.2, "train.steps": 60})
    with registry().including():
        stored = pickle.dumps(fitted := clone(model).fit(bags, Y, **METADATA))
        fitted.save(tmp_path / "model")
    probabilities = pickle.loads(stored).predict_proba(bags)
    assert fitted.model_.card.algorithm["smoothing"] == 0.2
    assert roc_auc_score(Y, probabilities[:, 1]) > 0.9
    options = {"features": bags, "plugins": [Smoothed, Median], "report": False, "quiet": True}
    predicted = dgpath.predict(tmp_path / "model", pd.DataFrame(METADATA), tmp_path / "out", **options)
    np.testing.assert_allclose(predicted["p_10"], probabilities[:, 1], atol=1e-4)


def test_the_last_step_of_a_pipeline_is_saved_for_what_the_earlier_steps_give(tmp_path):
    pipeline = make_pipeline(StandardScaler(), Classifier()).set_output(transform="pandas").fit(5 * X + 9, Y)
    pipeline[-1].save(tmp_path / "model")
    options = {"feature_columns": "x*", "report": False, "quiet": True}
    predicted = dgpath.predict(tmp_path / "model", pipeline[:-1].transform(X), tmp_path / "out", **options)
    np.testing.assert_allclose(predicted["p_10"], pipeline.predict_proba(X)[:, 1], atol=1e-4)


def test_a_studys_settings_are_refused_and_numpys_integers_are_taken(tmp_path):
    with pytest.raises(dgpath.InputError, match=r"takes no study\.threshold"):
        Classifier(settings={"study.threshold": "sensitivity:0.9"}).fit(X, Y)
    Classifier(random_state=np.int64(1), ensemble=np.int64(1)).fit(X, Y).save(tmp_path)
    card = dgpath.load_model(tmp_path).card
    assert (card.seed, card.aggregator["name"]) == (1, "pooled")  # One vector has no covariance.


def test_a_model_is_not_saved_if_predict_would_read_its_columns_in_another_order(tmp_path):
    columns = pd.DataFrame(X).add_prefix("f").sort_index(axis="columns")
    with pytest.raises(InputError, match=r"columns f0, f1, f10.*as f0, f1, f2"):
        Classifier().fit(columns, Y).save(tmp_path / "model")


def test_a_threshold_moves_the_calls_and_not_the_probabilities():
    usual, eager = (
        Classifier(positive=10, threshold=each).fit(X, Y, **METADATA) for each in ("balanced", 0.02)
    )
    np.testing.assert_array_equal(usual.predict_proba(X), eager.predict_proba(X))
    np.testing.assert_array_equal(eager.predict(X) == 10, eager.predict_proba(X)[:, 1] >= 0.02)


def test_site_auc_of_equal_sites_is_the_mean_of_their_own():
    own = [roc_auc_score(Y[site == SITES], X[site == SITES, 0]) for site in ("east", "north")]
    shifted = X[:80, 0] + 5 * (SITES[:80] == "east")
    assert site_auc(Y[:80], 1 / (1 + np.exp(-shifted)), sites=SITES[:80]) == pytest.approx(np.mean(own))


def test_the_scorer_serves_other_estimators_and_never_scores_without_sites():
    with pytest.raises(InputError, match="enable_metadata_routing"):
        cross_validate(
            LogisticRegression(),
            X,
            Y,
            groups=SITES,
            cv=SiteSplit(),
            scoring=site_auc_scorer,
            error_score="raise",
        )
    three = np.where(np.arange(120) < 10, 5, Y)
    fitted = LogisticRegression().fit(X, three)
    assert site_auc_scorer(fitted, X[40:], three[40:], sites=SITES[40:]) > 0.85


@pytest.mark.parametrize("n_splits", [None, 2, 3])
def test_no_site_and_no_patient_is_on_both_sides(n_splits):
    rng = np.random.default_rng(1)
    sites, numbers = rng.integers(7, size=200), rng.integers(400, size=200)
    labels = np.where(sites == 6, 0, rng.integers(2, size=200))
    patients = [f"{number:0{rng.choice([1, 5])}}" for number in numbers]  # With and without leading zeros.
    splitter = SiteSplit(n_splits)
    folds = list(splitter.split(labels, labels, sites=sites, patients=patients))
    assert len(folds) == splitter.get_n_splits(labels, labels, sites=sites) == (n_splits or 6)
    assert sorted(np.concatenate([test for _, test in folds])) == list(np.flatnonzero(sites != 6))
    for train, test in folds:
        may_train = ~np.isin(sites, sites[test]) & ~np.isin(numbers, numbers[test])
        np.testing.assert_array_equal(train, np.flatnonzero(may_train))


@pytest.mark.parametrize(
    ("options", "metadata", "message"),
    [
        ({"algo": "corral"}, {}, "Did you mean 'coral'"),
        ({"algo": "erm,coral"}, {}, "one algorithm"),
        ({"algo": "masf"}, {}, "1 source site to train on but needs 2"),
        ({"algo": "erm+hed"}, {}, "needs pixels"),
        ({"positive": 3}, {}, "'3'"),
        ({}, {"sites": SITES[1:]}, "120 slides, but sites"),
        ({}, {"sites": [None, *SITES[1:]]}, "Row 0 has no site"),
    ],
)
def test_wrong_input_is_named(options, metadata, message):
    with pytest.raises(InputError, match=message):
        Classifier(**options).fit(X, Y, **metadata)


def test_the_example_goes_from_an_array_to_a_verdict(tmp_path, monkeypatch):
    example = Path(__file__).parents[2] / "examples/from_an_array.py"
    assert len(example.read_text().splitlines()) < 20
    run_study = dgpath.run_study
    quick = {"seeds": 1, "workers": 1, "report": False}
    monkeypatch.setattr(dgpath, "run_study", lambda *given, **flags: run_study(*given, **flags, **quick))
    monkeypatch.chdir(tmp_path)
    (comparison,) = runpy.run_path(str(example))["result"].comparisons
    assert comparison["algo"] == "recommended" and comparison["verdict"]
