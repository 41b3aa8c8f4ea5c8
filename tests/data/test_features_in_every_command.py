"""`--features` and `--feature-columns` from a suite to an adapted model, on synthetic features."""

import json

import numpy as np
import pandas as pd
import pytest

import dgpath
from dgpath.sklearn import Classifier

LABELS = np.resize(["normal", "tumour"], 90)
X = (np.random.default_rng(0).normal(size=(90, 12)) + (LABELS == "tumour")[:, None]).astype("f4")
TABLE = pd.DataFrame(
    {"slide": [f"s{at}" for at in range(90)], "label": LABELS, "site": np.repeat([*"ABC"], 30)}
)
GIVEN = {
    "file": ["slides.csv", "--features", "all.npz"],
    "columns": ["wide.csv", "--feature-columns", "feat_*"],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("slides.csv", index=False)
    TABLE.join(pd.DataFrame(X).add_prefix("feat_")).to_csv("wide.csv", index=False)
    np.savez("all.npz", features=X[::-1], ids=TABLE["slide"].tolist()[::-1])


@pytest.mark.parametrize("way", GIVEN)
def test_inspect_explain_and_adapt(cli, way):
    def run(*arguments):
        done = cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert json.loads(run("inspect", *GIVEN[way], "--json"))["counts"]["C"] == {"normal": 15, "tumour": 15}
    fitted = Classifier("erm").fit(X[:60], LABELS[:60], sites=TABLE["site"][:60])
    fitted.save("model")
    new_site = [*GIVEN[way], "--where", "site=C"]
    run("explain", "model", *new_site, "--out", "explained")
    tiles = pd.read_csv("explained/tiles.csv")
    assert tiles["id"].tolist() == TABLE["slide"][60:].tolist()
    assert (
        tiles.filter(like="tumour").iloc[:, 0].rank() == pd.Series(fitted.predict_proba(X[60:])[:, 1]).rank()
    ).all()

    run("check-site", "model", *new_site, "--out", "check")
    chosen = pd.read_csv("check/to_label.csv")
    chosen["label"] = chosen["slide"].map(TABLE.set_index("slide")["label"])
    chosen.to_csv("check/to_label.csv", index=False)
    run("adapt", "model", "check/to_label.csv", "--out", "first")
    run("adapt", "model", "check/to_label.csv", "--features", "all.npz", "--out", "second")
    run("adapt", "model", *GIVEN[way], "--where", f"slide={','.join(chosen['slide'])}", "--out", "third")
    first, *others = (dgpath.load_model(name).predict(X) for name in ("first", "second", "third"))
    np.testing.assert_allclose(others, [first, first], atol=1e-3)


def test_a_model_of_columns_takes_only_those_columns():
    table = TABLE.join(pd.DataFrame(X).add_prefix("uni_")).join(pd.DataFrame(-X).add_prefix("conch_"))
    quick = {"holdout": "C", "seeds": 1, "workers": 1, "report": False, "quiet": True}
    dgpath.run_study(table, "erm", feature_columns="uni_*", final=True, out="study", **quick)
    Classifier("erm").fit(table.filter(like="uni_"), LABELS).save("fitted")
    for model in ("study/final/erm", "fitted"):
        with pytest.raises(
            dgpath.InputError, match=r"trained on the columns uni_0.*not among these: conch_0"
        ):
            dgpath.predict(model, table, feature_columns="conch_*", out="refused", quiet=True)
    unlabelled, model = table.drop(columns="label"), "study/final/erm"
    dgpath.predict(model, unlabelled.rename(columns=str.upper), feature_columns="uni_*", out="a", quiet=True)
    dgpath.predict(model, unlabelled[["slide"]], features=X, out="b", quiet=True)
    np.testing.assert_allclose(
        *(pd.read_csv(f"{out}/predictions.csv")["p_tumour"] for out in "ab"), atol=1e-5
    )


@pytest.mark.parametrize("labels", [LABELS, (LABELS == "tumour").astype(int)])
def test_rows_are_not_matched_by_position_where_the_files_labels_show_another_order(labels):
    order = np.random.default_rng(0).permutation(len(X))
    np.savez("in_order.npz", features=X, labels=labels)
    np.savez("shuffled.npz", features=X[order], labels=labels[order])
    assert len(dgpath.load_cohort("slides.csv", features="in_order.npz").items) == len(X)
    with pytest.raises(dgpath.InputError, match=r"labels of slides\.csv in another order"):
        dgpath.load_cohort("slides.csv", features="shuffled.npz")


def test_a_suites_tasks_each_have_their_own(tmp_path, monkeypatch):
    (tmp_path / "suite.toml").write_text(
        '[tasks.file]\ndata = "slides.csv"\ntable.features = "all.npz"\n'
        '[tasks.columns]\ndata = "wide.csv"\ntable.feature_columns = "feat_*"\n'
    )
    monkeypatch.chdir(tmp_path.parent)
    quick = {"holdout": "C", "seeds": 1, "workers": 1, "report": False, "quiet": True}
    dgpath.run_suite(tmp_path, "erm", out=tmp_path / "out", **quick)
    one, other = (pd.read_csv(tmp_path / "out" / task / "predictions.csv") for task in GIVEN)
    np.testing.assert_allclose(one["p_tumour"], other["p_tumour"], atol=1e-4)
