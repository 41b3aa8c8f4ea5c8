"""The interface that every kind of target has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Target(ABC):
    """Owns the head's width, the loss, the strata of a batch and the metrics. Make one with `of`."""

    task: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]
    """The columns that hold the truth, in a cohort and in a table of predictions."""
    verdict_metrics: ClassVar[tuple[str, ...]]
    """What a verdict can be about. The first is the default."""
    balances_strata: ClassVar[bool] = False
    """Whether training gives each stratum the same weight, whatever its size."""

    @classmethod
    @abstractmethod
    def of(cls, rows: pd.DataFrame) -> Self:
        """The target as these rows of the source sites define it."""

    @property
    def spec(self) -> dict[str, Any]:
        return {"task": self.task, **asdict(self)}

    @property
    def width(self) -> int:
        """The number of a head's outputs."""
        return 1

    @property
    @abstractmethod
    def stratum_names(self) -> list[str]:
        """The classes, or the bins that stand in for them."""

    @property
    def output_names(self) -> list[str]:
        """The names of the columns of `decode`."""
        return [self.task]

    @abstractmethod
    def strata(self, rows: pd.DataFrame) -> np.ndarray:
        """Each row's position in `stratum_names`, or -1 for a class that the sources lack."""

    @abstractmethod
    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """The ``targets`` that `loss` takes, one row for each of ``rows``."""

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean loss of ``outputs`` (..., N, width), with ``weights`` (..., N), for each leading index."""

    @abstractmethod
    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """A head's outputs (N, width) as probabilities, numbers or risks (N, width)."""

    @abstractmethod
    def prediction_columns(self, values: np.ndarray) -> dict[str, Any]:
        """The columns of a table of predictions, from the ``values`` of `decode`."""

    @abstractmethod
    def selection_score(
        self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, metric: str
    ) -> float:
        """How good ``outputs`` (N, width) on validation data are by ``metric``. Higher is always better."""

    def calibrated(self, values: np.ndarray) -> Self:
        """The target once it has seen the trained model's ``values`` for the sources."""
        return self

    def shortfall(self, rows: pd.DataFrame) -> str | None:
        """Why nothing can be learnt from these source rows, if so, as the end of "the source sites ..."."""
        return None


def weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return values.mean(-1)
    return (values * weights).sum(-1) / weights.sum(-1).clamp_min(1e-12)
