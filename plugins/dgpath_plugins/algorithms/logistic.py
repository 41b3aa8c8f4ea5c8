import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from dgpath import LogUniform, option
from dgpath_plugins.algorithms.classical import Classical


class Logistic(Classical):
    """Multinomial logistic regression with an L2 penalty on frozen or imported features: a linear probe."""

    name = "logistic"

    c: float = option(1.0, "Inverse strength of the L2 penalty", search=LogUniform(1e-3, 10), gt=0)
    iterations: int = option(1000, "Most L-BFGS iterations", ge=1)

    def build(self) -> None:
        super().build()
        self.declare("weight", "bias")

    def learn(self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        fitted = LogisticRegression(C=self.c, max_iter=self.iterations).fit(features, labels, weights)
        self.weight = torch.tensor(fitted.coef_, dtype=torch.float32).contiguous()
        self.bias = torch.tensor(fitted.intercept_, dtype=torch.float32)

    def scores(self, features: Tensor) -> Tensor:
        logits = F.linear(features, self.weight, self.bias)
        # Two classes have one row of weights: the second class against the first.
        return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
