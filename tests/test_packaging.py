"""dgpath, installed as users install it, in environments that have never seen the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from doc_pages import ROOT, blocks
from tiny_studies import write_features

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
TOOLS = ["hatchling", "pip", "setuptools"]
MAIN_JOB = "dgpath bench --algo masf --backbone alexnet"
SHORT = " --set demo.patients=2 --max-patches 4 --steps 2 --batch-size 18 --holdout hospital-a --no-report"


def installed_closure(requirements):
    """The installed distributions that requirements need, directly or not."""
    found, waiting = {}, [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        package = distribution(wanted.name)
        for extra in ("", *wanted.extras):
            if (package.name, extra) not in found:
                found[package.name, extra] = package
                needs = map(Requirement, package.requires or ())
                waiting += [
                    need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})
                ]
    return found.values()


class Environment:
    """A new virtual environment. To save gigabytes, the declared dependencies are links to this one's.

    Nothing else is linked, so that an undeclared dependency fails here as it would for a user.
    """

    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "venv"
        venv.create(self.prefix, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.prefix}))
        for package in installed_closure(DEPENDENCIES + TOOLS):
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (self.packages / top).exists():
                    (self.packages / top).symlink_to(package.locate_file(top))
        self.variables = os.environ | {
            "GIT_ALLOW_PROTOCOL": "file",  # No command of the manual may reach a real repository.
            "PATH": f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
        }
        assert self.run("python -c \"import importlib.util as u; print(u.find_spec('dgpath'))\"") == "None\n"

    def run(self, line):
        program, *arguments = shlex.split(line)
        if program == "pip":  # It must never download, nor upgrade a package through a link.
            arguments += ["--no-index", "--no-deps", "--no-build-isolation"]
        start = ["python", "-m", program] if program == "pip" else [program]
        return output_of(*start, *arguments, cwd=self.folder, env=self.variables)

    def install(self, target):
        self.run(f"pip install {shlex.quote(str(target))}")

    def install_dgpath(self, target):
        self.install(target)
        files = self.run("python -c 'import dgpath, dgpath_plugins as p; print(dgpath.__file__, p.__file__)'")
        assert files == f"{self.packages}/dgpath/__init__.py {self.packages}/dgpath_plugins/__init__.py\n"

    def verdicts(self):
        results = json.loads((self.folder / "dgpath-out" / "results.json").read_text())
        assert not results["failures"]
        assert {each["verdict"] for each in results["comparisons"]} <= {
            "better",
            "worse",
            "indistinguishable",
        }
        return {(each["algo"], each["baseline"]) for each in results["comparisons"]}


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as a git repository, with changes that are not committed yet."""
    folder = tmp_path / "repository"
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message=Snapshot"]):
        output_of("git", *command, cwd=folder)
    return folder


def test_the_wheel_runs_the_main_job_and_a_third_party_package(repository, tmp_path):
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in (repository / "dgpath", repository / "plugins" / "dgpath_plugins")
        for path in package.rglob("*")
        if path.is_file()
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == sources

    environment, example = Environment(tmp_path), repository / "examples" / "dgpath-prototypes"
    environment.install_dgpath(wheel)
    environment.install(example)
    shutil.rmtree(repository)

    listing = json.loads(environment.run("dgpath plugins --json"))
    origins = {each["name"]: each["origin"] for each in listing["algorithms"] + listing["transforms"]}
    assert origins["prototypes"] == origins["defocus"] == "dgpath-prototypes 0.1.0"
    assert not listing["broken"]

    environment.run(f"{MAIN_JOB} --algo prototypes --set train.augment=defocus --workers 1 {SHORT}")
    assert environment.verdicts() == {("masf", "erm"), ("prototypes", "erm")}


def test_a_git_url_runs_the_tutorial(repository, tmp_path):
    environment = Environment(tmp_path)
    environment.install_dgpath(f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    write_features(tmp_path / "features")
    tasks = (f'[tasks.{name}]\ndata = "features/manifest.csv"\n' for name in ("one", "other"))
    (tmp_path / "suite.toml").write_text("".join(tasks))
    small_suite = "--suite suite.toml --holdout north --seeds 1 --steps 2 --workers 1 --no-report"
    for block in blocks("docs/plugins.md"):
        if block.title:
            (tmp_path / block.title).write_text(block.text)
        # test_docs.py runs the checks, and test_scaffold.py a package's own test.
        for line in (line for line in block.commands if not line.startswith(("dgpath check", "pytest"))):
            last = environment.run(line.replace("--suite tcga-10", small_suite))
    assert environment.verdicts() == {("worst-site", "erm")}
    assert "dgpath-worst-site 0.1.0" in last
    assert "worst-site.share=0.5" in last
