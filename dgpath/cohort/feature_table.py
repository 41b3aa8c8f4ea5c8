"""A whole cohort's features from one file, one array or the columns of its table.

Each row's features are written to a file of their own in the cache, so that everything after loading treats
them as it treats any other feature files.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from string import digits
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from dgpath.cohort.discovery import stem_of
from dgpath.cohort.patients import UNNAMED_ROW
from dgpath.features.files.cohort_files import features_in_memory, id_role, read_cohort_features
from dgpath.messages import InputError, counted, some
from dgpath.storage import make_folder
from dgpath.tables.columns import Table
from dgpath.tables.ids import id_key, refuse_rounded
from dgpath.tables.joining import Join, find_join
from dgpath.tables.reading import as_text
from dgpath.tables.titles import title_for
from dgpath.tables.values import map_distinct, may_be_gap, read_numbers

_ID_ROLES = ("slide", "path", "id", "patient")
_FEWEST_NUMBERED_COLUMNS = 8


@dataclass(frozen=True)
class GivenFeatures:
    """What the user gave in place of a file for each slide: a path or an array, or a glob of ``columns``."""

    data: Any
    columns: str | None
    cache: Path

    def is_column(self, title: str) -> bool:
        """Whether the column ``title`` holds a feature."""
        patterns = [self.columns, *map(str.strip, self.columns.split(","))] if self.columns else []
        return any(title == each or fnmatchcase(_plain(title), _plain(each)) for each in patterns)

    def take_from(self, table: Table) -> tuple[Table, "RowFeatures"]:
        """``table`` without any columns of features, and the features of its rows."""
        if not self.columns:
            return table, _joined(table, self.data, self.cache)
        # Sorted by title, so that a model reads another table rightly whatever the order of its columns.
        titles = sorted(filter(self.is_column, table.others), key=title_order)
        if not titles:
            raise InputError(
                f"--feature-columns {self.columns} matches no column of {table.source}. Its columns: "
                f"{some(table.header, 30)}. Give a pattern in quotes, such as 'feat_*'."
            )
        values = np.column_stack([_numbers(table.others[title], title) for title in titles])
        self._refuse_strays(titles, table.source)
        places = pd.Series(np.arange(len(values)), table.rows.index)
        features = RowFeatures(table.source, list(values[:, None]), "", places, self.cache, titles)
        taken = set(titles)
        header = [title for title in table.header if title not in taken]
        return replace(table, others=table.others.drop(columns=titles), header=header), features

    def _refuse_strays(self, titles: Sequence[str], source: str) -> None:
        """``f*`` is meant for f0, f1 and so on, and must not quietly take ``fold`` too."""
        listed = [_plain(each.strip()) for each in (self.columns or "").split(",")]
        numbered = [title for title in titles if title[-1].isdigit()]
        strays = [title for title in titles if not title[-1].isdigit() and _plain(title) not in listed]
        if strays and len(numbered) >= _FEWEST_NUMBERED_COLUMNS * len(strays):
            pattern = f"{numbered[0].rstrip(digits)}[0-9]*"
            raise InputError(
                f"--feature-columns {self.columns} matches {some(strays)} of {source}, beside the numbered "
                f"columns. Give '{pattern}', or '{pattern},{strays[0]}' if that is a feature too."
            )


@dataclass(frozen=True)
class RowFeatures:
    """``places`` gives, by a table's row numbers, where each row is among ``bags``, or -1."""

    source: str
    bags: Sequence[np.ndarray]
    encoder: str
    places: pd.Series
    cache: Path
    titles: Sequence[str] = ()

    def write_files(self, ids: pd.Series) -> list[str]:
        """The path of a feature file for each of the chosen rows, whose ``ids`` are indexed by row number."""
        places = self.places[ids.index]
        if len(lacking := ids[places < 0]):
            raise InputError(
                f"{self.source} has too few rows: it lacks {counted(len(lacking), 'slide')} of the table "
                f"({some(lacking.tolist())}). Add them, or leave those rows out of the table."
            )
        bags = [self.bags[place] for place in places]
        for name, bag in zip(ids, bags, strict=True) if self.titles else ():
            if not (is_finite := np.isfinite(bag[0])).all():
                raise InputError(
                    f"In {self.source}, {name} has NaN or no value in {self.titles[is_finite.argmin()]}. "
                    "Fill it in, or leave the row out."
                )
        return _write_bags(bags, self.encoder, self.cache / "arrays")


