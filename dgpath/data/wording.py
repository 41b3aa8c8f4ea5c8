"""Counts and examples for messages, and text that needs care."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

from dgpath.errors import InputError

# Codes that would steer a terminal, and the stand-ins for bytes of a file name that are not UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def some(values: Collection[object], shown: int = 3) -> str:
    """``a, b, c and 5 more``."""
    listed = ", ".join(str(value) for value in islice(values, shown))
    return f"{listed} and {len(values) - shown:,} more" if len(values) > shown else listed


def counted(number: int, noun: str) -> str:
    """``1 file``, ``1,200 patches``."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"


def column_key(name: str) -> str:
    """Equal for titles that differ only in letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def stands_for(name: str, title: str) -> bool:
    """Whether ``name`` asks for the column ``title``. ``ER`` may mean ``ER+``, but ``ER-`` never does."""
    signs = {name.strip()[-1:], title.strip()[-1:]}
    return column_key(name) == column_key(title) and signs != {"+", "-"}


def title_for(name: str, titles: Iterable[str]) -> str | None:
    """The title that is spelt as ``name``, or else the first that it stands for."""
    fitting = [title for title in titles if stands_for(name, title)]
    return name if name in fitting else next(iter(fitting), None)


def did_you_mean(name: str, known: Collection[str]) -> str:
    """`` Did you mean 'x'?``, or nothing."""
    by_lower_case = {each.lower(): each for each in islice(known, 5000)}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def no_column(name: str, titles: Collection[str], where: str = "") -> InputError:
    """An error for a column that is not among ``titles``, of which a clinical table has hundreds."""
    return InputError(
        f"{where}Unknown column '{name}'.{did_you_mean(name, titles)} The columns: {some(titles, 30)}."
    )


def quoted(texts: Collection[str]) -> list[str]:
    return [f"'{text}'" for text in texts]
