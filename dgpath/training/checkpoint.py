"""An interrupted run's state. Batches and random draws follow from the step, so the step is all they need."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dgpath.files import atomic_path
from dgpath.training.algorithm import StepAlgorithm, optimizers_of
from dgpath.training.model import load_state
from dgpath.training.selection import KeepLast

CHECKPOINT_FORMAT = 1


class Checkpoint:
    """One file, rewritten every ``seconds``. After each step ``at_boundary`` gets a function that saves."""

    def __init__(
        self, path: Path, seconds: float, at_boundary: Callable[[Callable[[], None]], None] | None = None
    ) -> None:
        self._path, self._seconds, self._at_boundary = path, seconds, at_boundary
        self._saved_at = time.monotonic()

    def restore(self, algorithm: StepAlgorithm, keeper: KeepLast, log: dict[str, Any]) -> None:
        if not self._path.exists():
            return
        device = next(algorithm.parameters()).device
        state = torch.load(self._path, map_location=device, weights_only=True)
        if state["format"] != CHECKPOINT_FORMAT:
            raise RuntimeError(f"{self._path} comes from a newer dgpath")
        load_state(algorithm, state["algorithm"])
        for optimizer, saved in zip(optimizers_of(algorithm), state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        algorithm.step = state["step"]
        keeper.state = state["keeper"]
        log.update(state["log"])

    def after_step(self, algorithm: StepAlgorithm, keeper: KeepLast, log: dict[str, Any]) -> None:
        def save() -> None:
            state = {
                "format": CHECKPOINT_FORMAT,
                "step": algorithm.step,
                "algorithm": algorithm.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in optimizers_of(algorithm)],
                "keeper": keeper.state,
                "log": log,
            }
            with atomic_path(self._path) as partial:
                torch.save(state, partial)
            self._saved_at = time.monotonic()

        if time.monotonic() - self._saved_at >= self._seconds:
            save()
        if self._at_boundary:
            self._at_boundary(save)
