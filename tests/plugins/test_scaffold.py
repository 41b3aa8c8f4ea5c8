import json
import shlex
import subprocess
import sys
import tomllib

import pytest

from dgpath.plugin.hookspecs import KINDS

SHORT = "--set demo.patients=2 --max-patches 4 --steps 2 --holdout hospital-a --workers 1 --no-report"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_kinds_package_passes_its_own_test(cli, tmp_path):
    for kind in KINDS:
        assert cli("new-plugin", f"my-{kind}", "--kind", kind).returncode == 0
    # One process for all, which imports torch once.
    script = "import pytest, sys; sys.exit(max(pytest.main([folder, '-q']) for folder in sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count(" passed") == len(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_the_command_that_it_suggests_works_once_it_is_installed(cli, install, tmp_path, kind):
    suggested = cli("new-plugin", "My_Idea-2", "--kind", kind).stdout.splitlines()[-1]
    project = tomllib.loads((tmp_path / "My_Idea-2" / "pyproject.toml").read_text())["project"]
    (module,) = project["entry-points"]["dgpath"].values()
    install(project["name"], module, tmp_path / "My_Idea-2" / "src")

    (entry,) = json.loads(cli("plugins", "My_Idea-2", "--json").stdout)[KINDS[kind]]
    assert entry["origin"] == "dgpath-My_Idea-2 1.0"
    short = SHORT.replace("--holdout hospital-a", "") if kind == "protocol" else SHORT
    done = cli(*shlex.split(f"{suggested} {short}" if " bench " in suggested else suggested)[1:])
    assert done.returncode == 0, done.stdout + done.stderr
    if kind != "dataset":
        assert "My_Idea-2" in (tmp_path / "dgpath-out" / "results.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my method"], "cannot name a plugin"),
        (["sub/folder"], "cannot name a plugin"),
        (["2fast"], "cannot name a plugin"),
        (["masf"], "taken by the algorithm"),
        (["train"], "taken by a section"),
        (["lambda"], "keyword"),
        (["numpy"], "would shadow"),
        (["mine"], "exists already"),
        (["idea", "--kind", "transfrom"], "Did you mean 'transform'?"),
    ],
)
def test_a_wrong_name_is_refused_and_nothing_is_written(cli, tmp_path, arguments, message):
    (tmp_path / "mine").mkdir()
    done = cli("new-plugin", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]
