import json
import shutil
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, mean_absolute_error, roc_auc_score

import dgpath
from dgpath.deploy import local_labels
from dgpath.deploy.sources import SourceSummary
from dgpath.spreadsheet import read_csv
from dgpath.training.model import Scored
from dgpath_plugins.adapters.anchored import Anchored

TEXT = ["id", "path", "patient", "slide", "label", "predicted", "adapter"]
# The report takes seconds to draw, and has a test of its own.
predict = partial(dgpath.predict, report=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def probabilities(model, rows, out):
    return predict(model, rows, out, quiet=True).filter(like="p_").to_numpy()


def accuracy(table):
    return balanced_accuracy_score(table["label"], table["predicted"])


def changed_files(rows, folder, change):
    for number, path in enumerate(rows["path"]):
        with h5py.File(path) as old, h5py.File(folder / f"{number}.h5", "w") as new:
            new["features"] = change(old["features"][:])
    return rows.assign(path=[str(folder / f"{number}.h5") for number in range(len(rows))])


def test_ten_suggested_patients_adapt_a_model_as_the_study_did(study_of, new_site, cli, tmp_path):
    (study, model), check = study_of("plain"), tmp_path / "check"
    original = contents(model)
    dgpath.write_csv(new_site, tmp_path / "ours.csv")
    done = cli("check-site", model, tmp_path / "ours.csv", "--out", check)
    assert (done.returncode, "Warning" in done.stdout) == (0, False)
    site, slides = json.loads((check / "site.json").read_bytes()), read_csv(check / "slides.csv", TEXT)
    assert list(slides) == ["id", "patient", "distance", "unfamiliar"]
    assert site["unfamiliar_share"] == (slides["distance"] > 1).mean() == slides["unfamiliar"].mean()
    assert site["expected_share"] == pytest.approx(0.05, abs=0.01)

    to_label = read_csv(check / "to_label.csv", TEXT)
    assert (list(to_label), set(to_label["label"])) == (["path", "patient", "label", "chosen_by"], {""})
    is_chosen = new_site["patient"].isin(to_label["patient"])
    assert (to_label["patient"].nunique(), set(to_label["path"])) == (10, set(new_site["path"][is_chosen]))
    filled = to_label.assign(
        label=to_label["path"].map(new_site.set_index("path")["label"]).str.upper() + " "
    )
    filled.to_csv(check / "to_label.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    assert cli("adapt", model, check / "to_label.csv", "--out", tmp_path / "adapted").returncode == 0
    assert contents(model) == original
    record = dgpath.load_model(tmp_path / "adapted").card.notes["adaptations"][0]
    assert record["patients"] == 10
    stored = b"".join(path.read_bytes() for path in (tmp_path / "adapted").iterdir())
    assert b"new " not in stored and bytes(tmp_path.parent) not in stored and b".hashes" not in stored

    before, after = (
        predict(each, new_site[~is_chosen], tmp_path / "out") for each in (model, tmp_path / "adapted")
    )
    assert accuracy(after) > accuracy(before) + 0.1
    records = {(each["adapter"], each["patients"]): each for each in study.results["local_labels"]}
    assert list(records) == [("anchored", 5), ("anchored", 10), ("refit", 5), ("refit", 10)]
    found = records["anchored", 10]
    assert (found["before"], found["after"]) == pytest.approx((accuracy(before), accuracy(after)))
    assert found["low"] < found["delta"] < found["high"]

    done = cli(
        "predict", tmp_path / "adapted", tmp_path / "ours.csv", "--out", tmp_path / "out", "--no-report"
    )
    assert "adapted on 10 patients" in done.stdout
    labels = (check / "to_label.csv").read_bytes()
    done = cli("check-site", model, tmp_path / "ours.csv", "--out", check)
    assert "Moved to_label.csv" in done.stdout
    assert [path.read_bytes() for path in check.glob("history/*/*")] == [labels]


def test_the_scored_patients_labels_change_no_adapted_model(model, new_site, monkeypatch):
    model, fit, states = dgpath.load_model(model), local_labels.fitted, []
    descriptors = np.stack([h5py.File(path)["features"][:].mean(0) for path in new_site["path"]])
    logits = np.log(model.predict(descriptors) / model.target.shares)
    rows = new_site.assign(id=new_site["path"], slide=new_site["path"])

    def recorded(adapter, site):
        adapter = fit(adapter, site)
        states.append({key: value.tolist() for key, value in adapter.state_dict().items()})
        return adapter

    def run(rows):
        return local_labels.try_local_labels(
            model, Scored(logits, logits, descriptors), rows, [Anchored()], [10], 0
        )

    monkeypatch.setattr(local_labels, "fitted", recorded)
    first = run(rows)
    is_scored = rows["id"].isin(first["id"])
    assert rows["patient"][~is_scored].nunique() == 10
    assert not set(rows["patient"][~is_scored]) & set(first["patient"])
    second = run(rows.assign(label=rows["label"].mask(is_scored, "b")))
    run(rows.assign(label=rows["label"].mask(~is_scored, "b")))
    assert states[0] == states[1] != states[2]
    pd.testing.assert_frame_equal(first.drop(columns="label"), second.drop(columns="label"))


def test_a_study_counts_the_rows_of_one_seed_though_each_scores_others(study_of):
    study, model = study_of("plain")
    table = read_csv(study.folder / "local_labels.csv", TEXT).query("adapter == 'anchored' and patients == 5")
    others = table.assign(seed=1, id=table["id"] + "b", slide=table["slide"] + "b")
    target = dgpath.load_model(model).target
    (record,) = local_labels.score_local_labels(pd.concat([table, others]), "balanced_accuracy", target)
    assert (record["samples"], record["draws"]) == (table["id"].nunique(), 2)


def test_the_files_to_label_keep_the_slides_own_names(model, new_site, tmp_path):
    rows = new_site[:3].assign(slide=["x", "y", "z"])
    dgpath.check_site(model, rows, tmp_path, quiet=True)
    assert sorted(dgpath.load_cohort(tmp_path / "to_label.csv", labelled=False).items["id"]) == [
        "x",
        "y",
        "z",
    ]


def test_labels_have_no_say_in_a_check(model, new_site, tmp_path):
    for name, rows in (("labelled", new_site), ("bare", new_site[["path", "patient"]])):
        dgpath.check_site(model, rows, tmp_path / name, suggest=4, quiet=True)
    for file in ("to_label.csv", "slides.csv", "site.json"):
        assert (tmp_path / "labelled" / file).read_bytes() == (tmp_path / "bare" / file).read_bytes()


@pytest.mark.parametrize("adapter", ["anchored", "refit", "prototypes"])
def test_each_adapter_helps_attention_pooling_and_survives_saving(study_of, new_site, adapter, tmp_path):
    model, rest = study_of("attention")[1], new_site[14:]
    adapted = dgpath.adapt(model, new_site[:14], tmp_path / "adapted", adapter=adapter)
    before, after = (predict(each, rest, tmp_path / "out") for each in (model, tmp_path / "adapted"))
    assert accuracy(after) > accuracy(before)
    with h5py.File(rest["path"].iloc[0]) as file:
        assert adapted.predict_slide(file["features"][:]) == pytest.approx(
            after.filter(like="p_").iloc[0], abs=1e-5
        )


def test_no_trust_and_a_baseline_with_one_class_change_nothing(model, new_site, tmp_path, capsys):
    expected = probabilities(model, new_site[:9], tmp_path / "out")
    distrustful = dgpath.adapt(model, new_site, tmp_path / "a", settings={"anchored.trust": 0})
    one_class = dgpath.adapt(model, new_site[new_site["label"] == "b"], tmp_path / "a", adapter="refit")
    assert "All labels are of one class, b" in capsys.readouterr().out
    for each in (distrustful, one_class):
        assert probabilities(each, new_site[:9], tmp_path / "out") == pytest.approx(expected, abs=1e-6)


def test_empty_cells_and_missing_files_are_left_out_and_named(model, new_site, tmp_path, capsys):
    rows = new_site[:9].assign(label=[*new_site["label"][:6], "", "n/a", "b"])
    rows.loc[8, "path"] = "gone.h5"
    dgpath.adapt(model, rows, tmp_path / "gaps")
    text = capsys.readouterr().out
    assert "Left out 2 rows with no label: new-6, new-7" in text and "gone: Left out" in text
    dgpath.adapt(model, rows[:6], tmp_path / "clean")
    assert contents(tmp_path / "gaps") == contents(tmp_path / "clean")


def test_other_tissue_is_unfamiliar_in_check_site_and_predict(model, new_site, tmp_path, capsys):
    rows = changed_files(new_site[:8], tmp_path, lambda bag: bag + 3)
    check = dgpath.check_site(model, rows, tmp_path / "check")
    assert (check.unfamiliar_share, check.is_unusual, len(check.to_label)) == (1, True, 8)
    capsys.readouterr()
    predict(model, rows, tmp_path / "out")
    text = capsys.readouterr().out
    assert "Warning: Unfamiliar to the model: 8 of 8 slides" in text
    assert (text.count("Warning"), text.count("No heat map")) == (1, 1)
    assert "No heat map" not in (tmp_path / "out" / "status.csv").read_text("utf-8")


def test_a_label_that_the_model_lacks_counts_as_wrong_unless_it_may_be_misspelt(model, new_site, tmp_path):
    rows = new_site.assign(label=new_site["label"].mask(new_site.index % 9 == 0, ""))
    rows.loc[1, "label"] = "another"
    table = predict(model, rows, tmp_path)
    score = json.loads((tmp_path / "scores.json").read_bytes())["score"]
    assert score == pytest.approx(accuracy(table[table["label"] != ""]))
    predict(model, new_site.replace({"label": {"b": "bee"}}), tmp_path)
    assert not (tmp_path / "scores.json").exists()


def test_labels_come_from_the_column_that_the_model_predicts_and_none_is_passed_over(
    study_of, new_site, tmp_path
):
    model, rows = study_of("regression")[1], new_site[:6].assign(label=1.5)
    assert predict(model, rows, tmp_path)["label"].tolist() == rows["age"].tolist()
    assert predict(model, new_site[:6].drop(columns="age"), tmp_path)["label"].isna().all()
    with pytest.raises(dgpath.InputError, match="old"):
        predict(model, rows.assign(age=[50, 51, 52, 53, 54, "old"]), tmp_path)


def test_predict_with_labels_writes_a_validation_report_that_names_nobody(model, cohort, cli, tmp_path):
    dgpath.write_csv(rows := cohort[120:], tmp_path / "ours.csv")
    out = tmp_path / "out"
    done = cli("predict", model, tmp_path / "ours.csv", "--out", out, "--metric", "auc", "--positive", "B")
    assert (done.returncode, "For b: sensitivity" in done.stdout) == (0, True)
    scores = json.loads((out / "scores.json").read_bytes())
    table = read_csv(out / "predictions.csv", [*TEXT, "site", "split"]).query("split == 'new'")
    probabilities = table.filter(like="p_")[[f"p_{name}" for name in sorted(set(table["label"]))]]
    assert scores["score"] == pytest.approx(roc_auc_score(table["label"], probabilities, multi_class="ovo"))
    assert scores["metrics"]["sensitivity"] == (table["predicted"][table["label"] == "b"] == "b").mean()
    assert "used to train the model" in (out / "report.html").read_text("utf-8")
    shared = b"".join(path.read_bytes() for path in [out / "report.html", *out.glob("[ft]*/*")])
    for text in (*rows["patient"][-30:], "west-40", "new-20", str(tmp_path.parent)):
        assert text.encode() not in shared
    predict(model, rows[["path"]], out)
    assert not (out / "report.html").exists() and not (out / "figures").exists()
    with pytest.raises(dgpath.InputError, match="aucc"):
        predict(model, rows, out, metric="aucc")


def test_a_model_without_class_shares_says_what_its_probabilities_assume(model, new_site, tmp_path, capsys):
    model = dgpath.load_model(model)
    for shares, count in ((model.target.shares, 0), (None, 1)):
        predict(model.with_target(replace(model.target, shares=shares)), new_site[:2][["path"]], tmp_path)
        assert capsys.readouterr().out.count("assume equally common classes") == count


def test_an_ensemble_gives_its_members_spread(study_of, new_site, tmp_path):
    model = study_of("ensemble")[1]
    table = predict(model, new_site[:5], tmp_path)
    assert list(table)[-3:] == [name.replace("p_", "spread_", 1) for name in list(table)[-6:-3]]
    assert table.filter(like="spread_").to_numpy().min() > 0


def test_arrays_serve_all_three_commands_as_files_do(model, new_site, tmp_path):
    bags, rows = [h5py.File(path)["features"][:] for path in new_site["path"]], new_site.drop(columns="path")
    expected = probabilities(model, new_site, tmp_path / "out")
    assert predict(model, rows, tmp_path / "out", features=bags).filter(
        like="p_"
    ).to_numpy() == pytest.approx(expected)
    to_label = dgpath.check_site(model, rows, tmp_path / "check", features=bags).to_label
    labelled = to_label.assign(label=to_label["patient"].map(dict(rows[["patient", "label"]].to_numpy())))
    first = dgpath.adapt(model, labelled, tmp_path / "a")
    is_chosen = rows["patient"].isin(labelled["patient"])
    second = dgpath.adapt(
        model, rows.assign(label=rows["label"].where(is_chosen, "")), tmp_path / "b", features=bags
    )
    assert first.predict_slide(bags[0]) == pytest.approx(second.predict_slide(bags[0]), abs=1e-5)


def test_the_page_and_figures_of_a_check_name_nobody(model, cohort, tmp_path):
    rows = changed_files(cohort[120:136], tmp_path, lambda bag: bag + 3).assign(
        slide=cohort["path"].str[-10:]
    )
    rows.loc[130, "path"] = str(tmp_path / "absent.h5")
    dgpath.check_site(model, rows, out := tmp_path / "check", quiet=True)
    shared = b"".join(path.read_bytes() for path in [out / "report.html", *out.glob("figures/*")])
    assert b"trained on 5 patients" in shared and b"1 file could not be used" in shared
    for text in (*rows["patient"], *rows["slide"], str(tmp_path.parent)):
        assert text.encode() not in shared
    assert read_csv(out / "left_out.csv", TEXT)["id"].tolist() == [rows["slide"][130]]


def test_namesakes_at_two_hospitals_stay_two_patients(study_of, new_site, tmp_path):
    model = study_of("patient")[1]
    rows = new_site[:4].assign(patient=["1", "2", "2", "1"], site=["A", "A", "B", "B"])
    assert sorted(predict(model, rows, tmp_path / "out")["id"]) == [
        "1 at A",
        "1 at B",
        "2 at A",
        "2 at B",
    ]
    check = dgpath.check_site(model, rows, tmp_path / "check", suggest=3)
    assert (check.patients, len(check.to_label)) == (4, 3)
    labelled = check.to_label.assign(label=check.to_label["path"].map(rows.set_index("path")["label"]))
    assert dgpath.adapt(model, labelled, tmp_path / "adapted").card.notes["adaptations"][0]["patients"] == 3


@pytest.mark.parametrize("command", [dgpath.predict, dgpath.check_site, dgpath.adapt])
def test_another_encoders_files_and_a_missing_column_are_refused(model, new_site, command, tmp_path):
    model, rows = dgpath.load_model(model), changed_files(new_site[:3], tmp_path, lambda bag: bag)
    model.card = replace(model.card, encoder="uni2")
    with h5py.File(rows["path"][1], "a") as file:
        file["features"].attrs["encoder"] = "h-optimus-0"
    with pytest.raises(dgpath.InputError, match="h-optimus-0"):
        command(model, rows, tmp_path / "out")
    for flag in ("label_column", "patient_column", "site_column"):
        with pytest.raises(dgpath.InputError, match="donnor"):
            command(model, new_site[:3], tmp_path / "out", **{flag: "donnor"})


@pytest.mark.parametrize("name", ["patient", "regression", "survival"])
def test_predict_gives_a_studys_own_rows_for_each_target_and_for_patients(study_of, new_site, name, tmp_path):
    study, model = study_of(name)
    flags = {
        "regression": {"label_column": "age"},
        "survival": {"time_column": "months", "event_column": "died"},
    }
    predict(model, new_site, tmp_path, **flags.get(name, {}))
    expected, found = (
        read_csv(
            each / "predictions.csv",
            ["id", "patient", "slide", "site", *["label", "predicted"] * (name == "patient")],
        )
        .set_index("id")
        .sort_index()
        for each in (study.folder, tmp_path)
    )
    shared = found.columns.drop("site")
    pd.testing.assert_frame_equal(found[shared], expected[shared], atol=1e-4, check_dtype=False)
    assert len(found) == (36 if name == "patient" else 42)
    scores = json.loads((tmp_path / "scores.json").read_bytes())
    assert scores["score"] == pytest.approx(study.results["runs"][0]["metrics"][scores["metric"]], abs=1e-4)
    if name == "regression":
        assert scores["score"] == pytest.approx(mean_absolute_error(found["label"], found["predicted"]))


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_other_targets_are_checked_and_adapted_or_refused_by_name(study_of, new_site, task, tmp_path):
    model = study_of(task)[1]
    assert len(dgpath.check_site(model, new_site, tmp_path / "check").slides) == 42
    with pytest.raises(dgpath.InputError, match=f"refit cannot adapt a {task} model"):
        dgpath.adapt(model, new_site, tmp_path / "adapted", adapter="refit")
    numbers = np.arange(len(new_site))
    labelled = new_site.assign(patient=numbers, label=numbers, time=1 + numbers, event=numbers % 2)
    (record,) = dgpath.adapt(model, labelled, tmp_path / "adapted").card.notes["adaptations"]
    assert record["mean_change"] > 0


def test_one_label_serves_a_patient_and_two_must_agree(study_of, new_site, tmp_path):
    model, rows = study_of("patient")[1], new_site[:7]
    assert rows["patient"][5] == rows["patient"][6]
    dgpath.adapt(model, rows, tmp_path / "all")
    dgpath.adapt(model, rows.assign(label=[*rows["label"][:6], ""]), tmp_path / "once")
    assert contents(tmp_path / "all") == contents(tmp_path / "once")
    with pytest.raises(dgpath.InputError, match="patient new 5 has different labels"):
        dgpath.adapt(model, rows.assign(label=[*rows["label"][:6], "=A1"]), tmp_path / "torn")


def test_a_model_with_no_summary_predicts_and_says_how_to_get_one(model, new_site, tmp_path):
    bare = dgpath.load_model(model)
    bare.summary = None
    assert SourceSummary.find(bare) is None
    assert len(predict(bare, new_site[:2], tmp_path)) == 2
    for command in (dgpath.check_site, dgpath.adapt):
        with pytest.raises(dgpath.InputError, match="train it again"):
            command(bare, new_site, tmp_path / "out")


def test_wrong_input_is_refused_with_its_fix(study_of, model, new_site, tmp_path):
    rows, out = new_site[:4], tmp_path / "out"
    other = shutil.copytree(model, tmp_path / "other")
    for name in ("narrow", "foreign"):
        (tmp_path / name).mkdir()
    for arguments, flags, message in [
        ((rows.assign(label=""), out), {}, "No row has a label"),
        (
            (rows.assign(label=["b", "b", "Typ a", "b"]), out),
            {},
            "new-2: Unknown class 'Typ a'. Did you mean 'Typ ä'",
        ),
        ((changed_files(rows, tmp_path / "narrow", lambda bag: bag[:, :5]), out), {}, "5 wide"),
        ((changed_files(rows, tmp_path / "foreign", lambda bag: 9 * bag), out), {}, "another encoder's"),
        ((rows, model), {}, "original model's folder"),
        ((rows, model / "inner"), {}, "original model's folder"),
        ((rows, other), {}, "not from dgpath adapt"),
        ((rows, out), {"adapter": "anchor"}, "Did you mean 'anchored'"),
    ]:
        with pytest.raises(dgpath.InputError, match=message):
            dgpath.adapt(model, *arguments, **flags)
    assert not out.exists() and contents(other) == contents(model)
    with pytest.raises(dgpath.InputError, match="--suggest takes"):
        dgpath.check_site(model, rows, out, suggest=0)
