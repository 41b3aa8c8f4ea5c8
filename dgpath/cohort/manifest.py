"""A cohort's rows under the table options, from a manifest or from a cohort that a program has made."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dgpath.cohort import clinical
from dgpath.cohort.cohort import Cohort, leave_out
from dgpath.cohort.discovery import locate
from dgpath.cohort.feature_table import GivenFeatures, advice_on_columns, name_rows
from dgpath.cohort.options import TableOptions
from dgpath.cohort.outcomes import check_classes, empty_gaps, read_outcomes
from dgpath.cohort.patients import identify_patients
from dgpath.cohort.selection import LISTED_SITE, keep_listed_sites, select
from dgpath.cohort.targets import TARGETS
from dgpath.messages import InputError, quoted, some
from dgpath.tables.columns import Table, first_filled, read_roles, require_named, titles_named
from dgpath.tables.ids import tcga_patient
from dgpath.tables.reading import as_text
from dgpath.tables.titles import find_column, no_column
from dgpath.tables.values import events_in_words, gaps_in, map_distinct, may_be_gap


def read_manifest(
    data: Path | pd.DataFrame, options: TableOptions, labelled: bool, given: GivenFeatures | None
) -> Cohort:
    """The chosen rows, indexed by row number, with ``id`` the name as given. Their kind is not yet known."""
    task = options.task or "classification"
    named, outcome = options.named_columns(task), TARGETS[task].columns
    roles = ("path", "slide", "patient", *outcome, "site", "mpp")
    warnings: list[str] = []
    if given:
        table, features = given.take_from(read_roles(data, named, (*roles, "id"), numbers=given.is_column))
    else:
        table = read_roles(data, named, roles)
    require_named({role: named[role] for role in ("path", "slide") if role in named}, [table])
    table.rows = name_rows(table) if given else table.rows.assign(id=_file_names(table))

    tables = [table]
    if options.clinical:
        tables.append(read_roles(options.clinical.expanduser(), named, roles, spare=table.titles))
    require_named(named, tables)
    table = _join_manifest(table, tables[1], warnings) if options.clinical else table
    for role in (*outcome, "site") if labelled else ():
        if role not in table.rows:
            raise _no_usual_column(role, *tables)

    rows = table.rows
    rows = rows.assign(**{role: "" for role in ("site", "label", "patient", "slide") if role not in rows})
    rows = keep_listed_sites(rows, options)
    cohort = Cohort(table.source, "slides", rows, warnings, covariates=table.others, titles=table.titles)
    cohort = _choose_rows(cohort, options, task, labelled, has_new_outcome=True)

    rows = cohort.items
    if len(gaps := rows.index[rows["id"] == ""]):
        raise InputError(f"{table.source} has no file in row {some(gaps)}. Fill it in, or delete the row.")
    paths = features.write_files(rows["id"]) if given else _find_files(cohort, data, options)
    mpp = _resolutions(rows["mpp"], table.source) if "mpp" in rows else np.nan
    rows = rows.assign(path=np.array(paths, dtype=object), mpp=mpp)
    covariates, titles = cohort.covariates.copy(deep=False), features.titles if given else ()
    return replace(cohort, items=rows, covariates=covariates, feature_titles=titles)


def refine_cohort(cohort: Cohort, options: TableOptions, labelled: bool) -> Cohort:
    """A copy of ``cohort`` under ``task``, ``where``, ``merge``, ``clinical`` and the columns' names.

    With none of them it has the same rows. Apply the options once: a merged value is gone the second time.
    """
    task, warnings = options.task or cohort.task, list(cohort.warnings)
    texts = {str(title): map_distinct(cells, as_text) for title, cells in cohort.covariates.items()}
    covariates, items = pd.DataFrame(texts, cohort.items.index), identify_patients(cohort.items, warnings)
    cohort = replace(cohort, items=items, covariates=covariates, warnings=warnings)
    named = options.named_columns(task)
    if task == cohort.task and not (named or options.where or options.merge or options.clinical):
        return cohort

    numbers = pd.RangeIndex(1, len(covariates) + 1)
    cohort = replace(cohort, items=items.set_axis(numbers), covariates=covariates.set_axis(numbers))
    if options.clinical:
        # Each column of the clinical table becomes a covariate, which a flag can then give a role.
        table = read_roles(options.clinical.expanduser(), named, ["patient"])
        own = Table(cohort.name, cohort.items, cohort.covariates, dict(cohort.titles), cohort.column_names)
        joined = clinical.join(own, table, warnings)
        cohort = replace(cohort, items=joined.rows, covariates=joined.others)
        named = {role: name for role, name in named.items() if role not in table.rows}
    for role in TARGETS[task].columns if task != cohort.task else ():
        is_filled = role == "label" and cohort.items["label"].any()
        if role not in named:
            usual = None if is_filled else find_column(role, cohort.covariates.columns, named, cohort.name)
            named[role] = usual or role
    cohort, taken = _take_columns(cohort, named, task)
    truth = {role: map_distinct(cohort.items[role], as_text) for role in TARGETS[task].columns}
    cohort = replace(cohort, items=cohort.items.assign(**truth))
    cohort = _choose_rows(cohort, options, task, labelled, has_new_outcome=bool(taken & {"label", "event"}))
    if labelled and "label" in named:
        check_classes(cohort, refuse=options.task is None)
    items = identify_patients(cohort.items, cohort.warnings).reset_index(drop=True)
    return replace(cohort, items=items, covariates=cohort.covariates.reset_index(drop=True))


def with_features(cohort: Cohort, given: GivenFeatures) -> Cohort:
    """A ready ``cohort`` of slides with the ``given`` features in place of its own files."""
    numbers = pd.RangeIndex(1, len(cohort.items) + 1)
    items, covariates = cohort.items.set_axis(numbers), cohort.covariates.set_axis(numbers)
    table, features = given.take_from(Table(cohort.name, items, covariates, {}, cohort.column_names))
    items = items.drop(columns="missing", errors="ignore")
    items = items.assign(path=features.write_files(items["id"]), slide=items["id"])
    return replace(
        cohort,
        kind="features",
        items=items.reset_index(drop=True),
        covariates=table.others.reset_index(drop=True),
        feature_titles=features.titles,
    )


def _choose_rows(
    cohort: Cohort, options: TableOptions, task: str, labelled: bool, *, has_new_outcome: bool
) -> Cohort:
    """Apply ``--where`` and ``--merge``, read the outcome, and leave out the rows that cannot be used.

    A new outcome is as the user's table spells it. A ready cohort's own has been read once already.
    """
    # With --merge the user has said what each value of the event means, whatever the column's title.
    merged = {cohort.find_column(rule.partition(":")[0]) for rule in options.merge}
    cohort = select(cohort, options)
    if has_new_outcome and "event" in cohort.items and (False, "event") not in merged:
        events = events_in_words(cohort.items["event"], cohort.titles["event"], cohort.warnings)
        cohort = replace(cohort, items=cohort.items.assign(event=events))
    if options.clinical:
        cohort = clinical.note_sources(cohort, options.clinical)
        cohort = clinical.collapse(cohort, options.clinical, options.missing_values)
        cohort = clinical.settle_absent(cohort, [*TARGETS[task].columns, "site"] if labelled else [])
    if has_new_outcome or options.clinical or options.named_columns(task):
        cohort = empty_gaps(cohort, task, options.missing_values)
    cohort = read_outcomes(cohort, task, labelled)
    cohort = _require_sites(cohort, options) if labelled else cohort
    return replace(cohort, items=cohort.items.drop(columns=clinical.SOURCE_ROWS, errors="ignore"))


def _file_names(table: Table) -> pd.Series:
    for role in ("path", "slide"):
        if role in table.rows:
            return table.rows[role]
    raise _no_usual_column("path", table)


def _find_files(cohort: Cohort, data: Path | pd.DataFrame, options: TableOptions) -> list[str]:
    folder, rows = options.root or (data.parent if isinstance(data, Path) else Path()), cohort.items
    if not folder.expanduser().is_dir():
        raise InputError(f"--root {folder} is not a folder. Check the path.")
    sites = rows.get(LISTED_SITE, rows["site"]).to_numpy()
    paths = locate(rows["id"].to_numpy(), sites, folder, bool(options.root), options.kind)
    if (advice := advice_on_columns(cohort.covariates.columns)) and not any(map(os.path.exists, paths)):
        raise InputError(f"No file of {cohort.name} is to be found. Name their folder with --root.{advice}")
    return paths


def _join_manifest(table: Table, other: Table, warnings: list[str]) -> Table:
    if "patient" not in table.rows:
        # --patient-column may name the clinical table's column, while the manifest has a usual one.
        if title := find_column("patient", table.others.columns, {}, table.source):
            table.rows["patient"], table.titles["patient"] = table.others.pop(title), title
        else:
            barcodes = map_distinct(table.rows["id"], tcga_patient)
            if not barcodes.any():
                raise _no_usual_column("patient", table)
            table.rows["patient"] = barcodes
    return clinical.join(table, other, warnings)


def _no_usual_column(role: str, *tables: Table) -> InputError:
    header = [title for table in tables for title in table.header]
    elsewhere = "" if role in ("path", "patient") else ", or join a table that has it with --clinical"
    advice = advice_on_columns(header) if role == "path" else ""
    return InputError(
        f"{' with '.join(table.source for table in tables)} has no {role} column. Its columns: "
        f"{some(header, 30)}. Call one '{role}' or name it with --{role}-column{elsewhere}.{advice}"
    )


def _require_sites(cohort: Cohort, options: TableOptions) -> Cohort:
    sites = clinical.by_source_row(cohort, "site")
    if len(empty := sites.index[sites == ""]):
        raise InputError(
            f"{cohort.name} has no site in row {some(empty)}. Fill it in, or leave the row out with --where."
        )
    gaps = gaps_in(sites, "name", options.missing_values)
    unknown = sites.isin(gaps)
    if unknown.all():
        raise InputError(f"No row of {cohort.name} has a site, only {some(quoted(gaps))}. Use --site-column.")
    details = (
        f"Row {some(sites.index[unknown])} has {some(quoted(gaps))}. To keep them, name it with --merge."
    )
    return leave_out(cohort, unknown, "no site", details)


def _take_columns(cohort: Cohort, named: dict[str, str], task: str) -> tuple[Cohort, set[str]]:
    """Give each role the column ``named`` for it, and say which changed. Old columns become covariates."""
    taken, titles = {}, dict(cohort.titles)
    for role, name in named.items():
        names = titles_named(role, name, lambda each: each if cohort.find_column(each) else None)
        if not names:
            raise no_column(name, cohort.column_names, f"--{role}-column, in {cohort.name}: ")
        if role != "path" and [cohort.find_column(each) for each in names] != [(False, role)]:
            taken[role] = first_filled([map_distinct(cohort.column(each), as_text) for each in names])
            titles[role] = name
    unused = set(TARGETS[cohort.task].columns).difference(TARGETS[task].columns)
    freed = {
        cohort.titles.get(role, role): map_distinct(cohort.items[role], as_text)
        for role in cohort.items.columns.intersection([*taken, *unused])
    }
    used = [found[1] for role in taken if (found := cohort.find_column(named[role])) and found[0]]
    covariates = cohort.covariates.drop(columns=used)
    return replace(
        cohort,
        items=cohort.items.drop(columns=list(unused - {"label"})).assign(**taken),
        covariates=covariates.assign(**{k: v for k, v in freed.items() if k not in covariates and v.any()}),
        titles={role: title for role, title in titles.items() if role not in unused},
    ), set(taken)


def _resolutions(texts: pd.Series, source: str) -> pd.Series:
    """µm per pixel. No resolution is in the thousands, so a comma is a decimal one."""
    numbers = {}
    for text in texts.unique():
        is_gap = may_be_gap(text)
        numbers[text] = np.nan if is_gap else pd.to_numeric(text.replace(",", "."), errors="coerce")
        if not is_gap and not 0 < numbers[text] < 100:
            raise InputError(
                f"Row {texts.index[texts == text][0]} of {source} has mpp '{text}'. "
                "Give µm per pixel as a plain number, such as 0.25, or leave it empty."
            )
    return texts.map(numbers).astype(float)
