"""`dgpath score`, on synthetic predictions laid out as CLAM, STAMP and Slideflow write theirs."""

import numpy as np
import pandas as pd
import pytest

from dgpath import InputError
from scored_tables import SCORES, changed, numbers, saved, score
from study_files import CLASSES


def as_clam(table):
    numbered = {
        "Y": table["label"].map(CLASSES.index) * 1.0,
        "Y_hat": table[SCORES].to_numpy().argmax(1) * 1.0,
    }
    return pd.DataFrame(
        {"slide_id": table["id"]} | numbered | {f"p_{at}": table[name] for at, name in enumerate(SCORES)}
    )


def as_stamp(table):
    columns = {
        "PATIENT": table["patient"],
        "sub_type": table["label"],
        "pred": table[SCORES].idxmax(axis=1).str[2:],
    }
    return pd.DataFrame(
        columns | {f"sub_type_{name}": table[f"p_{name}"] for name in CLASSES} | {"loss": 0.5}
    )


def as_slideflow(table, outcome="kind-"):
    scores = {f"{outcome}y_pred{at}": table[name] for at, name in enumerate(SCORES)}
    return pd.DataFrame(
        {"slide": table["id"]} | scores | {f"{outcome}y_true": table["label"].map(CLASSES.index)}
    )


@pytest.fixture
def manifest(arms, tmp_path):
    table = arms["erm"].assign(path="features/" + arms["erm"]["id"] + ".h5", age=np.arange(24) + 50)
    return saved(table[["path", "label", "site", "patient", "age"]], tmp_path / "manifest.csv")


@pytest.mark.parametrize("layout", [as_clam, as_stamp, as_slideflow, lambda table: as_slideflow(table, "")])
def test_other_tools_tables_take_their_sites_from_a_manifest(layout, arms, expected, manifest, tmp_path):
    paths = [
        saved(layout(table), tmp_path / arm / "preds.csv", index=layout is as_slideflow)
        for arm, table in arms.items()
    ]
    found = score(paths, manifest=manifest, by="age:60")
    assert numbers(found.comparisons) == pytest.approx(numbers(expected["comparisons"]))
    assert (list(found.summary), found.results["cohort"]["classes"]) == (
        ["erm/preds", "new/preds"],
        list(CLASSES),
    )
    assert [group["samples"] for group in found.results["subgroups"][0]["groups"]] == [10, 14]
    found = score(paths)
    assert found.results["holdouts"] == ["all"] and "scored as one site" in found.warnings[0]


def test_an_empty_site_column_as_predict_writes_it_is_filled_from_a_manifest(arms, expected, manifest):
    tables = {arm: table.assign(site="") for arm, table in arms.items()}
    found = score(tables, manifest=manifest)
    assert numbers(found.comparisons) == pytest.approx(numbers(expected["comparisons"]))


def test_slideflows_parquet_is_read(arms, expected, manifest, tmp_path):
    pytest.importorskip("pyarrow")
    as_slideflow(arms["erm"]).to_parquet(path := tmp_path / "erm.parquet.gzip", compression="gzip")
    assert score(path, manifest=manifest).summary["erm"]["mean"] == pytest.approx(
        expected["summary"]["erm"]["mean"]
    )


def test_slideflows_tiles_keep_their_slides_together(arms, expected, manifest):
    tiles = {
        arm: pd.concat(as_slideflow(table).assign(loc_x=x, loc_y=0) for x in (0, 256))
        for arm, table in arms.items()
    }
    found = score(tiles, manifest=manifest)
    assert numbers(found.comparisons) == pytest.approx(numbers(expected["comparisons"]))
    assert found.results["cohort"]["labels"] == "patch"


def test_a_clinical_table_is_joined_through_the_manifest(arms, expected, tmp_path):
    slides = saved(
        arms["erm"][["id", "patient"]].set_axis(["slide_id", "case_id"], axis=1), tmp_path / "slides.csv"
    )
    clinical = arms["erm"][["patient", "site"]].set_axis(["PATIENT", "Lab"], axis=1)
    tables = {arm: as_clam(table) for arm, table in arms.items()}
    found = score(tables, manifest=slides, clinical=saved(clinical, tmp_path / "all.csv"), site_column="lab")
    assert numbers(found.comparisons) == pytest.approx(numbers(expected["comparisons"]))
    with pytest.raises(InputError, match=r"No site was found for 1 id .*\(north-0\)"):
        score(tables, manifest=slides, clinical=saved(clinical[1:], tmp_path / "most.csv"), site_column="lab")


def test_one_arm_lends_its_sites_patients_and_class_names_to_another(arms, expected):
    found = score(
        {"erm": arms["erm"].assign(id="features/" + arms["erm"]["id"] + ".h5"), "new": as_clam(arms["new"])}
    )
    assert numbers(found.comparisons) == pytest.approx(numbers(expected["comparisons"]))


