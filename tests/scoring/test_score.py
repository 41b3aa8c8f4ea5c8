"""`dgpath score`, on synthetic predictions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from dgpath import InputError
from dgpath.report import wording
from scored_tables import SCORES, changed, numbers, saved, score
from study_files import fake_study, write_study

V1 = Path(__file__).parents[1] / "formats" / "v1" / "study"


def test_a_study_and_a_copy_of_its_table_give_the_studys_own_numbers(tmp_path):
    study = fake_study(
        {"erm+hed": 0.5, "masf+hed": 1}, patients=9, patches=2, seeds=2, failed=[("masf+hed", 0, "east")]
    )
    (tmp_path / "study").mkdir()
    stored = write_study(tmp_path / "study", study, samples=False)
    copy = shutil.copy(tmp_path / "study" / "predictions.csv", tmp_path / "copy.csv")
    for given in (tmp_path / "study", tmp_path / "study" / "predictions.csv", copy, tmp_path / "out0"):
        found = score(given, tmp_path / f"out{len(list(tmp_path.glob('out*')))}")
        assert numbers(found.comparisons) == pytest.approx(numbers(stored["comparisons"]))
        assert found.summary["erm"]["low"] == pytest.approx(stored["summary"]["erm"]["low"])
    assert score(tmp_path / "study").summary["erm"]["gap"] == pytest.approx(stored["summary"]["erm"]["gap"])


def test_studies_of_format_1_keep_their_numbers_and_can_be_compared(tmp_path):
    stored = json.loads((V1 / "results.json").read_text(encoding="utf-8"))
    assert numbers(score(V1).comparisons) == pytest.approx(numbers(stored["comparisons"]))
    found = score([V1, shutil.copytree(V1, tmp_path / "other")])
    assert [(each["algo"], each["baseline"]) for each in found.comparisons] == [
        ("study/masf", "study/erm"),
        ("other/erm", "study/erm"),
        ("other/masf", "study/erm"),
        ("other/masf", "other/erm"),
    ]
    assert all(each["provisional"] for each in found.comparisons)


@pytest.mark.parametrize("name", ["predictions.csv", "source_predictions.csv"])
@pytest.mark.parametrize(
    "cut", [lambda text: text[:-4], lambda text: text[: text.rindex("masf")], lambda text: ""]
)
def test_a_cut_table_of_format_1_is_never_scored(name, cut, tmp_path):
    study = shutil.copytree(V1, tmp_path / "study")
    (study / name).write_text(cut((study / name).read_text()))
    with pytest.raises(InputError, match=f"{name} was cut short"):
        score(study / "predictions.csv")


def test_a_table_that_differs_from_its_checksum_is_never_scored(arms, tmp_path):
    path = score(arms, tmp_path / "out").folder / "predictions.csv"
    path.write_text(path.read_text().replace("north-1,", "north-99,"))
    with pytest.raises(InputError, match="cut short or changed"):
        score(path)


def test_the_command_names_arms_by_their_files_and_imports_nothing_heavy(arms, expected, tmp_path):
    paths = [saved(arms["new"][::-1], tmp_path / "new.csv"), saved(arms["erm"], tmp_path / "old.csv")]
    flags = ["--baseline", "old", "--out", tmp_path, "--no-report"]
    command = ["-X", "importtime", "-m", "dgpath", "score", *paths, *flags]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pandas" in imported and not imported & {"torch", "sklearn", "matplotlib", "scipy.stats"}
    found = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))["comparisons"]
    assert numbers(found) == pytest.approx(numbers(expected["comparisons"]))
    assert (found[0]["algo"], found[0]["fixed"], found[0]["provisional"]) == ("new", True, False)


def test_a_spreadsheets_table_gives_the_same_result(arms, expected, tmp_path):
    table = pd.concat(arms, names=["Algo"]).reset_index(0).rename(columns={"site": "Hospital", "id": "ID"})
    path = saved(
        table.assign(label=table["label"].str.upper()),
        tmp_path / "a.csv",
        sep=";",
        decimal=",",
        index=True,
        index_label="",
    )
    path.write_text("\ufeffOur predictions\n\n" + path.read_text(), encoding="utf-8")
    assert numbers(score(path).comparisons) == pytest.approx(numbers(expected["comparisons"]))


def test_rows_that_one_arm_lacks_are_counted_and_named(arms):
    found = score({"erm": arms["erm"], "new": arms["new"].drop([1, 13])})
    assert "'new' lacks 2 rows" in found.warnings[0] and "north-1, south-1" in found.warnings[0]
    assert "north-1" not in str(found.results["cohort"]["shareable_warnings"])
    rest = score({arm: table.drop([1, 13]) for arm, table in arms.items()})
    assert (found.comparisons, found.summary) == (rest.comparisons, rest.summary)
    assert (
        "'new' lacks all 12 rows of south" in score({"erm": arms["erm"], "new": arms["new"][:12]}).warnings[0]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda table: changed(table, "id", "north-0"),
            r"duplicate ids: 'north-0' \(the first in rows 2, 5\)",
        ),
        (lambda table: changed(table, "label", "papillary"), r"label differs for 1 id \(north-3\)"),
        (lambda table: changed(table, "label", "sarcoma"), "Row 5 .* 'sarcoma', a class that has no column"),
        (lambda table: changed(table, "patient", "someone"), "patient differs"),
        (
            lambda table: table.rename(columns={"label": "target"}).assign(**{"class": "clear"}),
            "could be 'target' or 'class'",
        ),
        (lambda table: changed(table, "p_clear", -2.3), "Row 5 .* not a probability"),
        (lambda table: changed(table, "p_clear", "high"), "Row 5 has p_clear 'high', which is not a number"),
        (lambda table: changed(table, "p_clear", "inf"), "not a number"),
        (lambda table: table.assign(p_clear=table["p_clear"] / 2), "sum to .* not 1"),
        *(
            (lambda table, name=name: changed(table, name, ""), f"empty '{name}' in row 5")
            for name in ("id", "site", "label", "p_clear")
        ),
        (lambda table: changed(table, "p_clear", "NaN"), "empty 'p_clear' in row 5"),
        (lambda table: table.assign(seed="best"), "seed 'best'"),
        (lambda table: table.assign(id=table["id"] + "x"), "no id in common"),
        (lambda table: table.drop(columns=SCORES), "has no predictions"),
        (lambda table: table.drop(columns=SCORES).assign(predicted="clear"), "no probabilities"),
        (lambda table: table.drop(columns=SCORES[1:]), "only p_clear"),
        (lambda table: table.drop(columns="label"), "no label column"),
        (lambda table: table[:0], "no rows"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(change, message, arms, tmp_path):
    paths = [saved(arms["erm"], tmp_path / "erm.csv"), saved(change(arms["new"]), tmp_path / "new.csv")]
    with pytest.raises(InputError, match=message):
        score(paths, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "nwe"}, "Did you mean 'new'"),
        ({"metric": "mae"}, "does not go with classification"),
        ({"by": "sex"}, "Unknown column 'sex'"),
        ({"by": "patient:old"}, "must be a number"),
        ({"by": "patient"}, "would name people"),
        ({"by": "patient:3"}, "needs numbers"),
        ({"site_column": "lab"}, "--site-column, .*Unknown column 'lab'"),
        ({"patient_column": "person"}, "--patient-column, .*Unknown column 'person'"),
    ],
)
def test_a_wrong_flag_is_named(options, message, arms):
    with pytest.raises(InputError, match=message):
        score(arms, **options)


def test_an_id_is_in_one_subgroup_in_every_arm(arms):
    erm, new = arms["erm"].assign(sex="F"), arms["new"].assign(sex="f")
    assert score({"erm": erm, "new": new}, by="sex").results["subgroups"][0]["groups"][0]["samples"] == 24
    with pytest.raises(InputError, match=r"The sex differs for 1 id \(north-3\)"):
        score({"erm": erm, "new": changed(new, "sex", "M")}, by="sex")


@pytest.mark.parametrize("others", [{"pred": 0, "loss": 0.5}, {"y_pred": 0}, {"y_true": 0, "y_pred": 0}])
def test_a_table_with_probabilities_is_not_taken_for_another_tools(others, arms, expected):
    assert score(arms["erm"].assign(**others)).summary["model"] == expected["summary"]["erm"]


def test_a_study_of_another_task_is_refused():
    with pytest.raises(InputError, match="not of survival"):
        score(V1, task="survival")


def test_no_input_or_earlier_result_is_overwritten(arms, tmp_path):
    with pytest.raises(InputError, match="would replace the input"):
        score(saved(arms["erm"], tmp_path / "own" / "predictions.csv"), tmp_path / "own")
    with pytest.raises(InputError, match="would replace the input"):
        score(shutil.copytree(V1, tmp_path / "study"), tmp_path / "study")
    score(arms, tmp_path / "study")
    (kept,) = tmp_path.glob("study/history/*/results.json")
    assert kept.read_bytes() == (V1 / "results.json").read_bytes()
    first = (score(arms, tmp_path / "out").folder / "results.json").read_bytes()
    score(arms, tmp_path / "out", metric="auc")
    assert [path.read_bytes() for path in tmp_path.glob("out/history/*/results.json")] == [first]


def test_arms_in_a_table_are_paired_as_a_study_pairs_them(arms):
    expected = {
        "erm": [],
        "coral+hed": ["erm"],
        "erm+abmil": ["erm"],
        "erm+hed+abmil": ["erm+abmil"],
        "coral+abmil": ["erm+abmil"],
        "covariates": ["erm"],
        "erm+covariates": ["covariates"],
        "coral+hed+abmil": ["erm+abmil", "erm+hed+abmil"],
    }
    found = score(dict.fromkeys(expected, arms["erm"][:6])).results["arms"]
    assert {arm["name"]: arm["baselines"] for arm in found} == expected


def test_seeds_with_other_numbers_are_paired_in_order():
    _, predictions, _ = fake_study(seeds=2, patients=9)
    moved = score(predictions.assign(seed=predictions["seed"] + 42 * (predictions["algo"] == "masf")))
    assert moved.comparisons == score(predictions).comparisons and "paired in order" in moved.warnings[0]


def test_a_fixed_model_adds_no_seed_and_is_named_as_fixed():
    _, predictions, _ = fake_study(seeds=2, patients=12)
    trained = predictions[predictions["algo"] == "erm"].assign(seed=lambda rows: rows["seed"] + 1)
    fixed = predictions.query("algo == 'masf' and seed == 0").drop(columns="seed")
    found = score([trained, fixed])
    assert wording.over_seeds(found.results) == "mean of 2 seeds"
    assert "fixed model" in found.comparisons[0]["notes"][-1]


def test_leading_zeros_make_no_other_slide_or_patient(arms, expected):
    number = pd.Series(range(24))
    tables = {
        arm: arms[arm].assign(id=number.map(form.format), patient=number.map(form.format))
        for arm, form in (("erm", "{:03}"), ("new", "{}"))
    }
    tables["new"] = tables["new"].assign(id=tables["new"]["id"].mask(number > 20, tables["erm"]["id"]))
    assert numbers(score(tables).comparisons) == pytest.approx(numbers(expected["comparisons"]))


def test_rows_that_a_clinical_table_lacks_are_counted(arms, tmp_path):
    clinical = saved(arms["erm"][["patient"]].assign(sex="F")[3:], tmp_path / "clinical.csv")
    found = score(arms["erm"], clinical=clinical, by="sex")
    assert "no row for 3 ids" in found.warnings[0] and found.results["subgroups"][0]["missing"] == 3


def test_rows_from_where_the_model_was_trained_are_not_scored(arms, tmp_path):
    with pytest.raises(InputError, match="trained the models"):
        score(V1 / "source_predictions.csv")
    with pytest.raises(InputError, match="other sites than the one held out"):
        score(shutil.copy(V1 / "source_predictions.csv", tmp_path / "copy.csv"))
    found = score(arms["erm"].assign(holdout="north"))
    assert (found.results["holdouts"], found.results["seen_sites"]) == (["north"], [])
    found = score(arms["erm"].assign(split=["Train"] * 3 + ["val"] * 3 + ["test"] * 18))
    assert (found.results["seen_sites"], found.summary["model"]["by_site"]["north"]["samples"]) == (
        ["north"],
        6,
    )
