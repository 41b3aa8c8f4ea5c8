"""Counts and examples for messages, and text that needs care."""

import re
from collections.abc import Collection
from itertools import islice

# Codes that would steer a terminal, and the stand-ins for bytes of a file name that are not UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
PLACEHOLDERS = frozenset({"na", "n/a", "#n/a", "nan", "none", "null", "-", "?", "unknown"})


def some(values: Collection[object], shown: int = 3) -> str:
    """``a, b, c and 5 more``."""
    listed = ", ".join(str(value) for value in islice(values, shown))
    return f"{listed} and {len(values) - shown:,} more" if len(values) > shown else listed


def counted(number: int, noun: str) -> str:
    """``1 file``, ``1,200 patches``."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"
