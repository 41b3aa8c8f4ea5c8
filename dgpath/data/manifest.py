"""A manifest's rows under dgpath's column names, with a clinical table joined."""

from pathlib import Path

import numpy as np
import pandas as pd

from dgpath.data.cleaning import spelling_key
from dgpath.data.discovery import locate
from dgpath.data.table_options import TableOptions
from dgpath.data.tables import column_key, read_table, table_from_frame
from dgpath.data.wording import PLACEHOLDERS, counted, some
from dgpath.errors import InputError, unknown_name

USUAL_NAMES = {
    "path": (
        "path",
        "file_path",
        "slide_path",
        "image_path",
        "patch_path",
        "filename",
        "file",
        "image",
        "wsi",
    ),
    "slide": ("slide", "slide_id", "slide_name"),
    "patient": ("patient", "patient_id", "case_id", "case", "subject_id", "subject"),
    "label": ("label", "class", "category", "diagnosis", "subtype", "target"),
    "site": ("site", "site_id", "hospital", "center", "centre", "institution", "domain"),
    "mpp": ("mpp",),
}


def read_manifest(
    data: Path | pd.DataFrame, options: TableOptions, labelled: bool, warnings: list[str]
) -> pd.DataFrame:
    """The columns of `Cohort.items`, indexed by row number, with ``id`` the name as given."""
    source = str(data) if isinstance(data, Path) else "the table"
    named = {role: name for role in USUAL_NAMES if (name := getattr(options, f"{role}_column", None))}
    rows, header = _read_roles(data, source, named)
    if "path" not in rows and "slide" not in rows:
        raise _no_column("path", source, named, header)
    if options.clinical:
        if "patient" not in rows:
            raise _no_column("patient", source, named, header)
        rows, more = _join_clinical(rows, options.clinical.expanduser(), named, labelled, warnings)
        header, source = header + more, f"{source} with {options.clinical}"
    for role in (*named, *(("label", "site") if labelled else ())):
        if role not in rows:
            raise _no_column(role, source, named, header)

    rows = rows.rename(columns={"path": "id"}) if "path" in rows else rows.assign(id=rows["slide"])
    if labelled and (unlabelled := rows["label"] == "").any():
        if unlabelled.all():
            raise InputError(f"No row of {source} has a label. Fill them in, or use --label-column.")
        warnings.append(
            f"Left out {counted(unlabelled.sum(), 'row')} with no label "
            f"(row {some(rows.index[unlabelled])}). The scores speak of the rest only."
        )
        rows = rows[~unlabelled]
    for column, what in {"id": "file", **({"site": "site"} if labelled else {})}.items():
        if len(gaps := rows.index[rows[column] == ""]):
            raise InputError(f"{source} has no {what} in row {some(gaps)}. Fill it in, or delete the row.")

    rows = rows.assign(**{role: "" for role in ("site", "label", "patient", "slide") if role not in rows})
    folder = options.root or (data.parent if isinstance(data, Path) else Path())
    if not folder.expanduser().is_dir():
        raise InputError(f"--root {folder} is not a folder. Check the path.")
    paths = locate(rows["id"].to_numpy(), rows["site"].to_numpy(), folder, bool(options.root), options.kind)
    return rows.assign(
        path=np.array(paths, dtype=object), mpp=_resolutions(rows["mpp"], source) if "mpp" in rows else np.nan
    )


def _read_roles(
    data: Path | pd.DataFrame, source: str, named: dict[str, str]
) -> tuple[pd.DataFrame, list[str]]:
    """The table's columns under the names of their roles, and its own header."""
    taken = {column_key(name) for name in named.values()}
    choices = {
        role: [column_key(named[role])]
        if role in named
        else [k for k in map(column_key, usual) if k not in taken]
        for role, usual in USUAL_NAMES.items()
    }
    keys = [key for each in choices.values() for key in each]
    table = read_table(data, keys) if isinstance(data, Path) else table_from_frame(data, keys)
    header = table.attrs.pop("header")
    if table.empty and len(table.columns):
        raise InputError(f"{source} has no rows below its header. Check that it is the right table.")
    columns = {}
    for role, each in choices.items():
        found = [key for key in each if key in table]
        if len(found) > 1 and found[0] != role and role in ("label", "site"):
            titles = " or ".join(f"'{title}'" for title in header if column_key(title) in found)
            raise InputError(f"The {role} in {source} could be {titles}. Choose with --{role}-column.")
        if found:
            columns[role] = table[found[0]]
    return pd.DataFrame(columns, copy=False), header


