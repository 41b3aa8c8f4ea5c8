"""Arms as whole recipes, and what their algorithms are handed."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch import nn

import dgpath
from dgpath.features.files.reading import FeatureFiles
from dgpath.study import plan
from dgpath.study.arms import DataTraits, arm_names, resolve_arms
from dgpath.study.request import Request
from slide_files import section, write_slide
from tiny_studies import finished_runs, read_text_table, study, write_features, write_manifest, write_patches


def baselines(data, **flags):
    request = Request.of(None, flags)
    return {arm.name: arm.baselines for arm in resolve_arms(request, arm_names(request), data)}


def test_an_arm_that_names_the_default_aggregator_needs_no_twin_of_its_own():
    arms = {"named": {"algo": "coral", "aggregator": "pooled"}}
    request = Request.of(None, {"arms": arms}, {})
    found = resolve_arms(request, arm_names(request), DataTraits(False, True))
    assert {arm.name: arm.baselines for arm in found} == {"erm": (), "named": ("erm",)}


def test_a_held_out_sites_labels_do_not_decide_which_class_a_threshold_is_for(tmp_path):
    table = pd.DataFrame({"label": [*"aabbb" * 8, *"aaaab" * 6], "site": np.repeat([*"ABC"], [20, 20, 30])})
    flags = {"features": np.random.default_rng(0).normal(size=(70, 4)), "threshold": "sensitivity:0.8"}
    with pytest.raises(dgpath.InputError, match=r"depends on the site that is held out.*--positive"):
        dgpath.run_study(table, "erm", out=tmp_path, quiet=True, **flags)


def test_lists_multiply_into_arms_that_are_each_paired_with_their_twin():
    assert baselines(DataTraits(False, True), algo="coral", aggregator="mean,abmil") == {
        "erm": (),
        "coral": ("erm",),
        "erm+abmil": ("erm",),
        "coral+abmil": ("erm+abmil",),
    }
    assert baselines(DataTraits(True, False), algo="coral+hed", backbone="cnn3", tune="full,frozen") == {
        "erm": (),
        "coral+hed": ("erm", "erm+hed"),
        "erm+frozen": ("erm",),
        "coral+hed+frozen": ("erm+frozen", "erm+hed+frozen"),
        "erm+hed": ("erm",),
        "erm+hed+frozen": ("erm+frozen",),
    }
    own = {"arms": {"attentive": {"algo": "coral", "aggregator": "abmil"}}}
    assert baselines(DataTraits(False, True), **own) == {
        "erm": (),
        "attentive": ("erm+abmil",),
        "erm+abmil": ("erm",),
    }


def test_two_backbones_and_tunings_are_compared_in_one_study(patches, tmp_path):
    class Wide(dgpath.Backbone):
        name = "wide"

        def build(self, input_size):
            return nn.Sequential(nn.Conv2d(3, 9, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    result = study(patches, "erm", tmp_path, backbone=["tiny", Wide], tune="full,frozen")
    assert [each["algo"] for each in result.comparisons] == ["erm+frozen", "erm+wide", "erm+wide+frozen"]
    cards = [dgpath.load_model(tmp_path / run["folder"]).card for run in result.results["runs"]]
    assert [(card.backbone["name"], card.feature_width) for card in cards][2:] == [
        ("wide", None),
        ("wide", 9),
    ]


def test_erm_on_pooled_features_is_the_ridge_logistic_probe_on_all_source_patients(tmp_path):
    manifest = write_features(tmp_path / "data", classes="abc", patients=10, signal=0.8)
    table = read_text_table(manifest)
    means = np.array([h5py.File(manifest.with_name(name))["features"][:].mean(0) for name in table["path"]])
    flags = {"steps": None, "batch_size": None, "settings": {"train.width": 64}}
    (run,) = study(manifest, "erm", tmp_path / "out", **flags).results["runs"]
    is_source = table["site"] != "north"
    scaled = (means - means[is_source].mean(0)) / means[is_source].std(0)
    probe = LogisticRegression(C=1 / (run["penalty"] * is_source.sum()))
    logits = probe.fit(scaled[is_source], table["label"][is_source]).decision_function(scaled[~is_source])
    calibration = dgpath.load_model(tmp_path / "out" / run["folder"]).card.calibration
    expected = softmax(calibration["slope"] * logits + calibration["offsets"], axis=1)
    found = read_text_table(tmp_path / "out" / "predictions.csv").set_index("patient")
    found = found.loc[table["patient"][~is_source], ["p_a", "p_b", "p_c"]].astype(float)
    assert 0.001 < run["penalty"] < 10 and np.ptp(expected) > 0.5
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_batch_has_ids_and_covariates_and_a_fitted_buffer_is_saved(features, tmp_path):
    table, seen = read_text_table(features), []
    table = table.assign(
        path=[str(features.with_name(name)) for name in table["path"]], ward="w" + table["patient"]
    )

    class Curious(dgpath.StepAlgorithm):
        name = "curious"

        def build(self):
            self.register_buffer("rows", torch.empty(0))

        def prepare(self, data):
            self.rows = torch.ones(len(data.training_sample(1000)))

        def loss(self, batch):
            output = self.network(batch.inputs)
            _, logits = output
            seen.append((batch.of_sites([1]), output.attention))
            return batch.loss(logits)

    run = study(table, Curious, tmp_path, aggregator="abmil").results["runs"][-1]
    for batch, attention in seen:
        assert list(batch.covariates["ward"]) == [f"w{name}" for name in batch.ids]
        assert [name[:2] for name in batch.ids] == [f"2{label}" for label in batch.labels.tolist()]
        torch.testing.assert_close(attention.sum(1), torch.ones(len(attention)))
    assert len(seen) == 4 and len(dgpath.load_model(tmp_path / run["folder"]).algorithm.rows) == 16


def test_batches_balance_classes_for_every_algorithm_and_the_results_say_so(features, tmp_path):
    table, seen = read_text_table(features), []
    table["path"] = [str(features.with_name(name)) for name in table["path"]]

    class Spy(dgpath.StepAlgorithm):
        name = "spy"

        def loss(self, batch):
            seen.append((batch.site_sizes, batch.labels.bincount().tolist()))
            return batch.loss(self.network(batch.inputs).logits)

    results = study(table.query("site != 'east' or label == 'tumor'"), Spy, tmp_path).results
    assert seen[0] == ((2, 6), [4, 4])
    assert [arm["train"]["balance"] for arm in (results["config"], *results["arms"])] == ["classes"] * 3


def test_a_patients_slides_are_one_bag(features, tmp_path):
    table = read_text_table(features)
    table["path"] = [str(features.with_name(name)) for name in table["path"]]
    table["patient"] = table["patient"].str[:2] + (table["patient"].str[2].astype(int) // 2).astype(str)
    study(table, "erm", tmp_path, labels="patient")
    assert list(read_text_table(tmp_path / "predictions.csv")["id"]) == [
        "100",
        "101",
        "102",
        "110",
        "111",
        "112",
    ]
    with pytest.raises(dgpath.InputError, match="one label for each patient"):
        study(table.assign(patient=table["site"]), "erm", tmp_path, labels="patient")


def test_transforms_are_fitted_on_training_patients_alone(tmp_path):
    manifest, seen = write_patches(tmp_path / "data"), set()
    table = read_text_table(manifest)
    for number, name in enumerate(table["path"]):
        Image.new("RGB", (16, 16), (number, 9, 9)).save(manifest.with_name(name))

    class Watching(dgpath.Normaliser):
        name = "watching"

        def fit(self, images):
            seen.update((images[:, 0, 0, 0] * 255).round().int().tolist())

        def forward(self, images):
            return images

    study(manifest, "erm+watching", tmp_path / "out", plugins=[Watching], tune="full,frozen")
    splits = read_text_table(tmp_path / "out" / "splits.csv")
    assert set(table["patient"][list(seen)]) == set(splits["group"][splits["split"] == "train"])


def test_moved_data_trains_nothing_and_a_changed_option_file_retrains_its_arm(tmp_path):
    class Reading(dgpath.StepAlgorithm):
        name = "reading"
        file: str = dgpath.option("", "A file")

        def loss(self, batch):
            return batch.loss(self.network(batch.inputs).logits)

    def new_arms(data):
        before = finished_runs(tmp_path / "out")
        study(
            data / "manifest.csv",
            Reading,
            tmp_path / "out",
            settings={"reading.file": str(tmp_path / "prior")},
        )
        return {folder.parents[1].name for folder in finished_runs(tmp_path / "out").keys() - before.keys()}

    write_features(tmp_path / "data")
    (tmp_path / "prior").write_text("1")
    assert new_arms(tmp_path / "data") == {"erm", "reading"}
    shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "data")
    assert not new_arms(tmp_path / "moved")
    (tmp_path / "prior").write_text("2")
    assert new_arms(tmp_path / "moved") == {"reading"}


def test_features_are_cached_under_the_precision_that_auto_came_to(patches, tmp_path, monkeypatch):
    def cached(fastest, precision):
        monkeypatch.setattr(plan, "fastest_precision", lambda device: fastest)
        study(patches, "erm", tmp_path / "out", frozen=True, precision=precision, cache=tmp_path / "cache")
        return len(list(tmp_path.glob("cache/features/v1/*.npy")))

    assert [cached("fp32", "auto"), cached("bf16", "auto"), cached("fp32", "bf16")] == [3, 6, 6]


def test_the_users_thread_count_is_left_alone(features, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("dgpath.study.workers.available_cores", lambda: 7)
    (run,) = study(features, "erm", tmp_path / "own", threads=None).results["runs"]
    assert run["threads"] == torch.get_num_threads()
    monkeypatch.delenv("OMP_NUM_THREADS")
    (run,) = study(features, "erm", tmp_path / "shared", threads=None).results["runs"]
    assert run["threads"] == 7


def test_patches_per_cell_is_saved_with_the_study(tmp_path):
    rows = [(f"{n}.svs", "ab"[n % 2], "xy"[n // 2]) for n in range(4)]
    for name, _, _ in rows:
        write_slide(tmp_path / name, section(128, seed=int(name[0])))
    write_manifest(pd.DataFrame(rows, columns=["path", "site", "label"]), tmp_path)
    flags = {"holdout": "a", "size": 16, "patches_per_cell": 3}
    results = study(tmp_path / "manifest.csv", "erm", tmp_path / "out", **flags).results
    assert results["config"]["patches_per_cell"] == results["config"]["tile"]["max_patches"] == 3
    assert dgpath.load_model(tmp_path / "out" / results["runs"][0]["folder"]).card.tiling["max_patches"] == 3


class Spread(dgpath.FeaturePooling):
    name = "spread"

    def pool(self, features):
        return np.concatenate([features.mean(0), features.std(0)])


class OnSpread(dgpath.StepAlgorithm):
    name = "on-spread"
    aggregator = "spread"

    def loss(self, batch):
        return batch.loss(self.network(batch.inputs).logits)


@pytest.mark.parametrize(("given", "used"), [(None, ["pooled", "spread"]), ("mean", ["mean", "mean"])])
def test_an_algorithm_brings_its_aggregator_unless_the_user_names_one(given, used, features, tmp_path):
    arms = study(features, OnSpread, tmp_path, plugins=[Spread], aggregator=given).results["arms"]
    assert [(arm["name"], arm["baselines"]) for arm in arms] == [("erm", []), ("on-spread", ["erm"])]
    assert [arm["aggregator"]["name"] for arm in arms] == used


def test_pooling_reads_each_file_once_for_all_arms_seeds_and_folds(tmp_path, monkeypatch):
    manifest, reads, read = write_features(tmp_path / "data", signal=1.1), [], FeatureFiles.read
    monkeypatch.setattr("dgpath.cohort.indexed.fingerprints", lambda paths, kind: [""] * len(paths))
    monkeypatch.setattr(FeatureFiles, "read", lambda *given: reads.append(len(given[1])) or read(*given))
    study(manifest, OnSpread, tmp_path / "out", plugins=[Spread], seeds=2, holdout=None, final=True)
    assert (
        len(reads) == 36
        and sum(reads) == FeatureFiles(list(map(str, tmp_path.glob("data/*.h5")))).counts.sum()
    )


def test_the_positive_class_threshold_and_ensemble_reach_the_model(features, tmp_path):
    flags = {
        "positive": "Normal",
        "threshold": 0.3,
        "settings": {"arms.three": {"algo": "erm", "ensemble": 3}},
    }
    results = study(features, "three", tmp_path, **flags).results
    assert (results["config"]["positive"], [run["threshold"] for run in results["runs"]]) == (
        "normal",
        [0.3] * 2,
    )
    assert [dgpath.load_model(tmp_path / run["folder"]).card.members for run in results["runs"]] == [1, 3]
    table = read_text_table(tmp_path / "predictions.csv")
    assert list(table["predicted"] == "normal") == list(table["p_normal"].astype(float) >= 0.3)


def test_an_array_gives_what_its_files_give(features, tmp_path):
    table = read_text_table(features)
    bags = [h5py.File(features.with_name(name))["features"][:] for name in table["path"]]
    study(features, "erm", tmp_path / "files")
    study(table.drop(columns="path").assign(slide=table["patient"]), "erm", tmp_path / "array", features=bags)
    one, other = (read_text_table(tmp_path / name / "predictions.csv") for name in ("files", "array"))
    pd.testing.assert_frame_equal(one, other)


@pytest.mark.parametrize(("flags", "size"), [({}, 24), ({"size": 32}, 32)])
def test_slides_are_cut_at_the_backbones_own_size(flags, size, tmp_path):
    class Fixed(dgpath.Backbone):
        name = "fixed"
        fixed_size = 24

        def build(self, input_size):
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    rows = [(f"{n}.svs", "ab"[n % 2], "xy"[n // 2]) for n in range(4)]
    for name, _, _ in rows:
        write_slide(tmp_path / name, section(128, seed=int(name[0])))
    manifest = write_manifest(pd.DataFrame(rows, columns=["path", "site", "label"]), tmp_path)
    results = study(
        manifest, "erm", tmp_path / "out", backbone=Fixed, holdout="a", max_patches=2, **flags
    ).results
    assert results["config"]["tile"]["size"] == size
