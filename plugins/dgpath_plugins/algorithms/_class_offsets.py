"""Offsets for a classifier's logits, so that no class is favoured on data that it has not seen."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Newton's method converges in a few of these; its steps are bounded so that a bad start cannot overshoot.
_ITERATIONS = 30


def fit_class_offsets(logits: Tensor, labels: Tensor) -> Tensor:
    """The offsets (classes,) with the least cross-entropy when classes count equally.

    They have a standard normal prior, against as many samples as the class weights leave in effect, so a
    class with a few samples moves little. A class with none keeps an offset of zero.
    """
    present, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    weights = 1 / counts[labels].double()
    weights *= weights.sum() / weights.square().sum()
    known, truth = logits[:, present].double(), F.one_hot(labels)
    offsets = known.new_zeros(len(present))
    for _ in range(_ITERATIONS):
        probabilities = (known + offsets).softmax(1)
        weighted = weights[:, None] * probabilities
        gradient = weights @ (probabilities - truth) + offsets
        hessian = (weighted.sum(0) + 1).diag() - weighted.T @ probabilities
        step = torch.linalg.solve(hessian, gradient)
        offsets -= step / step.abs().max().clamp_min(1)
    return logits.new_zeros(logits.shape[1]).index_copy_(0, present, offsets.to(logits.dtype))
