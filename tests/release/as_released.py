"""Run as a script with release 0.1 on the path: it records that release's API, and stores studies."""

import inspect
import json
import sys
from itertools import product
from pathlib import Path

import typer

import dgpath
import dgpath.testing
from dgpath.cli.app import app
from dgpath.plugin.listing import list_plugins
from slide_files import section, write_slide
from tiny_studies import attempt, read_text_table, write_features, write_manifest, write_patches

PLUGIN = '''
import os
import torch
import torch.nn.functional as F
from dgpath import StepAlgorithm

class Stacked(StepAlgorithm):
    """It relies on every site having the same number of samples."""

    name = "stacked"

    def loss(self, batch):
        if self.step == int(os.environ.get("FAIL_AT_STEP", -1)):
            raise RuntimeError("interrupted")
        features, logits = self.network(batch.inputs)
        losses = F.cross_entropy(logits, batch.labels, reduction="none")
        return torch.stack(batch.split(losses)).mean(1).max()
'''
STUDIES = {
    "features": {"algo": "masf,logistic,stacked"},
    "patches": {"algo": "coral+hed,recommended", "final": True},
    "frozen": {"algo": "dann", "frozen": True, "search": 2},
    "slides": {"algo": "coral", "size": 32, "max_patches": 4},
}


def surface():
    """Every public name, argument, member, flag and option."""
    found = set()
    for module in (dgpath, dgpath.testing):
        for name in module.__all__:
            value = getattr(module, name)
            own = {key: member for key, member in inspect.getmembers(value) if not key.startswith("_")}
            members = own if inspect.isclass(value) else {}
            found |= {name, *(f"{name}.{key}" for key in members)}
            for key, function in {"": value, **members}.items():
                if getattr(function, "__module__", "").startswith("dgpath") and inspect.isfunction(function):
                    arguments = inspect.signature(function).parameters.values()
                    found |= {
                        f"{name}.{key}({each.name}, {at * (each.kind == each.POSITIONAL_OR_KEYWORD)})"
                        for at, each in enumerate(arguments)
                    }
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"dgpath {name} {flag}" for each in command.params for flag in each.opts if flag[0] == "-"}
    for group, entries in list_plugins().items():
        for entry in entries if isinstance(entries, list) else ():
            found |= {
                f"{group}:{entry['name']}.{option['name']}" for option in [*entry["options"], {"name": ""}]
            }
    return found


def write_slides(folder):
    folder.mkdir()
    rows = ["path,site,label"]
    for number, (site, label) in enumerate(2 * list(product(("north", "south", "east"), "ab"))):
        write_slide(folder / f"{number}.svs", section(128, seed=number))
        rows.append(f"{number}.svs,{site},{label}")
    (folder / "manifest.csv").write_text("\n".join(rows))


def run(folder, name):
    data = folder / ("patches" if name == "frozen" else name) / "manifest.csv"
    flags = {"cache": folder / "cache", "checkpoint_seconds": 0, "plugins": [folder / "stacked.py"]}
    return attempt(data, out=folder / f"{name}-study", **flags | STUDIES[name])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "surface.json").write_text(json.dumps([dgpath.__version__, *surface()]))
    (folder / "stacked.py").write_text(PLUGIN)
    table = read_text_table(write_features(folder / "features"))
    write_manifest(table.query("site != 'east' or label == 'tumor'"), folder / "features")
    write_patches(folder / "patches")
    write_slides(folder / "slides")
    for name in STUDIES:
        run(folder, name)
