"""Counts and examples for messages."""

from collections.abc import Collection
from itertools import islice


def some(values: Collection[object], shown: int = 3) -> str:
    """``a, b, c and 5 more``."""
    listed = ", ".join(str(value) for value in islice(values, shown))
    return f"{listed} and {len(values) - shown:,} more" if len(values) > shown else listed


def counted(number: int, noun: str) -> str:
    """``1 file``, ``1,200 patches``."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"
