"""Call an executor's ``tick`` at a steady pace."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PERIOD = 0.5  # seconds


class Ticker:
    def __init__(self, tick: Callable[[], None] | None) -> None:
        self._tick = tick
        self._due = time.monotonic() + _PERIOD

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._due - time.monotonic())

    def tick_if_due(self) -> None:
        if self.seconds_left == 0:
            self._due = time.monotonic() + _PERIOD
            if self._tick:
                self._tick()

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Tick from a helper thread during the block only, so never while the caller handles an outcome."""
        done = threading.Event()

        def keep_ticking() -> None:
            while not done.wait(self.seconds_left):
                self.tick_if_due()

        thread = threading.Thread(target=keep_ticking, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
