"""Finding, listing and setting plugins, through the commands."""

import json
import subprocess
import sys

import pytest

import dgpath
from dgpath.plugin.hookspecs import KINDS
from slide_files import write_slide

MEDIAN = '''
import numpy as np
from dgpath import Aggregator, Uniform, option

class Median(Aggregator):
    """The [bold]median[/bold] patch."""

    name = "median"
    floor: float = option(0.1, "Added to each score", search=Uniform(0, 1), ge=0)

    def aggregate(self, probabilities):
        scores = np.median(probabilities, axis=0) + self.floor
        return scores / scores.sum()
'''
HOOK = """
from dgpath import hookimpl

@hookimpl
def {hook}(register):
    register({reference!r}, {name!r})
"""


def listing(cli, *arguments):
    done = cli("plugins", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def test_every_plugin_is_listed_with_its_origin_and_documented_options(cli):
    found = listing(cli)
    assert not found["broken"]
    assert by_name(found["algorithms"])["masf"]["origin"] == f"dgpath {dgpath.__version__}"
    assert by_name(by_name(found["algorithms"])["masf"]["options"])["alignment"]["part"] == "alignment"
    assert {"study", "train"} <= by_name(found["sections"]).keys()
    text = cli("plugins").stdout
    for plural in KINDS.values():
        assert found[plural]
        for entry in (entry for entry in found[plural] if entry["origin"].startswith("dgpath ")):
            assert entry["description"]
            assert f"{entry['name']}  {entry['origin']}" in text
            for option in entry["options"]:
                assert option["help"]
                assert f"{entry['name']}.{option['name']}=" in text


def test_a_name_lists_each_kind_that_has_it(cli):
    both, one = listing(cli, "coral"), listing(cli, "alignment:coral")
    assert [plural for plural in KINDS.values() if both[plural]] == ["algorithms", "alignment_losses"]
    assert [plural for plural in KINDS.values() if one[plural]] == ["alignment_losses"]


def test_a_file_adds_its_plugins_for_one_command(cli, tmp_path):
    file = tmp_path / "my plugins.py"
    file.write_text(MEDIAN)
    (entry,) = listing(cli, "median", "--plugin", file)["aggregators"]
    assert entry["origin"] == str(file)
    assert entry["options"] == [
        {
            "name": "floor",
            "type": "float",
            "part": None,
            "default": 0.1,
            "help": "Added to each score",
            "bounds": {"ge": 0},
            "search": "0 to 1",
        }
    ]
    assert "The [bold]median[/bold] patch." in cli("plugins", "median", "--plugin", file).stdout
    assert cli("check-plugin", "median", "--plugin", file).returncode == 0
    assert cli("plugins", "median").returncode == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "is not a Python file"),
        ("x = 1", "defines no plugin"),
        ("x = 1\nimport not_there", "fails to import at line 2 (ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        (MEDIAN.replace('"median"', '"mean"'), "The aggregator name 'mean' is taken by dgpath"),
        (MEDIAN.replace('"median"', '"a+b"'), "needs a name of letters"),
    ],
    ids=["missing", "empty", "bad import", "bad syntax", "taken name", "bad name"],
)
def test_a_wrong_file_is_refused(cli, tmp_path, source, message):
    if source:
        (tmp_path / "wrong.py").write_text(source)
    done = cli("plugins", "--plugin", tmp_path / "wrong.py")
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_there", "not_there"),
        ("raise SystemExit('no licence')", "no licence"),
        (HOOK.format(hook="register_aggregator", reference="median:Median", name="bad"), "unknown hook"),
        (HOOK.format(hook="register_aggregators", reference="not_there:Bad", name="bad"), "not_there"),
        (HOOK.format(hook="register_aggregators", reference="pathlib:Path", name="bad"), "must derive from"),
        (HOOK.format(hook="register_aggregators", reference="median:Median", name="mean"), "is taken by"),
    ],
    ids=["bad import", "exits", "misspelt hook", "bad reference", "wrong class", "taken name"],
)
def test_a_broken_package_is_reported_and_the_rest_work(cli, install, tmp_path, source, cause):
    (tmp_path / "median.py").write_text(
        MEDIAN + HOOK.format(hook="register_aggregators", reference="median:Median", name="median")
    )
    (tmp_path / "faulty.py").write_text(source)
    install("a-faulty-one", "faulty", tmp_path)
    install("a-sound-one", "median", tmp_path)

    found = listing(cli)
    (broken,) = found["broken"]
    assert broken["origin"] == "a-faulty-one 1.0"
    assert cause in broken["error"]
    assert by_name(found["aggregators"])["median"]["origin"] == "a-sound-one 1.0"
    assert by_name(found["aggregators"])["mean"]["origin"].startswith("dgpath ")
    assert f"Warning: {broken['error']}" in cli("plugins").stdout
    assert cli("check-plugin", "median").returncode == 0

    asked = cli("check-plugin", "bad")
    assert asked.returncode == 2
    assert "a-faulty-one 1.0" in asked.stderr
    assert cause in asked.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plugins masff", "Did you mean 'masf'?"),
        ("plugins algoritm:masf", "Did you mean 'algorithm'?"),
        ("check-plugin masf --set masf.iner_lr=1", "Did you mean 'inner_lr'?"),
        ("check-plugin masf --set masf.metric.margn=1", "Did you mean 'margin'?"),
        ("check-plugin masf --set masf.alignment=corral", "Did you mean 'coral'?"),
        ("check-plugin masf --set mafs.inner_lr=1", "Did you mean 'masf'?"),
        ("check-plugin masf --set train.stepps=1", "Did you mean 'steps'?"),
        ("check-plugin masf --set masf.inner_lr=fast", "masf.inner_lr cannot be 'fast'"),
        ("check-plugin masf --set inner_lr", "--set takes NAME.KEY=VALUE"),
        ("bench --algo masf --set masf.iner_lr=1", "Did you mean 'inner_lr'?"),
    ],
)
def test_a_wrong_name_or_value_gets_the_fix(cli, arguments, message):
    done = cli(*arguments.split())
    assert done.returncode == 2
    assert message in done.stderr


def test_help_tile_and_inspect_never_import_torch(tmp_path):
    write_slide(tmp_path / "a.svs")
    (tmp_path / "slides.csv").write_text("path,label,site\na.svs,tumor,north\n")
    script = """
import sys
from dgpath.cli.app import app

for line in ("--help", "bench --help", "tile slides.csv --out tiles --size 64 --workers 1",
             "inspect slides.csv", "new-plugin my-method"):
    assert not app(line.split(), standalone_mode=False), line
    assert "torch" not in sys.modules, line
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ",ok," in (tmp_path / "tiles" / "slides.csv").read_text()
