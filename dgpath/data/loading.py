"""From whatever the user has to a cohort."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgpath.data.cleaning import MISSING, drop_repeats, file_numbers, merge_spellings, name_slides
from dgpath.data.cohort import Cohort, ItemKind
from dgpath.data.discovery import KNOWN_SUFFIXES, kind_of
from dgpath.data.folders import read_folder, unlabelled_rows
from dgpath.data.manifest import read_manifest
from dgpath.data.table_options import TableOptions
from dgpath.data.wording import counted, some
from dgpath.errors import InputError, unknown_name
from dgpath.files import default_cache
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings


def load_cohort(
    data: str | Path | pd.DataFrame,
    *,
    labelled: bool = True,
    kind: ItemKind | None = None,
    settings: Settings | None = None,
    cache: Path | None = None,
    allow_missing: bool = False,
    **table_options: Any,
) -> Cohort:
    """The cohort in a table, in ``<site>/<class>/`` folders, or under a dataset's name.

    With ``labelled=False`` it needs no label or site, and also takes one file or any folder of files.
    ``kind`` says what the files are, where their suffixes and sizes should not decide. ``table_options`` are
    ``path_column``, ``label_column``, ``site_column``, ``patient_column``, ``slide_column``, ``clinical`` and
    ``root``. Missing patches and features are an error unless ``allow_missing``; where any file is missing,
    ``items`` has a true-or-false column ``missing``.
    """
    settings = settings or Settings()
    given = {key: value for key, value in {**table_options, "kind": kind}.items() if value is not None}
    options = TableOptions(**settings.section("table") | given)
    if isinstance(data, pd.DataFrame):
        cohort = _from_files(data, options, labelled)
    elif named := _from_dataset(data, settings, cache or default_cache()):
        cohort = replace(
            named, items=_mark_missing(named.items, file_numbers(named.items["path"].to_numpy()))
        )
    else:
        cohort = _from_files(Path(data).expanduser(), options, labelled)
    if "missing" in cohort.items and cohort.kind != "slides" and not allow_missing:
        missing = cohort.items.loc[cohort.items["missing"], "path"]
        raise InputError(
            f"Cannot find {len(missing):,} of {counted(len(cohort.items), 'file')}: {some(missing)}. "
            "Paths are relative to the table, or to --root; `dgpath inspect` lists the missing ones."
        )
    return cohort


def _from_dataset(data: str | Path, settings: Settings, cache: Path) -> Cohort | None:
    """The cohort of the dataset plugin that ``data`` names or whose folder it is, if there is one."""
    path, names = Path(data).expanduser(), registry().names("dataset")
    # `--out demo` must not change what `--data demo` means; `./demo` names the folder.
    if isinstance(data, str) and data in names and not _holds_data(path):
        return settings.create("dataset", data).load(cache / "datasets" / data)
    if not path.exists():
        if str(data) in names:
            return _from_dataset(str(data), settings, cache)
        hint = f" {unknown_name('dataset', str(data), names)}" if path.stem == str(data) else ""
        raise InputError(f"There is no file or folder {data}. Check the path.{hint}")
    if path.name == "metadata.csv":  # A dataset's own table stands for its folder.
        path = path.parent
    name = _recognising_dataset(path)
    return settings.create("dataset", name).load(path.resolve()) if name else None


def _holds_data(path: Path) -> bool:
    return (path / "manifest.csv").is_file() or _recognising_dataset(path) is not None


def _recognising_dataset(path: Path) -> str | None:
    for name in registry().names("dataset") if path.is_dir() else ():
        with suppress(Exception):  # A broken plugin must not stand between users and their own folders.
            if registry().get("dataset", name)().recognises(path):
                return name
    return None


def _from_files(data: Path | pd.DataFrame, options: TableOptions, labelled: bool) -> Cohort:
    warnings: list[str] = []
    name = "table" if isinstance(data, pd.DataFrame) else _name_of(data.resolve())
    if isinstance(data, Path) and labelled and (data / "manifest.csv").is_file():
        data = data / "manifest.csv"
    if isinstance(data, Path) and data.is_dir():
        rows = read_folder(data, options.kind, labelled, warnings)
    elif isinstance(data, Path) and data.suffix.lower() in KNOWN_SUFFIXES:
        if labelled:
            raise InputError(
                f"{data} is one file, with no label or site. Give a manifest with the columns path, label "
                "and site, or a folder of <site>/<class>/ folders."
            )
        rows = unlabelled_rows([data.name], [str(data.parent.resolve() / data.name)])
    else:
        rows = read_manifest(data, options, labelled, warnings)

    kind = kind_of(rows["path"].to_numpy(), options.kind)
    if kind != "patches" and isinstance(data, Path) and data.is_dir():
        rows["slide"] = ""  # A folder within a class names the slide of patches only.
    rows = merge_spellings(rows[["id", "path", "site", "label", "patient", "slide", "mpp"]], warnings)
    numbers = file_numbers(rows["path"].to_numpy())
    rows = drop_repeats(_mark_missing(rows, numbers), numbers, warnings)
    rows = name_slides(rows, kind != "patches", warnings)
    return Cohort(name, kind, rows.reset_index(drop=True).infer_objects(), warnings)


def _name_of(path: Path) -> str:
    return path.parent.name if path.name == "manifest.csv" else path.name


def _mark_missing(rows: pd.DataFrame, numbers: np.ndarray) -> pd.DataFrame:
    missing = numbers == MISSING
    return rows.assign(missing=missing) if missing.any() else rows
