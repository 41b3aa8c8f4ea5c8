from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Algorithm, Batch, Output, SourceData, option

# As multiples of the features' total variance.
_USUAL_PENALTY = 1.5
_LIGHTER_PENALTIES = (0.5, 0.15, 0.05, 0.015, 0.005, 0.0015)
_HEAVIER_PENALTIES = (5.0, 15.0, 50.0, 150.0)
_LEAST_VARIANCE = 1e-12


class Solution(NamedTuple):
    """``weight`` (D, outputs) and ``bias`` (outputs,), and the dual form (N rows) behind them."""

    weight: Tensor
    bias: Tensor
    precision: Tensor
    dual: Tensor

    def errors_without(self, groups: Tensor) -> Tensor:
        """Each row's error when its group is left out. That takes the group's block of the inverse alone."""
        errors, order = torch.empty_like(self.dual), groups.argsort(stable=True)
        sizes = torch.bincount(groups)[groups[order]]
        for size in sizes.unique().tolist():
            rows = order[sizes == size].view(-1, size)
            errors[rows] = torch.linalg.solve(
                self.precision[rows[:, :, None], rows[:, None]], self.dual[rows]
            )
        return errors


class Ridge(Algorithm):
    """Ridge regression on pooled features, in which a patient's slides share their error.

    With the aggregator `covariance`, this is `recommended` on features. It is solved exactly, and takes the
    penalty under which the source labels are likeliest. It regresses on one-hot classes, on a number, or on
    Cox's martingale residuals. The saved model is one linear layer, and holds no slide's features.
    """

    name = "ridge"
    accepts = ("features",)
    tasks = ("classification", "regression", "survival")
    aggregator = "covariance"
    uses_penalty = False

    samples: int = option(5000, "Most training samples; memory grows with their square", ge=2, le=20_000)
    shared_error: float = option(
        2 / 3, "Correlation between the errors of one patient's slides. 0 is ordinary ridge", ge=0, le=0.99
    )

    weight: Tensor
    bias: Tensor

    def build(self) -> None:
        self.register_buffer("weight", torch.zeros(self.task.input_shape[0], self.task.num_outputs))
        self.register_buffer("bias", torch.zeros(self.task.num_outputs))

    def fit(self, data: SourceData) -> None:
        sample = data.training_sample(self.samples)
        inputs, responses = sample.inputs, self._responses(sample)
        patients = sample.groups.unique(return_inverse=True)[1]
        solution, width = solve(inputs, responses, patients, self.shared_error), self.task.feature_width
        if width and inputs[:, width:].any():
            of_means = solve(inputs[:, :width], responses, patients, self.shared_error)
            # Where the covariance is mostly noise, the mean does better alone.
            if _is_clearly_better(of_means, solution, patients):
                solution = of_means
        scale, shift = torch.ones_like(responses[0]), 0
        if self.task.num_outputs > 1:
            # A class's probability over its share, less 1, is near its logit among equally common classes.
            scale, shift = 1 / responses.mean(0).clamp_min(1 / len(responses)), -1
            errors = solution.errors_without(_calibration_groups(responses, sample.own_sites, patients))
            data.report_out_of_fold(sample, (responses - errors) * scale + shift)
        self.weight.zero_()[: len(solution.weight)] = solution.weight * scale
        self.bias.copy_(solution.bias * scale + shift)
        data.progress(1.0)

    def forward(self, inputs: Tensor) -> Output:
        return Output(inputs, inputs @ self.weight + self.bias)

    def _responses(self, sample: Batch) -> Tensor:
        if self.task.num_outputs > 1:
            return F.one_hot(sample.labels, self.task.num_outputs).double()
        # The loss's slope at zero is the standardised number, or else the martingale residual within a site.
        with torch.enable_grad():
            zeros = sample.inputs.new_zeros(len(sample), 1, requires_grad=True)
            return -len(sample) * torch.autograd.grad(sample.loss(zeros), zeros)[0].double()


def solve(inputs: Tensor, responses: Tensor, patients: Tensor, shared_error: float) -> Solution:
    """Generalised ridge regression of ``responses`` (N, outputs) on ``inputs`` (N, D), in its dual form."""
    centre, mean = inputs.mean(0), responses.mean(0)
    inputs, centred = inputs - centre, responses - mean
    kernel = (inputs @ inputs.T).double()
    variance = kernel.diagonal().mean().clamp_min(_LEAST_VARIANCE)
    # The added constant lets the bias follow the patients, where the mean above follows the slides.
    kernel = kernel / variance + 1
    noise = (shared_error * (patients[:, None] == patients).double()).fill_diagonal_(1)

    precision = torch.cholesky_inverse(_likeliest_factor(kernel, noise, centred))
    dual = precision @ centred
    weight = inputs.T @ (dual / variance).to(inputs.dtype)
    bias = (mean + dual.sum(0)).to(inputs.dtype) - centre @ weight
    return Solution(weight, bias, precision, dual)


def _likeliest_factor(kernel: Tensor, noise: Tensor, responses: Tensor) -> Tensor:
    """The Cholesky factor of ``kernel + penalty · noise``, at the penalty where the likelihood peaks.

    The search walks from a usual penalty for as long as the likelihood rises, which takes a few trials.
    """

    def trial(penalty: float) -> tuple[float, Tensor]:
        factor = torch.linalg.cholesky(torch.add(kernel, noise, alpha=penalty))
        return _log_likelihood(factor, responses), factor

    best = first = trial(_USUAL_PENALTY)
    for penalties in (_LIGHTER_PENALTIES, _HEAVIER_PENALTIES):
        for candidate in map(trial, penalties):
            if not candidate[0] > best[0]:
                break
            best = candidate
        if best is not first:
            break
    return best[1]


def _log_likelihood(factor: Tensor, responses: Tensor) -> float:
    """Of a Gaussian with the covariance ``factor @ factor.T`` at its likeliest scale, up to a constant."""
    squares = torch.linalg.solve_triangular(factor, responses, upper=False).square().sum()
    return -float(len(factor) / 2 * squares.log() + factor.diagonal().log().sum())


def _calibration_groups(one_hot: Tensor, sites: Tensor, patients: Tensor) -> Tensor:
    """What to leave out with each row. Whole sites show how much the scores shift at a new one.

    Without a site that holds most of a class, the model would be a much weaker one. There patients serve.
    """
    counts = one_hot.new_zeros(int(sites.max()) + 1, one_hot.shape[1]).index_add(0, sites, one_hot)
    is_needed = (counts > counts.sum(0) / 2).any(1)
    return torch.where(is_needed[sites], len(counts) + patients, sites)


def _is_clearly_better(one: Solution, other: Solution, patients: Tensor) -> bool:
    """Whether its squared error is lower by more than one standard error, over patients."""
    gains = (other.errors_without(patients).square() - one.errors_without(patients).square()).sum(1)
    gains = gains.new_zeros(int(patients.max()) + 1).index_add(0, patients, gains) / torch.bincount(patients)
    return len(gains) > 1 and bool(gains.mean() > gains.std() / len(gains) ** 0.5)
