"""A whole cohort's features in one file or array, as slide encoders give them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dgpath.features.files.arrays import FEATURE_NAMES, MAX_WIDTH, features_name, stated_encoder
from dgpath.features.files.reading import FEATURE_SUFFIXES, reader_of, reading
from dgpath.messages import InputError, some

COHORT_SUFFIXES = (*FEATURE_SUFFIXES, ".parquet")
# Titles of the columns that may name the rows, by what they name, from the likeliest.
_ID_TITLES = {
    "slide": r"(slide|wsi|image|file)s?[ _-]?(id|name|path)?s?",
    "id": r"(id|name|path|key|sample([ _-]?id)?|obs_name)s?",
    "patient": r"(patient|case|subject|submitter)s?[ _-]?(id)?s?",
}
_LABEL_TITLES = ("label", "labels", "y", "target", "targets")
_DISTINCT_SHARE = 0.8  # A few repeated or missing ids must not have the rows go by position.

_Columns = dict[str, list[str]]


class CohortFeatures(NamedTuple):
    """``bags`` has float32 (tiles, width) for each row of the file. ``encoder`` is empty if it names none.

    ``ids`` has each column that names those rows, the likeliest first. ``numbers`` has the other columns of
    distinct whole numbers, which may be ids or may be counts. ``labels`` are those that the file states.
    """

    bags: list[np.ndarray]
    ids: _Columns
    numbers: _Columns
    encoder: str
    labels: Sequence[str] = ()


def read_cohort_features(path: str | Path) -> CohortFeatures:
    """Read a matrix with its ids beside it, or a file with an entry for each slide.

    Raises:
        InputError: If the file cannot be read, or its features are not finite numbers of one width.
    """
    path = str(path)
    if not path.lower().endswith(COHORT_SUFFIXES):
        raise InputError(
            f"--features takes one file ({', '.join(COHORT_SUFFIXES)}), which {path} is not. For a folder "
            "with a file for each slide use --root, and for a table's columns --feature-columns."
        )
    with reading(path, fix=""):
        contents = _parquet(path) if path.lower().endswith(".parquet") else reader_of(path).contents(path)
        features, ids, numbers = _features_and_ids(contents)
    bags = _named_bags(features, path, ids)
    return CohortFeatures(bags, ids, numbers, stated_encoder(contents), _labels_among(contents))


def features_in_memory(given: Any) -> CohortFeatures:
    """What `as_bags` takes. A dict's keys, and a DataFrame's index and columns of ids, name the rows."""
    columns: dict[str, Any] = {}
    if isinstance(given, Mapping):
        columns, given = {"key": list(given)}, list(given.values())
    elif isinstance(given, pd.Series):
        columns = _index_columns(given.index)
    elif isinstance(given, pd.DataFrame):
        titles = [title for title in given if id_role(str(title))]
        columns = _index_columns(given.index) | {title: given[title].tolist() for title in titles}
        given = given.drop(columns=titles)
    ids, numbers = _ids_among(columns, len(given)) if columns else ({}, {})
    return CohortFeatures(_named_bags(given, "features", ids), ids, numbers, "")


def id_role(title: str) -> str:
    """What a column of this ``title`` names: ``slide``, ``patient``, ``id`` for either, or ``""``."""
    return next((role for role, each in _ID_TITLES.items() if re.fullmatch(each, title, re.IGNORECASE)), "")


def as_bags(features: Any, name: str = "features", ids: Sequence[str] = ()) -> list[np.ndarray]:
    """A float32 (tiles, width) array for each slide. Messages call the slides by ``name`` and ``ids``.

    ``features`` is a matrix with a row for each slide, a list of bags, or bags that are padded with zeros to
    one array (slides, tiles, width).

    >>> [bag.shape for bag in as_bags([np.ones((5, 3)), np.ones(3)])]
    [(5, 3), (1, 3)]
    """
    features = _as_numpy(features)
    axes = getattr(features, "ndim", None)
    if not isinstance(features, np.ndarray | list | tuple) or axes == 0:
        raise InputError(f"{name} must be a matrix or a list of bags, not a {type(features).__name__}.")

    def refusal(row: int, problem: str) -> InputError:
        return InputError(f"In {name}, row {row}{f' ({ids[row]})' if ids else ''} {problem}")

    bags: list[np.ndarray] = []
    for row, stored in enumerate(features):
        try:
            with np.errstate(over="ignore"):  # Such values are named below.
                bag = np.asarray(_as_numpy(stored)).astype(np.float32, copy=False)
        except (TypeError, ValueError) as error:
            raise refusal(row, f"is not all numbers ({error}). Leave ids and labels out of it.") from error
        bag = bag[0] if bag.ndim == 3 and len(bag) == 1 else bag
        if bag.ndim not in (1, 2) or not bag.size or bag.shape[-1] > MAX_WIDTH:
            raise refusal(row, f"has the shape {bag.shape}. Give each slide a vector, or one for each tile.")
        if bags and bag.shape[-1] != bags[0].shape[1]:
            widths = f"is {bag.shape[-1]} wide, and the first is {bags[0].shape[1]}"
            raise refusal(row, f"{widths}. Use one encoder for all slides.")
        if not np.isfinite(bag).all():
            raise refusal(row, "holds NaN or infinity. Extract its features again, or leave it out.")
        if axes == 3 and bag.any():
            bag = bag[: np.flatnonzero(bag.any(axis=1))[-1] + 1]
        bags.append(np.atleast_2d(bag))
    if not bags:
        raise InputError(f"{name} has no rows.")
    return bags


def _named_bags(features: Any, name: str, ids: _Columns) -> list[np.ndarray]:
    return as_bags(features, name, next(iter(ids.values()), ()))


def _as_numpy(value: Any) -> Any:
    if hasattr(value, "detach"):  # A tensor, told without importing torch.
        return value.detach().cpu().float().numpy()
    return value.to_numpy() if isinstance(value, pd.DataFrame | pd.Series) else value


def _features_and_ids(contents: Mapping[str, Any]) -> tuple[Any, _Columns, _Columns]:
    features = _features_among(contents)
    if not isinstance(features, Mapping):
        groups = [each for each in contents.values() if isinstance(each, Mapping)]  # Such as meta/slide_id.
        within = {title: column for group in groups for title, column in group.items() if _is_column(column)}
        within = {title: column for title, column in within.items() if np.size(column) == len(features)}
        return features, *_ids_among(within | dict(contents), len(features))
    # An entry for each slide, which is its features or a group that holds them.
    bags = [each[features_name(each)] if isinstance(each, Mapping) else each for each in features.values()]
    return bags, {"key": list(features)}, {}


def _features_among(contents: Mapping[str, Any]) -> Any:
    """The entry that holds the features, or all the entries where each is one slide's."""
    arrays = {key: value for key, value in contents.items() if key == "features" or _holds_features(value)}
    if not arrays:
        raise ValueError(f"it has no features, only: {some(list(contents), 8) or 'nothing'}")
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    if all(re.fullmatch(r"arr_\d+", key) for key in arrays):  # From numpy.savez(path, *bags).
        return list(arrays.values())
    if named := [key for key in (*FEATURE_NAMES, "X", "x") if key in arrays]:
        return arrays[named[0]]
    if any(map(id_role, contents.keys() - arrays.keys())):
        raise ValueError(f"it has several arrays ({some(list(arrays))}). Call the right one 'features'")
    return arrays