def test_a_folder_of_folds_is_one_arm(arms, expected, manifest, tmp_path):
    for fold in range(2):
        saved(as_stamp(arms["erm"])[fold::2], tmp_path / "stamp" / f"split-{fold}" / "patient-preds.csv")
        saved(as_clam(arms["erm"])[fold:], tmp_path / "clam" / f"fold_{fold}.csv")
    found = score(tmp_path / "stamp", manifest=manifest)
    assert found.summary["stamp"]["mean"] == pytest.approx(expected["summary"]["erm"]["mean"])
    found = score(tmp_path / "clam", manifest=manifest)
    assert found.results["config"]["seeds"] == 2 and "share test rows" in found.warnings[0]


def test_folds_that_each_lack_a_site_are_still_pooled(arms, manifest, tmp_path):
    folds = [slice(0, 12), slice(0, 9), slice(12, 24)]
    for arm, table in arms.items():
        for fold, rows in enumerate(folds):
            saved(as_clam(table)[rows], tmp_path / arm / f"fold_{fold}.csv")
    found = score([tmp_path / "erm", tmp_path / "new"], manifest=manifest, by="age:55")
    right = arms["erm"]["label"] == arms["erm"][SCORES].idxmax(axis=1).str[2:]
    assert found.summary["erm"]["pooled"]["accuracy"] == pytest.approx(
        np.mean([right[rows].mean() for rows in folds])
    )
    assert all(
        group["comparisons"][0]["low"] is not None for group in found.results["subgroups"][0]["groups"]
    )


def test_stamps_patients_without_a_label_are_counted(arms, manifest):
    found = score(changed(as_stamp(arms["erm"]), "sub_type", None), manifest=manifest)
    assert "Left out 1 row" in found.warnings[0] and "north-p3" in found.warnings[0]


def test_one_of_several_outcomes_is_chosen_by_name(arms, expected, manifest):
    stamp = (
        as_stamp(arms["erm"])
        .rename(columns={"pred": "pred_sub_type"})
        .assign(sub="a", pred_sub="a", sub_a=1, sub_b=0)
    )
    slideflow = as_slideflow(arms["erm"], "sub_type-").assign(**{"age-y_true": 50, "age-y_pred": 60})
    for table in (stamp, slideflow):
        with pytest.raises(InputError, match="--label-column"):
            score(table, manifest=manifest)
        found = score(table, manifest=manifest, label_column="sub_type")
        assert found.summary["model"]["mean"] == pytest.approx(expected["summary"]["erm"]["mean"])
    assert score(stamp, manifest=manifest, label_column="sub").results["cohort"]["classes"] == ["a", "b"]


@pytest.mark.parametrize(
    ("columns", "metric", "value"),
    [
        (
            {
                "PATIENT": "id",
                "pred_score": "falling",
                "months": "rising",
                "status": "one",
                "cut_off=0.3": "none",
            },
            "concordance",
            1,
        ),
        (
            {"patient": "id", "time-y_pred": "rising", "event-y_true": "one", "time-y_true": "rising"},
            "concordance",
            1,
        ),
        ({"PATIENT": "id", "age": "rising", "pred": "falling", "loss": "one"}, "mae", 13),
        ({"patient": "id", "age-y_pred": "falling", "age-y_true": "rising"}, "mae", 13),
        ({"patient": "id", "y_true0": "rising", "y_pred0": "falling"}, "mae", 13),
    ],
)
def test_other_tools_outcomes(columns, metric, value, arms, manifest):
    rising = np.arange(24) % 12 + 1
    values = {"id": arms["erm"]["patient"], "rising": rising, "falling": -rising, "one": 1, "none": None}
    table = pd.DataFrame({title: values[name] for title, name in columns.items()})
    assert score(table, manifest=manifest).summary["model"]["mean"][metric] == value


def test_a_markers_sign_chooses_the_truth(tmp_path, arms):
    rows = arms["erm"].rename(columns={"label": "ER-"})
    rows.insert(0, "ER+", rows["ER-"].to_numpy()[::-1])
    found = score(saved(rows, tmp_path / "erm.csv"), label_column="er-")
    assert found.summary["erm"]["mean"] == score({"erm": arms["erm"]}).summary["erm"]["mean"]


@pytest.mark.parametrize("role", ["site", "patient", "label"])
@pytest.mark.parametrize("layout", [as_clam, as_stamp, as_slideflow])
def test_no_column_stands_in_for_a_misspelt_one(role, layout, arms, manifest):
    with pytest.raises(InputError, match=f"--{role}-column"):
        score(layout(arms["erm"]), manifest=manifest, **{f"{role}_column": "donnor"})


def test_a_fixed_model_meets_overlapping_folds_on_each_folds_rows(arms, manifest, tmp_path):
    folds = [np.arange(24) % 4 != fold for fold in range(4)]  # No slide is in all of them.
    for fold, rows in enumerate(folds):
        saved(as_clam(arms["erm"])[rows], tmp_path / "clam" / f"fold_{fold}.csv")
    tables = {"erm": tmp_path / "clam", "new": arms["new"]}
    found = score(tables, tmp_path / "out", manifest=manifest, metric="accuracy")
    right = {arm: rows["label"] == rows[SCORES].idxmax(axis=1).str[2:] for arm, rows in arms.items()}
    assert found.comparisons[0]["delta"] == pytest.approx(right["new"].mean() - right["erm"].mean())
    assert numbers(score(tmp_path / "out").comparisons) == pytest.approx(numbers(found.comparisons))
