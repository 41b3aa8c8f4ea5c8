"""A study from Python, on the synthetic cohort, with an algorithm that is defined right here."""

import pandas as pd
import torch.nn.functional as F
from torch import Tensor

import dgpath


class Smoothed(dgpath.StepAlgorithm):
    """ERM with label smoothing."""

    name = "smoothed"

    amount: float = dgpath.option(0.1, "Share of each label that is spread over all classes", ge=0, lt=1)

    def loss(self, batch: dgpath.Batch) -> Tensor:
        return F.cross_entropy(self.network(batch.inputs).logits, batch.labels, label_smoothing=self.amount)


if __name__ == "__main__":
    study = dgpath.run_study("demo", [Smoothed, "coral"], "cnn3", settings={"smoothed.amount": 0.2})

    for each in study.comparisons:
        print(f"{each['algo']} against {each['baseline']}: {each['delta']:+.1%}, {each['verdict']}")

    predictions = pd.read_csv(study.folder / "predictions.csv")
    mistakes = predictions[predictions["label"] != predictions["predicted"]]
    print(pd.crosstab(mistakes["holdout"], mistakes["algo"]))
