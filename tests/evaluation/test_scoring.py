import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from dgpath.evaluation.scoring import score_study
from study_files import fake_study


def scored(*study):
    return json.loads(json.dumps(score_study(*study), allow_nan=False))


@pytest.mark.parametrize(
    ("metric", "reference"), [("balanced_accuracy", balanced_accuracy_score), ("accuracy", accuracy_score)]
)
def test_summary_gap_and_difference_follow_from_the_predictions(metric, reference):
    results, predictions, source = fake_study({"masf": 1.0}, patients=20, patches=2, seeds=2, metric=metric)
    found = scored(results, predictions, source)
    held_out, seen = (
        table.groupby(["algo", "holdout", "seed"])
        .apply(lambda rows: reference(rows["label"], rows["predicted"]))
        .groupby(["algo", "holdout"])
        .mean()
        for table in (predictions, source)
    )
    summary, (comparison,) = found["summary"]["masf"], found["comparisons"]
    assert summary["mean"][metric] == pytest.approx(held_out["masf"].mean())
    assert summary["worst"][metric] == pytest.approx(held_out["masf"].min())
    assert summary["worst_site"] == held_out["masf"].idxmin()
    assert summary["gap"] == pytest.approx((seen - held_out)["masf"].mean())
    assert comparison["by_site"] == pytest.approx((held_out["masf"] - held_out["erm"]).to_dict())
    assert comparison["delta"] == pytest.approx(np.mean(list(comparison["by_site"].values())))


def test_verdicts_against_each_baseline():
    found = scored(*fake_study({"bad": -1.5, "erm+hed": 1.5, "masf+hed": 1.5}, patients=90))["comparisons"]
    assert [(one["algo"], one["baseline"], one["verdict"], one["corrected_for"]) for one in found] == [
        ("bad", "erm", "worse", 4),
        ("erm+hed", "erm", "better", 4),
        ("masf+hed", "erm", "better", 4),
        ("masf+hed", "erm+hed", "indistinguishable", 4),
    ]


def test_row_order_and_column_types_do_not_matter():
    results, predictions, source = fake_study(patches=3)
    text = dict.fromkeys(["algo", "holdout", "patient", "slide", "label", "predicted"], "category")
    shuffled = predictions.sample(frac=1, random_state=0).astype(text)
    assert (
        scored(results, shuffled, source)["comparisons"]
        == scored(results, predictions, source)["comparisons"]
    )


def test_only_paired_runs_are_compared():
    failed = [("masf", 0, "north"), *(("masf", seed, "east") for seed in range(3))]
    results, predictions, source = fake_study(failed=failed)
    found = scored(results, predictions, source)
    north = {(run["algo"], run["seed"]): run["metrics"] for run in found["runs"] if run["holdout"] == "north"}
    paired = [north["masf", seed]["accuracy"] - north["erm", seed]["accuracy"] for seed in (1, 2)]
    (comparison,) = found["comparisons"]
    assert comparison["by_site"]["north"] == pytest.approx(np.mean(paired))
    assert list(comparison["by_site"]) == ["north", "south", "west"]
    assert "left out (4)" in comparison["notes"][-1]
    assert found["summary"]["masf"]["mean"]["accuracy"] is None  # Not the mean of the easier sites.


def test_slides_stand_in_for_patients_and_sites_for_slides():
    results, predictions, source = fake_study(patches=3)
    by_patient, by_slide, by_site = (
        scored(results, predictions.assign(**blank), source)["comparisons"][0]
        for blank in ({}, {"patient": ""}, {"patient": "", "slide": ""})
    )
    assert by_slide == by_patient
    assert (by_site["basis"], by_site["these_sites"]) == ("new_site", None)
    assert by_site["low"] == by_site["new_site"]["low"]


def test_rare_classes_are_left_out_of_the_score():
    results, predictions, source = fake_study(patients=10, min_class_count=4)  # 4, 3 and 3 slides.
    found = scored(results, predictions, source)
    clear = predictions[predictions["label"] == "clear"]
    recall = (clear["predicted"] == "clear").groupby(clear["algo"]).mean()
    assert found["summary"]["erm"]["mean"]["balanced_accuracy"] == pytest.approx(recall["erm"])
    assert found["comparisons"][0]["delta"] == pytest.approx(recall["masf"] - recall["erm"])


def test_nothing_to_score_gives_nulls():
    results, predictions, _ = fake_study(min_class_count=99)
    found = scored(results, predictions, pd.DataFrame())
    assert found["runs"][0]["gap"] is found["runs"][0]["metrics"]["accuracy"] is None
    assert found["comparisons"][0]["delta"] is found["comparisons"][0]["low"] is None
