"""A cohort's rows from the names of its folders."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from dgpath.data.cohort import ItemKind
from dgpath.data.discovery import choose_files, suffix_of, walk
from dgpath.data.wording import counted, some
from dgpath.errors import InputError
from dgpath.slides.discovery import find_slides


def read_folder(folder: Path, kind: ItemKind | None, labelled: bool, warnings: list[str]) -> pd.DataFrame:
    """The columns of `Cohort.items` for ``<site>/<class>/[<slide>/]file``, or unlabelled for any folder."""
    base = str(folder.resolve()).rstrip("/") + "/"
    found = list(walk(base))
    placed = [path for path in found if not labelled or path.count("/", len(base)) >= 2]
    if found and not placed:
        raise InputError(
            f"{folder} has no <site>/<class>/ folders: it holds files such as {found[0][len(base) :]}. "
            "Arrange them so, or give a manifest with the columns path, label and site."
        )
    paths = choose_files(placed, kind)
    if not paths:
        raise InputError(f"{folder} holds no {kind or 'slides, patches or features'}. Check the path.")
    if len(paths) < len(found):
        left = sorted(path[len(base) :] for path in set(found).difference(paths))
        why = "outside <site>/<class>/ or of another kind" if labelled else "of another kind"
        warnings.append(f"Left out {counted(len(left), 'file')} {why} than the rest: {some(left)}.")
    if any(suffix_of(path) == ".dcm" for path in paths):  # A DICOM slide is several files.
        firsts = {str(path) for path in find_slides([Path(base)], skip=Path(base)).values()}
        paths = [path for path in paths if suffix_of(path) != ".dcm" or path in firsts]
    rows = unlabelled_rows([path[len(base) :] for path in paths], paths)
    if labelled:
        for depth, role in enumerate(("site", "label", "slide")):
            names = (name.split("/")[:-1] for name in rows["id"].to_numpy())
            rows[role] = [sys.intern(each[depth].strip()) if depth < len(each) else "" for each in names]
    return rows


def unlabelled_rows(names: list[str], paths: list[str]) -> pd.DataFrame:
    blanks = dict.fromkeys(("site", "label", "patient", "slide"), "")
    return pd.DataFrame({"id": names, "path": paths, **blanks, "mpp": np.nan}, index=range(1, len(paths) + 1))
