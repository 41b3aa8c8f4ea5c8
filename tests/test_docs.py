"""The manual's commands and the examples run, and the links lead somewhere."""

import ast
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from PIL import Image

from dgpath.cli.app import app
from dgpath.plugin.registry import registry
from dgpath.study.request import Request
from dgpath.testing._runner import CHECKS
from dgpath_plugins.datasets.tcga_10 import Tcga10
from doc_pages import FENCE, ROOT, blocks
from slide_files import section, tissue, write_slide

PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "examples/*.md", "examples/*/README.md")
    for path in ROOT.glob(pattern)
)
SITES = {"north": (215, 130, 185), "south": (200, 120, 200), "east": (225, 145, 175)}
CLASSES = {"normal": 15, "tumor": 40}
SHORT = {
    "weights": "none",
    "seeds": 1,
    "input_size": 64,
    "max_patches": 4,
    "workers": 1,
    "report": False,
    "train.steps": 2,
    "train.batch_size": 12,
    "train.evaluations": 1,
    "demo.patients": 2,
}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("cohort"), ["path,label,site,patient"]
    for seed, (site, label, number) in enumerate(product(SITES, CLASSES, range(3))):
        name, look = f"{site}-{label}-{number}", {"colour": SITES[site], "contrast": CLASSES[label]}
        # The pages predict on all of slides/, and each slide's map takes half a second.
        slide = f"{'more' if number or site != 'north' else 'slides'}/{name}.svs"
        write_slide(folder / slide, section(908, seed=seed, **look))
        rows.append(f"{slide},{label},{site},{name}")
        patches = folder / "patches" / site / label
        patches.mkdir(parents=True, exist_ok=True)
        for index in range(3):
            pixels = tissue(96, 96, seed=[seed, index], **look)
            Image.fromarray(pixels).save(patches / f"{name}-{index}.png")
    (folder / "slides.csv").write_text("\n".join(rows) + "\n")
    return folder


@pytest.fixture(scope="module")
def small_suite(tmp_path_factory):
    """Stands in for `tcga-10`, with the tasks, classes and site that the manual names. It is synthetic."""
    folder, rng = tmp_path_factory.mktemp("tcga-10"), np.random.default_rng(0)
    tasks = {"colorectal-msi": ("MSS", "MSI"), "lung-subtype": ("LUAD", "LUSC")}
    for task, classes in tasks.items():
        table = pd.DataFrame({"site": ["IGC"] * 90 + ["north", "south"] * 24})
        is_second, names = table.index // 2 % 2, [f"{task}-{at}" for at in table.index]
        for name, shift in zip(names, is_second, strict=True):
            np.save(folder / f"{name}.npy", rng.normal(shift / 2, size=(3, 6)).astype("f4"))
        table = table.assign(
            path=[f"{name}.npy" for name in names], patient=names, label=np.take(classes, is_second)
        )
        for column, values in {"age": range(40, 80), "sex": ["female", "male"], "stage": ["I", "II"]}.items():
            table[column] = rng.choice(values, len(table))
        table.to_csv(folder / f"{task}.csv", index=False)
    (folder / "suite.toml").write_text("".join(f'[tasks.{task}]\ndata = "{task}.csv"\n' for task in tasks))
    return folder


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Run a shell line in tmp_path, with studies shortened. dgpath and scripts run in this process."""
    request_of = Request.of
    monkeypatch.setattr(Request, "of", lambda *given: request_of(*given, SHORT))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)

    @registry().including()  # As in a shell, one command's --plugin is unknown to the next.
    def run_line(line):
        program, *arguments = shlex.split(line, comments=True)
        is_install = program in ("make", "pip", "git") or arguments[:1] == ["fetch"] or "-m pip" in line
        assert not is_install, f"Installs and downloads belong in a console block: {line}"
        needs_shell = re.search(r"[|&;<>*$]", line)
        if program == "python" and not needs_shell:
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
            return
        if program == "dgpath" and not needs_shell:
            done = cli(*arguments)
        else:
            assert "dgpath bench" not in line, f"A study in a shell line cannot be shortened: {line}"
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"

    return run_line


def comparisons(folder):
    results = json.loads((folder / "dgpath-out" / "results.json").read_text())
    assert not results["failures"]
    return {(each["algo"], each["baseline"]) for each in results["comparisons"]}


@pytest.mark.parametrize("page", [p for p in PAGES if any(each.language == "bash" for each in blocks(p))])
def test_the_commands_run(page, run, cohort, small_suite, tmp_path, monkeypatch):
    (tmp_path / "tcga-10").symlink_to(small_suite)
    monkeypatch.setattr(Tcga10, "fetch", lambda *_: small_suite / "suite.toml")
    if page == "README.md":
        monkeypatch.setitem(SHORT, "holdout", "north")
        monkeypatch.setitem(SHORT, "input_size", 32)
        monkeypatch.setitem(SHORT, "matched_baselines", False)
    if Path(page).stem in ("worked-study", "encoders", "plugins", "validation"):  # They train on features.
        monkeypatch.delitem(SHORT, "input_size")
    shutil.copytree(cohort, tmp_path, dirs_exist_ok=True)
    for block in blocks(page):
        if block.title:
            (tmp_path / block.title).write_text(block.text, encoding="utf-8")
        elif block.language == "bash":
            for line in block.commands:
                run(line)


def test_the_example_study_file_runs(run, tmp_path):
    study = shlex.quote(str(ROOT / "examples" / "study.toml"))
    run(f"dgpath bench --config {study} --holdout hospital-a")
    assert comparisons(tmp_path) == {
        ("coral-stain", "erm"),
        ("coral-stain", "erm+hed"),
        ("erm+hed", "erm"),
        ("masf-mmd", "erm"),
    }


def test_the_example_script_runs(run, tmp_path, capsys):
    run(shlex.join(["python", str(ROOT / "examples" / "python_api.py")]))
    assert comparisons(tmp_path) == {("smoothed", "erm"), ("coral", "erm")}
    assert "smoothed against erm: " in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES)
def test_code_that_is_only_shown_is_well_formed(page):
    commands = typer.main.get_group(app).commands
    for block in blocks(page):
        if parse := {"python": ast.parse, "toml": tomllib.loads}.get(block.language):
            parse(block.text)
        for name, rest in re.findall(r"^dgpath (\w\S*)([^|&;#\n]*)", "\n".join(block.commands), re.MULTILINE):
            known = {"--help", *(flag for parameter in commands[name].params for flag in parameter.opts)}
            assert set(re.findall(r" (--[\w-]+)", rest)) <= known, f"dgpath {name}{rest}"


def prose(path):
    return FENCE.sub("", path.read_text(encoding="utf-8"))


def anchors(path):
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    page, broken = ROOT / page, []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_every_check_is_documented():
    named = set(re.findall(r"`(\w+)`", prose(ROOT / "docs" / "plugins.md")))
    assert {check.__name__ for checks in CHECKS.values() for check in checks} <= named
