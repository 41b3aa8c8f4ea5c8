"""Tables as people save them: CSV, TSV or xlsx, with any usual separator, a title or empty rows."""

import csv
import zipfile
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgpath.data.wording import UNPRINTABLE, column_key
from dgpath.errors import InputError
from dgpath.spreadsheet import unescape

MAX_ROWS = 10_000_000
MAX_BYTES = 2 * 2**30
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", *WORKBOOK_SUFFIXES, ".xls", ".ods")
_HEADER_WITHIN_ROWS = 50

Rows = Iterable[Sequence[str]]


def read_table(path: str | Path, columns: Collection[str] = (), *, others: bool = False) -> pd.DataFrame:
    """A CSV, TSV or xlsx file as trimmed text, without empty rows, indexed by a spreadsheet's row numbers.

    ``columns`` are the names of interest; they match whatever their case, spaces and punctuation. They pick
    out the header, and only those found are returned, spelt as given here. Without them every column is
    returned. With ``others``, so is every column, under its own title. ``attrs["header"]`` holds the
    file's own header.
    """
    path = Path(path)
    wanted = {column_key(name): name for name in columns}
    try:
        if path.suffix.lower() in (".xls", ".ods"):
            raise InputError(f"dgpath does not read {path.suffix} files. Save {path} as .xlsx or CSV.")
        reader = _read_workbook if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_text
        return reader(path, wanted, others)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror or error}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from error


def table_from_frame(frame: pd.DataFrame, columns: Collection[str]) -> pd.DataFrame:
    """What `read_table` gives, with ``others``, for the same table in a file."""
    _check_size("The table", rows=len(frame))
    rows = ([as_text(value) for value in row] for row in frame.itertuples(index=False, name=None))
    wanted = {column_key(name): name for name in columns}
    return _collect("the table", [str(name) for name in frame.columns], rows, 1, wanted, True)


