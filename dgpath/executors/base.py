"""What every executor offers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Outcome:
    """How job number ``index`` ended: with ``value``, or with a one-line ``error`` and its ``traceback``."""

    index: int
    value: Any = None
    error: str | None = None
    traceback: str = ""
    is_input_error: bool = False


class Executor(Protocol):
    def map(
        self, function: Callable[[Any], Any], jobs: Sequence[Any], tick: Callable[[], None] | None = None
    ) -> Iterator[Outcome]:
        """Yield each job's outcome as it ends. One failure, even a crash, stops no other job.

        ``tick`` is called about twice a second while waiting. Jobs see the plugins that this process has.
        """
