"""What worked with release 0.1, and what it stored, against that release's own source in git."""

import io
import json
import os
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import dgpath
from dgpath.plugin.registry import registry
from dgpath.testing import check_plugin
from tiny_studies import finished_runs, read_text_table, study

RELEASE = "e53197b"
SCRIPT = Path(__file__).with_name("as_released.py")
released = runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A folder with the release's ``source`` and the studies that it ran, one with an interrupted run."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=SCRIPT.parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(folder / "source", filter="data")
    paths = os.pathsep.join(str(folder / "source" / name) for name in ("", "plugins", "tests"))
    environment = os.environ | {"PYTHONPATH": paths, "FAIL_AT_STEP": "2"}
    subprocess.run([sys.executable, SCRIPT, folder], env=environment, cwd=folder, check=True)
    return folder


def test_every_public_name_argument_flag_and_option_is_still_there(old):
    version, *surface = json.loads((old / "surface.json").read_text())
    assert version == "0.1.0" and len(surface) > 500
    assert not set(surface) - released["surface"]()


@pytest.mark.parametrize("name", released["STUDIES"])
def test_its_studies_resume_and_train_only_what_was_unfinished(name, old, monkeypatch):
    out, cached = old / f"{name}-study", set(old.glob("cache/features/v1/*.npy"))
    before, predictions = finished_runs(out), read_text_table(out / "predictions.csv")
    monkeypatch.setenv("FAIL_AT_STEP", "0")  # Only a run that goes on from its checkpoint can end.
    result = released["run"](old, name)
    assert not result.failures and before.items() <= finished_runs(out).items()
    new = {folder.parents[1].name for folder in finished_runs(out).keys() - before.keys()}
    assert new == ({"stacked"} if name == "features" else set())
    now = read_text_table(out / "predictions.csv").query("algo != 'stacked'")
    assert now[list(predictions)].reset_index(drop=True).equals(predictions)
    assert all(dgpath.load_model(out / run["folder"]).classes for run in result.results["runs"])
    assert cached == set(old.glob("cache/features/v1/*.npy"))


def test_its_defaults_give_its_predictions_and_its_feature_cache_is_used(old, tmp_path):
    cached = set(old.glob("cache/features/v1/*.npy"))
    study(old / "patches/manifest.csv", "erm", tmp_path / "frozen", frozen=True, cache=old / "cache")
    assert cached == set(old.glob("cache/features/v1/*.npy"))
    study(old / "features/manifest.csv", "masf,logistic", tmp_path / "again", defaults="0.1")
    then, now = (
        read_text_table(out / "predictions.csv") for out in (old / "features-study", tmp_path / "again")
    )
    np.testing.assert_allclose(
        now["p_tumor"].astype(float), then["p_tumor"][: len(now)].astype(float), atol=1e-3
    )


def test_a_cut_table_of_its_runs_is_not_scored(old):
    path = next(old.glob("frozen-study/runs/erm/north/*/predictions.csv"))
    whole = path.read_text()
    path.write_text("".join(whole.splitlines(keepends=True)[:4]))
    assert released["run"](old, "frozen").results["runs"][0]["metrics"]["samples"] == whole.count("\n") - 1


def test_its_plugins_work_under_the_current_defaults(old, tmp_path, monkeypatch):
    study(old / "features/manifest.csv", "stacked", tmp_path, plugins=[old / "stacked.py"])
    examples = old / "source/examples/dgpath-prototypes/src/dgpath_prototypes"
    for path in (examples / "algorithm.py", examples / "transform.py"):
        for value in runpy.run_path(str(path)).values():
            if isinstance(value, type) and vars(value).get("name"):
                with registry().including(value):
                    check_plugin(value)
