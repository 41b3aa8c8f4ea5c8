"""Typed options, declared as fields beside the code that uses them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Uniform:
    """A search range that is even between two bounds. An ``int`` option is rounded."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low < self.high:
            raise ValueError(f"A search range needs low < high, not {self.low} and {self.high}.")

    def draw(self, rng: random.Random) -> float:
        return rng.uniform(self.low, self.high)

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"


class LogUniform(Uniform):
    """A search range that is even on a log scale, between two positive bounds."""

    def __init__(self, low: float, high: float) -> None:
        if low <= 0:
            raise ValueError(f"A log range needs positive bounds, not {low}.")
        super().__init__(low, high)

    def draw(self, rng: random.Random) -> float:
        return math.exp(rng.uniform(math.log(self.low), math.log(self.high)))

    def __str__(self) -> str:
        return f"{super().__str__()} (log)"


class Choice:
    """A search over listed values."""

    def __init__(self, *values: Any) -> None:
        if len({repr(value) for value in values}) < 2:
            raise ValueError(f"A search needs two different values or more, not {values}.")
        self.values: Sequence[Any] = values

    def draw(self, rng: random.Random) -> Any:
        return rng.choice(self.values)

    def __str__(self) -> str:
        return "one of " + ", ".join(map(str, self.values))


@dataclass(frozen=True)
class Option:
    """What `option` and `part` leave on a class."""

    default: Any
    help: str
    search: Uniform | Choice | None = None
    bounds: dict[str, float] = field(default_factory=dict)
    is_part: bool = False


def option(
    default: Any,
    help: str,
    *,
    search: Uniform | Choice | None = None,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    lt: float | None = None,
) -> Any:
    """Declare an option: ``weight: float = option(1.0, "Penalty weight", search=LogUniform(0.1, 10), ge=0)``.

    The annotation is the type that users' values are converted to; ``ge``, ``gt``, ``le`` and ``lt`` bound
    them. ``--search`` draws from ``search``.
    """
    bounds = {"ge": ge, "gt": gt, "le": le, "lt": lt}
    return Option(default, help, search, {name: at for name, at in bounds.items() if at is not None})


def part(default: str, help: str, **options: Any) -> Any:
    """Declare a slot for another plugin: ``alignment: AlignmentLoss = part("coral", "Alignment loss")``.

    The annotation says which kind fits. ``options`` are given to the default plugin only.
    """
    return Option({"name": default, **options}, help, is_part=True)
