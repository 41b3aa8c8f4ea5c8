"""What the user asked for: flags, a study file and `--set`, as layers of one tree."""

import json
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dgpath.bench.options import PAPER, StudyOptions
from dgpath.data.table_options import TableOptions
from dgpath.errors import InputError, unknown_name
from dgpath.plugin.base import fields_of
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings, Tree, merge

SECTIONS = ("study", "train", "tile", "table", "slurm", "arms")
_MAX_STUDY_FILE = 2**20
# Flags that are short for an option in another section.
_SECTION_OF = {
    **dict.fromkeys(fields_of(StudyOptions), "study"),
    **dict.fromkeys(("steps", "batch_size"), "train"),
    **dict.fromkeys(("sampler", "size", "mpp", "level", "max_patches", "regions"), "tile"),
    **dict.fromkeys(fields_of(TableOptions), "table"),
}
_PATH_KEYS = {
    "study": ("data", "weights", "plugins", "out", "cache", "store"),
    "tile": ("regions",),
    "table": ("clinical", "root"),
}


def as_tree(values: Mapping[str, Any]) -> Tree:
    """Flag names, dotted paths and tables alike, filed under their sections."""
    layers = []
    for key, value in values.items():
        if "." in key or isinstance(value, Mapping):
            layers.append({key: value})
            continue
        name = key.lower().replace("-", "_")
        if name not in _SECTION_OF:
            raise unknown_name("study option", key, _SECTION_OF)
        layers.append({_SECTION_OF[name]: {name: value}})
    return merge(*layers)


def read_study_file(path: Path) -> Tree:
    """A TOML study file. Its paths are relative to it."""
    try:
        if path.stat().st_size > _MAX_STUDY_FILE:
            raise InputError(f"The study file {path} is over the limit of 1 MiB. Check the path.")
        tree = as_tree(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read the study file {path} ({error.strerror}). Check the path.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The study file {path} is not TOML in UTF-8 ({error}). Mend it.") from error

    def anchored(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(key, each) for each in value]
        names = {"data": registry().names("dataset"), "weights": ("pretrained", "none")}.get(key, ())
        return (
            str(path.parent / Path(value).expanduser())
            if isinstance(value, str) and value not in names
            else value
        )

    for section, keys in _PATH_KEYS.items():
        options = tree.get(section, {})
        options.update({key: anchored(key, options[key]) for key in keys if key in options})
    return tree


@dataclass(frozen=True)
class Request:
    """Layers of settings, of which later ones win: the dataset's, the preset's, an algorithm's, the user's."""

    user: tuple[Tree, ...]
    dataset: Tree = field(default_factory=dict)

    @classmethod
    def of(cls, study_file: Path | None, *given: Mapping[str, Any]) -> "Request":
        """Also loads the plugin files, since settings may name what they define."""
        layers = (read_study_file(study_file) if study_file else {}, *map(as_tree, given))
        for layer in layers:
            for file in StudyOptions(**layer.get("study", {})).plugins:
                registry().add(file)
            if {"mpp", "level"} <= layer.get("tile", {}).keys():
                raise InputError("--mpp and --level both set the resolution. Give one of them.")
        return cls(layers)

    def for_dataset(self, settings: Mapping[str, Any]) -> "Request":
        return replace(self, dataset=as_tree(settings))

    def settings(
        self, defaults: Mapping[str, Any] | None = None, arm: Mapping[str, Any] | None = None
    ) -> Settings:
        is_paper = merge(self.dataset, *self.user).get("study", {}).get("preset") == "paper"
        preset = as_tree(PAPER) if is_paper else {}
        return Settings(
            self.dataset, preset, as_tree(defaults or {}), *self.user, arm or {}, sections=SECTIONS
        )

    def chosen(self, arm: Mapping[str, Any] | None = None) -> Settings:
        """Only what the user set."""
        return Settings(*self.user, arm or {}, sections=SECTIONS)

    @property
    def options(self) -> StudyOptions:
        return self.settings().build(StudyOptions)

    @property
    def command(self) -> str:
        """A shell line that asks for the same study."""
        words = ["dgpath", "bench"]
        for path, value in _leaves(merge(*self.user)):
            text = str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)
            words += ["--set", f"{path}={text}"]
        return shlex.join(words)


def _leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from (
            _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]
        )
