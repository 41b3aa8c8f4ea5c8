"""What a validation paper takes from the report, against scikit-learn and plain counts."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, brier_score_loss, recall_score, roc_curve

import dgpath
from dgpath.evaluation.results import score_study
from dgpath.report import patients, wording
from dgpath.report.anonymous import anonymous
from dgpath.report.paper import write_paper
from dgpath.report.tripod import checklist
from study_files import fake_outcomes, fake_study, from_elsewhere


@pytest.fixture(scope="module")
def table():
    """The rarer class sorts first, where taking the last class as positive would be wrong."""
    random = np.random.default_rng(0)
    is_positive = random.random(300) < 0.25
    chance = 1 / (1 + np.exp(1.6 - 1.5 * is_positive - random.normal(size=300)))
    return pd.DataFrame(
        {"id": range(300), "patient": range(300), "site": np.repeat(["north", "south", "east"], 100)}
        | {"label": np.where(is_positive, "MSI", "MSS"), "p_MSI": chance, "p_MSS": 1 - chance}
        | {"age": random.integers(30, 90, 300), "sex": random.choice(["f", "m", ""], 300)}
    )


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    return dgpath.score(
        {"model": table}, tmp_path_factory.mktemp("scored"), threshold="0.3", quiet=True
    ).folder


def test_the_tables_and_the_text_give_the_positive_classs_scores(folder, table):
    truth, called = table["label"] == "MSI", table["p_MSI"] >= 0.3
    expected = {
        "sensitivity": recall_score(truth, called),
        "specificity": recall_score(~truth, ~called),
        "auprc": average_precision_score(truth, table["p_MSI"]),
        "brier": brier_score_loss(truth, table["p_MSI"]),
        "observed_to_expected": truth.sum() / table["p_MSI"].sum(),
    }
    numbers = (
        pd.read_csv(folder / "tables" / "performance.csv").set_index(["over", "site", "metric"]).sort_index()
    )
    pooled = numbers.loc["pooled"].droplevel("site").loc[list(expected)]
    assert pooled["value"].to_dict() == pytest.approx(expected)
    assert ((pooled["low"] < pooled["value"]) & (pooled["value"] < pooled["high"])).all()
    east = table["site"] == "east"
    assert numbers.loc["site", "east", "sensitivity"]["value"] == pytest.approx(called[truth & east].mean())
    text = (folder / "tables" / "paper.md").read_text("utf-8")
    assert f"sensitivity was {expected['sensitivity']:.1%} (95% CI" in text
    assert "The positive class was MSI." in text and "a probability of 0.3" in text
    assert f"Finding MSI ({truth.sum()} of 300" in (folder / "report.html").read_text("utf-8")


def test_the_curves_are_of_the_positive_class_and_name_it(folder, table):
    truth, figures = table["label"] == "MSI", folder / "figures"
    for name in ("roc", "roc-by-site", "calibration", "decision-curve", "by-site"):
        assert "MSI" in (figures / f"{name}.svg").read_text("utf-8")
    for name, panel, rows in (("roc", "MSI vs MSS", table), ("roc-by-site", "east", table[200:])):
        drawn = pd.read_csv(figures / f"{name}.csv").set_index("panel").loc[panel]
        false, true, _ = roc_curve(rows["label"] == "MSI", rows["p_MSI"])
        tops = drawn.groupby(drawn["false_positive_rate"].round(6))["true_positive_rate"].max()
        np.testing.assert_allclose(
            tops[false.round(6)], pd.Series(true).groupby(false).transform("max"), atol=1e-6
        )
    marks = pd.read_csv(figures / "calibration.csv").query("kind == 'group'")
    np.testing.assert_allclose(
        marks["observed"], truth.groupby(pd.qcut(table["p_MSI"], 5), observed=True).mean()
    )
    at_a_fifth = pd.read_csv(figures / "decision-curve.csv").set_index("threshold").loc[0.2, "net_benefit"]
    called = table["p_MSI"] >= 0.2
    assert at_a_fifth == pytest.approx((called & truth).mean() - (called & ~truth).mean() / 4, abs=1e-6)


def test_the_table_of_patients_counts_each_site(folder, table):
    shown = pd.read_csv(folder / "tables" / "patients.csv").set_index("Site")
    for site, own in (*table.groupby("site"), ("All sites", table)):
        women, known = (own["sex"] == "f").sum(), (own["sex"] != "").sum()
        assert shown.loc[site, "Sex: f"] == f"{women} ({women / known:.0%})"
        assert shown.loc[site, "Sex missing"] == len(own) - known
        assert shown.loc[site, "Age"].startswith(f"{own['age'].median():g} (")


def test_a_site_of_a_few_patients_is_not_described(table):
    rows = table[:60].assign(site=["large"] * 58 + ["tiny"] * 2)
    large, tiny = patients.by_site(dgpath.score({"model": rows}, quiet=True).results).rows
    assert set(tiny[4:]) == {"–"} and "–" not in large


def test_the_flow_accounts_for_every_patient():
    results, predictions, source = fake_study({}, seeds=1)
    results["holdouts"].remove("west")
    results["runs"] = [run for run in results["runs"] if run["holdout"] != "west"]
    results["cohort"]["patients"] = dict.fromkeys(results["cohort"]["sites"], 30)
    results["left_out"] = [{"reason": "no label", "rows": 9, "patients": 7}]
    results = score_study(results, predictions[predictions["holdout"] != "west"], source[:0])
    assert patients.flow(results).rows == [
        ["In the table", "127 patients"],
        ["Left out", "9 rows (no label; all those of 7 patients)"],
        ["Included", "120 slides of 120 patients at 4 sites"],
        ["Left out", "30 slides at 1 site (used for training only)"],
        ["Scored", "90 slides of 90 patients at 3 sites (clear: 30, papillary: 30, chromophobe: 30)"],
    ]


def methods(results):
    return " ".join(write_paper(anonymous(results)).methods)


def test_the_methods_state_only_what_the_results_record():
    study = fake_study(sites=("a", "b"), seeds=2)
    results = score_study(*study)
    assert "2 random seeds" in methods(results) and "dgpath 1.0.0 and torch 2.11.0" in methods(results)
    assert not re.search("calibrated|positive class|search|ensemble|new site", methods(results))
    assert not re.search("train|held out|seed", methods(score_study(*from_elsewhere(study))))
    results["config"] |= {"threshold": "balanced", "search": 5}
    results["plugins"] = [
        {"kind": "algorithm", "name": "mine", "doc": "Mine, as in ~/a.py.\n\nhttps://x.org/a/b."}
    ]
    assert "calibrated on the source sites" in methods(results) and "search of 5 trials" in methods(results)
    assert "The algorithm mine is described as “Mine, as in …” [1]." in methods(results)
    assert write_paper(anonymous(results)).references == ["mine: https://x.org/a/b"]


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_other_outcomes_have_their_paragraphs(task):
    paper = write_paper(anonymous(score_study(*fake_outcomes(task, signal=1, seeds=1))))
    text = " ".join(paper.methods + paper.results)
    assert "For erm, within sites, the" in text and not re.search(r"\b(None|nan|AUC|sensitivity)\b", text)


def test_the_checklist_has_every_item_and_claims_only_what_the_report_holds():
    study = fake_study(sites=("a", "b"), seeds=1, patients=6)
    trained, imported = (
        {row[0]: row[2] for row in checklist(score_study(*each)).rows}
        for each in (study, from_elsewhere(study))
    )
    assert len(trained) == 52 and {int(item.rstrip("abcdefg")) for item in trained} == set(range(1, 28))
    assert [trained[item] for item in ("12a", "17", "22", "23b")] == ["Report", "Author", "Author", "Report"]
    assert imported["12a"] == imported["12c"] == "Author"


@pytest.mark.parametrize(("gain", "says"), [(2.0, "add to"), (0.0, "are not shown to add to")])
def test_the_headline_says_whether_images_add_to_covariates(gain, says):
    results, *tables = fake_study({"covariates": 0.0, "erm+covariates": gain}, covariates=["age", "sex"])
    results["arms"][2]["baselines"] = ["covariates"]
    assert wording.headline(score_study(results, *tables)) == f"The images {says} age and sex."
