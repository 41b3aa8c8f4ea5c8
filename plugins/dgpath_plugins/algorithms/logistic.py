import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from dgpath import LogUniform, option
from dgpath_plugins.algorithms.classical import Classical


class Logistic(Classical):
    """Multinomial logistic regression with an L2 penalty on frozen or imported features: a linear probe.

    https://doi.org/10.2307/2347628
    """

    name = "logistic"

    c: float | None = option(
        None,
        "Inverse strength of the L2 penalty. Default: that of train.penalty where the study has one, else 1",
        search=LogUniform(1e-3, 10),
        gt=0,
    )
    iterations: int = option(1000, "Most L-BFGS iterations", ge=1)

    def build(self) -> None:
        super().build()
        self.declare("weight", "bias")

    def learn(self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        fitted = LogisticRegression(C=self.c or self._studys_c(labels), max_iter=self.iterations).fit(
            features, labels, weights
        )
        self.weight = torch.tensor(fitted.coef_, dtype=torch.float32).contiguous()
        self.bias = torch.tensor(fitted.intercept_, dtype=torch.float32)

    def _studys_c(self, labels: np.ndarray) -> float:
        if self.task.penalty is None:
            return 1.0
        # scikit-learn sums its loss. Two classes get the difference of two rows, with twice their |W|².
        rows = 2 if labels.max() == 1 else 1
        return rows / (len(labels) * self.task.penalty) if self.task.penalty else np.inf

    def scores(self, features: Tensor) -> Tensor:
        logits = F.linear(features, self.weight, self.bias)
        # Two classes have one row of weights: the second class against the first.
        return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
