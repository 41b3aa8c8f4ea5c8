from types import MappingProxyType

import torch
from torch import Tensor

from dgpath import Output, SourceData, option

from ._class_offsets import fit_class_offsets
from .erm import ERM


class Recommended(ERM):
    """The recipe to try first: light augmentation, averaged weights, and predictions averaged over turns.

    On imported or pooled features, `ridge` runs in its place, on the mean and covariance of a slide.
    """

    name = "recommended"
    on_features = "ridge"
    transforms = ("hed",)
    defaults = MappingProxyType(
        {
            "train.augment": ["flips", "affine", "blur"],
            "train.average_last": 0.3,
            "hed.sigma": 0.025,
            "recommended.turns": 4,
        }
    )

    # A saved model that does not state this was made with one view, so the recipe's value is in `defaults`.
    turns: int = option(
        1, "Quarter turns of an image that a prediction averages; a study takes 4 unless told", ge=1, le=4
    )
    class_offsets: bool = option(True, "Fit an offset to each class's logit on the source validation data")

    _is_learning = False

    def prepare(self, data: SourceData) -> None:
        self._is_learning = True  # One view is enough for the training curve.

    @torch.no_grad()
    def finish(self, data: SourceData) -> None:
        """A network memorises a rare class that balanced batches repeat, and then finds too little of it."""
        self._is_learning = False
        target = self.task.target
        if self.class_offsets and data.has_validation and (target is None or target.balances_strata):
            pieces = [(self(batch.inputs).logits, batch.labels) for batch in data.validation()]
            logits, labels = (torch.cat(column).cpu() for column in zip(*pieces, strict=True))
            bias = self.network.classifier.bias
            bias.add_(fit_class_offsets(logits, labels).to(bias.device))

    def forward(self, inputs: Tensor) -> Output:
        if self.turns == 1 or self._is_learning or inputs.ndim != 4:
            return self.network(inputs)
        views = [
            self.network(inputs.rot90(turn, (2, 3)).contiguous(memory_format=torch.channels_last))
            for turn in range(self.turns)
        ]
        return Output(*(torch.stack(column).mean(0) for column in zip(*views, strict=True)))
