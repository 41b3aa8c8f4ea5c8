"""Let a job save its state before a cluster stops it.

with stop_points() as stop_if_asked:
    for step in range(start, steps):
        train_one_step()
        stop_if_asked(save_checkpoint)
"""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Stopped(BaseException):
    """Unwinds a job that will be called again. Like Ctrl-C, it passes ``except Exception``."""


@dataclass
class _State:
    is_asked: bool = False
    holders: int = 0


_state = _State()


@contextmanager
def stop_points() -> Iterator[Callable[[Callable[[], object]], None]]:
    """In this block a job stops only where it calls the function yielded, which first calls its argument.

    Outside such a block it stops wherever it is. Off a cluster, nothing ever asks it to.
    """
    _state.holders += 1
    try:
        yield _stop_if_asked
    finally:
        _state.holders -= 1


def _stop_if_asked(save: Callable[[], object]) -> None:
    if _state.is_asked:
        save()
        raise Stopped


@contextmanager
def stop_on(signals: Iterable[int]) -> Iterator[None]:
    """For executors: any of ``signals`` stops the block with `Stopped`."""

    def handle(*_: object) -> None:
        was_asked, _state.is_asked = _state.is_asked, True
        if not was_asked and not _state.holders:
            raise Stopped

    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _state.is_asked = False