def name_rows(table: Table) -> pd.DataFrame:
    """The rows with an ``id`` and a ``slide``, which the names of files would otherwise give them."""
    rows = table.rows
    for role in (role for role in _ID_ROLES if role in rows):
        if role == "patient" and (not rows[role].is_unique or not rows[role].all()):
            break
        same = rows[rows.columns.intersection([role, "path", "site", "patient"])]
        if len(repeats := rows[role][same.duplicated(keep=False) & (rows[role] != "")]):
            raise InputError(
                f"{table.source} has repeated ids in {table.titles[role]}: {some(repeats.unique())} (row "
                f"{some(repeats.index)}). Keep one row for each slide."
            )
        names = map_distinct(rows[role].str.replace("\\", "/"), stem_of) if role == "path" else rows[role]
        return rows.assign(id=rows.get("path", names), slide=names)
    names = UNNAMED_ROW + rows.index.astype(str)
    return rows.assign(id=names, slide=names)


def advice_on_columns(titles: Iterable[str]) -> str:
    """A sentence for a table whose files are not to be found, if its own columns look like features."""
    families = Counter(re.sub(r"\d+$", "", title) for title in titles if title[-1:].isdigit())
    for prefix, count in families.most_common(1):
        if count >= _FEWEST_NUMBERED_COLUMNS:
            flag = f"--feature-columns '{prefix or '[0-9]'}*'"
            return f" If its {count:,} numbered columns hold each slide's features, say so with {flag}."
    return ""


def _joined(table: Table, data: Any, cache: Path) -> RowFeatures:
    """By id where the features have ids, and otherwise by position."""
    is_file = isinstance(data, str | Path)
    source = str(data) if is_file else "The array of features"
    given = read_cohort_features(Path(data).expanduser()) if is_file else features_in_memory(data)
    if join := _join_by_id(table, given.ids, source) or _join_by_number(table, given.numbers, source):
        if len(repeats := join.theirs[join.theirs.duplicated(keep=False) & join.theirs.isin(join.ours)]):
            names = np.array((given.ids | given.numbers)[join.their_title])[repeats.index - 1]
            raise InputError(
                f"{source} has repeated ids: {some(pd.unique(names))} (row {some(repeats.index)}). Keep one "
                "row for each slide."
            )
        places = join.their_rows - 1
    elif len(given.bags) == len(table.rows):
        _refuse_shuffled(table, given.labels, source)
        places = pd.Series(np.arange(len(table.rows)), table.rows.index)
    else:
        raise InputError(
            f"{source} has {counted(len(given.bags), 'row')}, but {table.source} has {len(table.rows):,}. "
            "Without ids they are matched by position, so give each row of the table one row of features."
        )
    return RowFeatures(source, given.bags, given.encoder, places, cache)


def _join_by_id(table: Table, ids: dict[str, list[str]], source: str) -> Join | None:
    """None if the features have no ``ids``."""
    if not ids:
        return None
    join = _find_join(table, ids, source)
    title = join.their_title if join else next(iter(ids))
    # AnnData numbers rows that have no names from 0, and some of those numbers may match by chance.
    if ids[title] == list(map(str, range(len(ids[title])))) and not (join and join.matched.all()):
        return None
    if not join:
        raise InputError(
            f"No id of {source} ({title}: {some(ids[title])}) is in {table.source}. Write the ids alike, or "
            "name the table's column with --slide-column. Features with no ids are matched by position."
        )
    return join