def _holds_features(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_features, value.values()))
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], float) or _holds_features(value[0]))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.size > 0 and np.ndim(value.flat[0]) > 0 and _holds_features(value.flat[0])
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind == "f"


def _ids_among(columns: Mapping[str, Any], rows: int) -> tuple[_Columns, _Columns]:
    """The columns with an id's title or with distinct texts, and those with distinct whole numbers."""
    ids, numbers = {}, {}
    for title in sorted(columns, key=lambda title: [*_ID_TITLES, ""].index(id_role(title))):
        column = columns[title]
        if not _is_column(column):
            continue
        values = np.asarray(column, object).ravel().tolist()
        texts = list(map(_as_text, values))
        are_distinct = len(set(texts)) > _DISTINCT_SHARE * rows
        if id_role(title) or (are_distinct and any(isinstance(each, str | bytes) for each in values)):
            if len(texts) != rows:
                raise ValueError(f"it has {rows:,} rows of features, but {len(texts):,} in '{title}'")
            ids[title] = texts
        elif are_distinct and len(texts) == rows and all(text.isdecimal() for text in texts if text):
            numbers[title] = texts
    return ids, numbers


def _labels_among(contents: Mapping[str, Any]) -> list[str]:
    for title, column in contents.items():
        if title.casefold() in _LABEL_TITLES and _is_column(column):
            return list(map(_as_text, np.asarray(column, object).ravel().tolist()))
    return []


def _is_column(value: Any) -> bool:
    """Whether it has one value in each row, or one row of values as MATLAB saves them."""
    if isinstance(value, np.ndarray):
        return (
            value.ndim > 0 and value.size in value.shape and np.size(value.flat[0] if value.size else 0) == 1
        )
    return isinstance(value, list) and all(np.size(each) == 1 for each in value[:1])


def _index_columns(index: pd.Index) -> dict[str, list[Any]]:
    """An index that only counts the rows names none of them."""
    if not index.name and index.equals(pd.RangeIndex(len(index))):
        return {}
    return {str(name or "index"): index.get_level_values(at).tolist() for at, name in enumerate(index.names)}


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if pd.isna(value) else str(value)


def _parquet(path: str) -> dict[str, Any]:
    """The features are one column of lists, or columns that are numbered, as in feat_0, feat_1 and so on."""
    if not find_spec("pyarrow"):
        raise ValueError("Parquet needs pyarrow. Run: pip install 'dgpath[parquet]'")
    table = pd.read_parquet(path).rename(columns=str)
    # R and pandas store whole numbers as floats, and those may be ids.
    floats = table.select_dtypes("floating")
    wholes = floats.loc[:, (floats.fillna(0) % 1 == 0).all()]
    others = {str(title): cells.tolist() for title, cells in table.select_dtypes(exclude="floating").items()}
    has_lists = any(map(_holds_features, others.values()))
    others |= {str(title): list(map(_as_whole, cells)) for title, cells in wholes.items()}
    others = _index_columns(table.index) | others
    if has_lists:
        return {title: [_stacked(each) for each in column] for title, column in others.items()}
    numbered = defaultdict(list)
    for title in table:
        if found := re.fullmatch(r"(.*?)(\d+)", title):
            numbered[found[1]].append((int(found[2]), title))
    if len(families := [titles for titles in numbered.values() if len(titles) > 2]) != 1:
        raise ValueError(
            "no one set of its columns is numbered, as in feat_0, feat_1 and so on. Give it as the table, "
            "and name the features with --feature-columns"
        )
    titles = [title for _, title in sorted(families[0])]
    others = {title: column for title, column in others.items() if title not in titles}
    return others | {"features": table[titles].to_numpy(np.float64, na_value=np.nan)}


def _as_whole(number: float) -> int | None:
    return None if pd.isna(number) else int(number)


def _stacked(cell: Any) -> Any:
    """pandas gives a bag, which is a list of lists, as an array of arrays."""
    is_nested = isinstance(cell, np.ndarray) and cell.dtype.hasobject and len(cell)
    return np.stack(list(cell)) if is_nested else cell
