"""A number for each sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from dgpath.targets.base import Target, weighted_mean

if TYPE_CHECKING:
    from torch import Tensor

_QUANTILES = (1 / 3, 2 / 3)


@dataclass(frozen=True)
class Regression(Target):
    """The head predicts in standard deviations from the sources' ``mean``. ``cuts`` part the strata."""

    task = "regression"
    columns = ("label",)
    verdict_metrics = ("mae",)

    mean: float
    std: float
    cuts: list[float]

    @classmethod
    def of(cls, rows: pd.DataFrame) -> Self:
        values = rows["label"].to_numpy(float)
        cuts = np.unique(np.quantile(values, _QUANTILES))
        return cls(float(values.mean()), float(values.std()) or 1.0, cuts.tolist())

    @property
    def stratum_names(self) -> list[str]:
        return [*(f"up to {cut:g}" for cut in self.cuts), f"over {self.cuts[-1]:g}"]

    def strata(self, rows: pd.DataFrame) -> np.ndarray:
        return np.searchsorted(self.cuts, rows["label"].to_numpy(float))

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return ((rows["label"].to_numpy(float) - self.mean) / self.std).astype(np.float32)

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return weighted_mean((outputs[..., 0] - targets).square() / 2, weights)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(float) * self.std + self.mean

    def prediction_columns(self, values: np.ndarray) -> dict[str, Any]:
        return {"predicted": values[:, 0].astype(float), "source_mean": self.mean}

    def selection_score(
        self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, metric: str
    ) -> float:
        return -self.std * float(np.average(np.abs(outputs[:, 0] - targets), weights=weights))

    def shortfall(self, rows: pd.DataFrame) -> str | None:
        return "have fewer than two different values" if rows["label"].nunique() < 2 else None