def _no_column(role: str, source: str, named: dict[str, str], header: list[str]) -> InputError:
    if role in named:
        return InputError(f"--{role}-column, in {source}: {unknown_name('column', named[role], header)}")
    elsewhere = ", or join a table that has it with --clinical" if role in ("label", "site") else ""
    return InputError(
        f"{source} has no {role} column. Its columns: {some(header, 30)}. "
        f"Call one '{role}' or name it with --{role}-column{elsewhere}."
    )


def _join_clinical(
    rows: pd.DataFrame, path: Path, named: dict[str, str], labelled: bool, warnings: list[str]
) -> tuple[pd.DataFrame, list[str]]:
    """``rows`` with the label and site that they lack, and the clinical table's header."""
    clinical, header = _read_roles(path, str(path), named)
    if "patient" not in clinical:  # The two tables may call it differently.
        clinical, header = _read_roles(path, str(path), {r: n for r, n in named.items() if r != "patient"})
    if "patient" not in clinical:
        raise _no_column("patient", str(path), named, header)
    clinical = clinical[clinical["patient"] != ""]
    patients, keys = clinical["patient"].map(spelling_key), rows["patient"].map(spelling_key)
    absent = ~keys.isin(patients)
    if absent.all():
        raise InputError(
            f"No patient of the manifest ({some(rows['patient'].unique())}) is in {path} "
            f"({some(clinical['patient'].unique())}). Write the ids alike, or use --patient-column."
        )
    for role in ("label", "site"):
        if role not in clinical:
            continue
        stated = clinical.loc[(clinical[role] != "") & patients.isin(keys), role]
        values = stated.groupby(patients)
        if len(torn := stated.index[stated.map(spelling_key).groupby(patients).transform("nunique") > 1]):
            same = torn[patients[torn] == patients[torn[0]]]
            raise InputError(
                f"Rows {some(same)} of {path} give patient '{clinical['patient'][torn[0]]}' different "
                f"{role}s. Keep one, or put the {role} in the manifest."
            )
        joined = keys.map(values.first()).fillna("")
        own = rows.get(role, joined)
        differs = (own != "") & (joined != "") & (own.map(spelling_key) != joined.map(spelling_key))
        if differs.any():
            warnings.append(
                f"The manifest and {path.name} give different {role}s in row {some(rows.index[differs])} of "
                "the manifest. The manifest's are used."
            )
        rows = rows.assign(**{role: own.where(own != "", joined)})
    if labelled and "label" in rows and "site" in rows:
        absent &= (rows["label"] == "") | (rows["site"] == "")
        if absent.any():
            warnings.append(
                f"Left out {counted(absent.sum(), 'row')} whose patient is not in {path.name} "
                f"({some(rows['patient'][absent].unique())}). The scores speak of the rest only."
            )
        rows = rows[~absent]
    return rows, header


def _resolutions(texts: pd.Series, source: str) -> pd.Series:
    """µm per pixel. No resolution is in the thousands, so a comma is a decimal one."""
    numbers = {}
    for text in texts.unique():
        is_gap = not text or text.casefold() in PLACEHOLDERS
        numbers[text] = np.nan if is_gap else pd.to_numeric(text.replace(",", "."), errors="coerce")
        if not is_gap and not 0 < numbers[text] < 100:
            raise InputError(
                f"Row {texts.index[texts == text][0]} of {source} has mpp '{text}'. "
                "Give µm per pixel as a plain number, such as 0.25, or leave it empty."
            )
    return texts.map(numbers).astype(float)
