"""A class for each sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from dgpath.targets.base import Target, weighted_mean

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Classification(Target):
    task = "classification"
    columns = ("label",)
    verdict_metrics = ("balanced_accuracy", "accuracy", "auc")
    balances_strata = True

    classes: list[str]

    @classmethod
    def of(cls, rows: pd.DataFrame) -> Self:
        return cls(sorted(rows["label"].unique(), key=lambda name: (name.casefold(), name)))

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def stratum_names(self) -> list[str]:
        return list(self.classes)

    @property
    def output_names(self) -> list[str]:
        return list(self.classes)

    def strata(self, rows: pd.DataFrame) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(rows["label"]).astype(np.int64)

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        return self.strata(rows)

    def loss(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        import torch.nn.functional as F

        if outputs.ndim == 2 and weights is None:
            return F.cross_entropy(outputs, targets)
        chosen = targets.expand(outputs.shape[:-1])[..., None]
        return weighted_mean(-outputs.log_softmax(-1).gather(-1, chosen)[..., 0], weights)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        odds = np.exp(outputs - outputs.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def prediction_columns(self, values: np.ndarray) -> dict[str, Any]:
        columns = {f"p_{name}": values[:, at].astype(float).round(8) for at, name in enumerate(self.classes)}
        return {"predicted": np.array(self.classes, object)[values.argmax(1)], **columns}

    def selection_score(
        self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, metric: str
    ) -> float:
        return float(np.average(outputs.argmax(1) == targets, weights=weights))

    def shortfall(self, rows: pd.DataFrame) -> str | None:
        return "have fewer than two classes" if rows["label"].nunique() < 2 else None
