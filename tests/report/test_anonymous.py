"""report.html, figures/ and tables/ go to other people, so they are searched for ids and paths."""

import base64
import json
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dgpath
from dgpath.evaluation.results import score_study
from dgpath.report.anonymous import anonymous
from study_files import fake_study

FOLDER = "doctor-folder"
# Every id and path in these tests holds one of these.
PRIVATE = re.compile(rb"mrn\d{4}|biopsy\d|doctor-folder|private-table", re.IGNORECASE)


def shared_texts(folder):
    """Each shareable file's name and bytes, with what is packed inside it."""
    paths = [folder / "report.html", *folder.glob("figures/**/*.*"), *folder.glob("tables/*")]
    assert {path.suffix for path in paths} >= {".html", ".svg", ".pdf", ".csv", ".md", ".tex"}
    for path in paths:
        content = path.read_bytes()
        content += b"".join(map(base64.b64decode, re.findall(rb"base64,([^\"]*)", content)))
        for stream in re.findall(rb"stream\n(.*?)\nendstream", content, re.DOTALL):
            with suppress(zlib.error):
                content += zlib.decompress(stream)
        yield path.name, path.name.encode() + content


def leaks(folder):
    return {name: found[0] for name, text in shared_texts(folder) if (found := PRIVATE.search(text))}


def test_a_study_names_no_patient_slide_or_path(tmp_path):
    random, home = np.random.default_rng(0), tmp_path / FOLDER
    home.mkdir()
    number = np.arange(48)
    table = pd.DataFrame({"path": [f"biopsy{each}.npy" for each in number], "site": number % 3})
    table = table.assign(
        patient=[f"MRN{1000 + each}" for each in number], label=50.5 + random.normal(size=48)
    )
    for name in table["path"]:
        np.save(home / name, random.normal(size=(3, 8)).astype("f4"))
    table.loc[0, "label"] = None  # The warning about this row names it.
    table.assign(record=table["patient"]).to_csv(home / "private-table.csv", index=False)
    study = dgpath.run_study(
        home / "private-table.csv",
        "erm",
        task="regression",
        by="record",
        where=f"patient={','.join(table['patient'][:-1])}",
        holdout="0",
        min_site_size=0,
        seeds=1,
        steps=5,
        workers=1,
        out=home / "out",
        cache=home / "cache",
        quiet=True,
    )
    assert PRIVATE.search((study.folder / "results.json").read_bytes())
    assert leaks(study.folder) == {}


def test_a_score_names_no_patient_slide_or_path(tmp_path):
    _, rows, _ = fake_study({}, ("north", "south"), ("a", "b"), seeds=1, patients=12)
    rows = rows.drop(columns=["algo", "seed", "slide"]).rename(columns={"holdout": "site"})
    rows = rows.assign(
        id=[f"biopsy{each}" for each in rows.index], patient=[f"MRN{1000 + each}" for each in rows.index]
    )
    rows["record"] = rows["patient"]
    rows.loc[0, "patient"] = ""
    rows.loc[1, "record"] = rows.loc[2, "record"]  # One group of two patients must not show all the others.
    paths = [tmp_path / f"{FOLDER}{number}" / "predictions.csv" for number in (1, 2)]
    for path in paths:
        path.parent.mkdir()
        rows.to_csv(path, index=False)
    scored = dgpath.score(paths, tmp_path / FOLDER, by="record", quiet=True)
    assert leaks(scored.folder) == {}
    assert "predictions (2)" in (scored.folder / "report.html").read_text("utf-8")


def test_a_study_of_an_earlier_release_names_no_patient_slide_or_path(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats" / "v1" / "study", tmp_path / "study")
    results = json.loads((folder / "results.json").read_text())
    results["command"] = f"dgpath bench --data={FOLDER} --plugin private-table.py --set tile.regions={FOLDER}"
    results["config"] |= {"data": FOLDER, "out": f"/home/{FOLDER}", "weights": f"C:\\{FOLDER}\\w"}
    results["cohort"] |= {
        "encoder": f"hf:/{FOLDER}",
        "name": FOLDER,
        "warnings": ["Left out 1 row with no label: MRN1234."],
    }
    results["arms"][1]["algorithm"]["reference"] = f"{FOLDER}/stain"
    results["failures"] = [{"algo": "masf", "seed": 1, "holdout": "north", "error": "Cannot read biopsy7."}]
    (folder / "results.json").write_text(json.dumps(results))
    (folder / "figures").mkdir()
    (folder / "figures" / "features-east.csv").write_text("site,slide,x,y\neast,biopsy7,0,0\n")
    page = dgpath.write_report(folder).read_text("utf-8")
    assert leaks(folder) == {}
    assert "results.json has 1 warning that may name patients or files." in page
    assert not [
        path for path in folder.glob("figures/*.csv") if {"id", "slide", "patient"} & set(pd.read_csv(path))
    ]


def test_patients_are_refused_as_subgroups():
    results, predictions, source = fake_study({}, ("a", "b"), seeds=1, patients=6, by=["patient"])
    with pytest.raises(dgpath.InputError, match="would name people in the report"):
        score_study(results, predictions, source)


@pytest.mark.parametrize(
    ("arm", "shown"),
    [
        ("erm+hf:/home/me/c++/encoder+abmil", "erm+encoder+abmil (2)"),
        ("erm+models/best.pt", "erm+best.pt (2)"),
        ("erm+timm:local-dir:models/mine", "erm+mine (2)"),
        ("erm+hf:facebook/dinov2-small", "erm+hf:facebook/dinov2-small"),
        ("ViT-B/16", "ViT-B/16"),
    ],
)
def test_only_an_arm_that_is_named_after_a_path_is_renamed(arm, shown):
    results = anonymous(score_study(*fake_study({arm: 0}, ("a", "b"), seeds=1, patients=6)))
    assert list(results["summary"]) == [each["name"] for each in results["arms"]] == ["erm", shown]
    assert results["comparisons"][0]["algo"] == shown


def test_the_command_keeps_all_but_its_paths():
    command = "dgpath bench --data mine --algo 'a b' --final --set train.lr=0.1 --set 'table.clinical=my own'"
    results = score_study(*fake_study({}, ("a", "b"), seeds=1, patients=6)) | {"command": command}
    assert anonymous(results)["command"] == (
        "dgpath bench --data … --algo 'a b' --final --set train.lr=0.1 --set table.clinical=…"
    )