def _read_text(path: Path, wanted: dict[str, str], others: bool) -> pd.DataFrame:
    _check_size(path, size=path.stat().st_size)
    with path.open("rb") as binary:
        _check_size(path, rows=sum(block.count(b"\n") for block in iter(lambda: binary.read(2**20), b"")) - 1)
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = file.read(2**16).splitlines()[:_HEADER_WITHIN_ROWS]
        if any("\0" in line for line in top):
            raise InputError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as 'CSV UTF-8'.")
        readings = {
            separator: [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top]
            for separator in ",\t;|"
        }
        separator, at = _find_header(path, readings, wanted)
        file.seek(0)
        reader = csv.reader(islice(file, at, None), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            return _collect(path, next(reader), reader, at + 2, wanted, others)
        except csv.Error as error:
            raise InputError(
                f"{path} has a stray or unclosed quote at or above line {at + reader.line_num} ({error}). "
                "Mend it, or save the table again from a spreadsheet."
            ) from error


def _read_workbook(path: Path, wanted: dict[str, str], others: bool) -> pd.DataFrame:
    import openpyxl

    def rows(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # Some programs write a wrong size, and openpyxl would stop at it.
        return ([as_text(value) for value in row] for row in sheet.iter_rows(values_only=True))

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, size=sum(member.file_size for member in archive.infolist()))
        with (
            path.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            tops = {sheet.title: list(islice(rows(sheet), _HEADER_WITHIN_ROWS)) for sheet in shown}
            title, at = _find_header(path, tops, wanted)
            header = tops[title][at]
            twins = [name for name, top in tops.items() if header in top]
            if len(twins) > 1:
                raise InputError(
                    f"The sheets {', '.join(twins)} of {path} have the same header. "
                    "Put the rows in one sheet, and hide or delete the others."
                )
            return _collect(
                path, header, islice(rows(book[title]), at + 1, None), at + 2, wanted, others, ragged=True
            )
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx.") from error


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if pd.isna(value) is True else str(value)


def _check_size(name: Path | str, rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS or size > MAX_BYTES:
        limit = f"{MAX_ROWS:,} rows" if rows else f"{MAX_BYTES / 2**30:g} GiB"
        raise InputError(f"{name} is over the limit of {limit} for a table. List fewer files.")


def _find_header(path: Path, readings: dict[str, list[list[str]]], wanted: dict[str, str]) -> tuple[str, int]:
    """The reading and the row with the most wanted names or, failing that, the most cells."""

    def merit(cells: list[str]) -> tuple[int, int]:
        filled = [cell for cell in cells if cell.strip()]
        known = len({column_key(cell) for cell in filled} & wanted.keys())
        return known, 0 if known else len(filled)

    merits = {(name, at): merit(cells) for name, top in readings.items() for at, cells in enumerate(top)}
    if not any(map(any, merits.values())):
        raise InputError(f"{path} is empty. It needs a header and a row for each file.")
    return max(merits, key=merits.__getitem__)


def _collect(
    source: Path | str,
    header: list[str],
    rows: Rows,
    first: int,
    wanted: dict[str, str],
    others: bool,
    ragged: bool = False,
) -> pd.DataFrame:
    header = [name.strip() for name in header]
    _check_printable(source, [first - 1], ["".join(header)])
    places: dict[str, int] = {}
    for place, title in enumerate(header):
        name = wanted.get(column_key(title)) if wanted else title
        if name and places.setdefault(name, place) != place:
            raise InputError(f"{source} has two columns called '{title}'. Rename or delete one.")
    checked = set(places.values())
    if others:
        places = {}
        seen_titles: Counter[str] = Counter()
        for place, title in enumerate(header):
            if title:
                seen_titles[title] += 1
                places[title if seen_titles[title] == 1 else f"{title} ({seen_titles[title]})"] = place

    columns: list[list[str]] = [[] for _ in places]
    numbers = array("q")
    seen: dict[str, str] = {}  # One string for each repeated value keeps a million labels small.
    for block in _blocks(source, header, enumerate(rows, first), ragged):
        numbers.extend(block)
        for column, place in zip(columns, places.values(), strict=True):
            texts = [row[place].strip() for row in block.values()]
            if place in checked:
                _check_printable(source, block, texts)
            elif not "".join(texts).isprintable():  # A column of notes must not stop a study.
                texts = [UNPRINTABLE.sub("\ufffd", text) for text in texts]
            column.extend(map(seen.setdefault, texts, texts))
        if len(seen) > 50_000:
            seen.clear()
    index, series = pd.Index(np.array(numbers)), {}
    columns.reverse()
    for name in places:
        series[name] = pd.Series(texts := columns.pop(), index, dtype=object)
        if any("'" in text for text in texts):
            series[name] = unescape(series[name].to_frame("text"))["text"].astype(object)
    table = pd.DataFrame(series, index, copy=False)
    table.attrs["header"] = [title for title in header if title]
    return table


def _check_printable(source: Path | str, numbers: Iterable[int], texts: list[str]) -> None:
    if not "".join(texts).isprintable():
        for number, text in zip(numbers, texts, strict=True):
            if UNPRINTABLE.search(text):
                raise InputError(f"Row {number} of {source} has a control character in {text!r}. Remove it.")


def _blocks(
    source: Path | str, header: list[str], rows: Iterator[tuple[int, Sequence[str]]], ragged: bool
) -> Iterator[dict[int, Sequence[str]]]:
    """Full-width rows by their numbers, a few at a time. A repeated header is not a row."""
    width = len(header)
    while block := dict(islice(rows, 500)):
        for number in [
            n for n, row in block.items() if len(row) != width or not row[0].strip() or row == header
        ]:
            row = block[number]
            if not ragged and "".join(row[width:]).strip():
                raise InputError(
                    f"Row {number} of {source} has {len(row)} cells, but the header has {width}. "
                    "Put quotes around any value that holds the separator, such as a decimal comma."
                )
            block[number] = row = [*row, *[""] * width][:width]
            if row == header or not "".join(row).strip():
                del block[number]
        _check_size(source, rows=next(reversed(block), 0) - _HEADER_WITHIN_ROWS)
        yield block