def _join_by_number(table: Table, numbers: dict[str, list[str]], source: str) -> Join | None:
    """Numbers under a title that does not say what they are count as ids if most of the table's match."""
    for title, texts in numbers.items():
        join = _find_join(table, {title: texts}, source)
        # The index that is left when a DataFrame is shuffled matches all but one of the slides 1, 2, 3...
        counts_rows = set(texts) == set(map(str, range(len(texts))))
        if join and (join.matched.all() if counts_rows else join.matched.mean() > 0.5):
            return join
    for title, texts in numbers.items():
        own = title_for(title, table.others.columns)
        if own and [id_key(as_text(cell)) for cell in table.others[own]] != list(map(id_key, texts)):
            raise InputError(
                f"{source} and {table.source} both have {own}, but not in the same rows, so they cannot be "
                f"matched by position. If it names the slides, add --slide-column {own}."
            )
    return None


def _refuse_shuffled(table: Table, labels: Sequence[str], source: str) -> None:
    """Classes of the same sizes in other rows show that the two are in different orders, however coded."""
    if "label" not in table.rows or len(labels) != len(table.rows):
        return
    ours = table.rows["label"].tolist()
    sizes, their_sizes = (sorted(Counter(each).values()) for each in (ours, labels))
    if sizes == their_sizes and len(set(zip(ours, labels, strict=True))) > len(sizes):
        raise InputError(
            f"{source} has the labels of {table.source} in another order, so their rows cannot be matched by "
            "position. Save the slides' ids with the features, or put both in one order."
        )


def _find_join(table: Table, ids: dict[str, list[str]], source: str) -> Join | None:
    columns = pd.DataFrame(ids, dtype=object).rename(lambda place: place + 1)
    titles = {id_role(title) or "id": title for title in reversed(ids)}
    for title in titles.values():
        refuse_rounded(columns[title], title, source)
    rows = pd.DataFrame({role: columns.pop(title) for role, title in titles.items()})
    theirs = Table(source, rows, columns, titles, list(ids))
    # One slide's features must never stand in for another's, so patients are compared only as a last resort.
    slides = replace(table, rows=table.rows.drop(columns="patient", errors="ignore"), others=table.others[[]])
    return find_join(slides, theirs, stem_of, by_barcode=False) or find_join(table, theirs, stem_of)


def _numbers(cells: pd.Series, title: str) -> np.ndarray:
    if not pd.api.types.is_float_dtype(cells):
        texts = map_distinct(cells, lambda cell: "" if may_be_gap(text := as_text(cell)) else text)
        cells = read_numbers(texts, title, " --feature-columns must match columns of numbers only.")
    with np.errstate(over="ignore"):  # The infinity is refused with its row.
        return cells.to_numpy(np.float32)


def _plain(title: str) -> str:
    return title.casefold().replace(" ", "_")


def title_order(title: str) -> list[str]:
    """The key by which columns of features are sorted: ``feat_2`` comes before ``feat_10``."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", _plain(title))]


def require_same_titles(titles: Sequence[str], trained_on: Sequence[str]) -> None:
    """Refuse other columns than a model's own. Features from a file or an array have no titles to compare."""
    plain = set(map(_plain, titles))
    if titles and (lacking := [title for title in trained_on if _plain(title) not in plain]):
        raise InputError(
            f"The model was trained on the columns {some(lacking)}, which are not among these: "
            f"{some(titles)}. Choose its columns with --feature-columns. If these are the same features, "
            "give them its titles."
        )


def _write_bags(bags: Sequence[np.ndarray], encoder: str, parent: Path) -> list[str]:
    """Their folder is named after its content, so that a later command finds the same files again."""
    content = hashlib.sha256(repr([encoder, *(bag.shape for bag in bags)]).encode())
    for bag in bags:
        content.update(bag.tobytes())
    folder = make_folder(parent) / content.hexdigest()[:16]
    paths = [folder / f"{number}.npz" for number in range(len(bags))]
    if not all(path.is_file() for path in paths):
        with TemporaryDirectory(dir=make_folder(folder), prefix=".partial-") as partial:
            for path, bag in zip(paths, bags, strict=True):
                np.savez(Path(partial, path.name), features=bag, encoder=encoder)
                Path(partial, path.name).replace(path)
    return list(map(str, paths))
