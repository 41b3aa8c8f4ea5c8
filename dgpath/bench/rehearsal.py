"""What one run costs, from a few of its real steps."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from dgpath.bench.jobs import RunJob
from dgpath.bench.prepared import Prepared
from dgpath.bench.sites import OpenSites, by_slide, patches_to_fit
from dgpath.bench.trials import Trials
from dgpath.data.splits import HOLDOUT, TRAIN, VALIDATION, split_fold
from dgpath.training.algorithm import StepAlgorithm
from dgpath.training.inference import patch_outputs, read_chunks
from dgpath.training.loop import fit
from dgpath.training.model import Model
from dgpath.training.source_data import SourceData

_WARM_UP_STEPS, _FEWEST_STEPS, _MOST_STEPS = 2, 2, 30
_ENOUGH_SECONDS = 1.0
# A checkpoint has the weights, Adam's two moments and the best weights so far.
_CHECKPOINT_COPIES = 4


@dataclass(frozen=True)
class Costs:
    """Seconds for one ``training`` with its validations, to ``score`` a sample and to ``encode`` a patch."""

    training: float
    score: float
    encode: float
    model_bytes: int
    checkpoint_bytes: int
    feature_width: int


class _EnoughError(Exception):
    """Ends a training that has been timed."""


class _Stopwatch:
    """Takes a training's reports of progress, and stops it once its pace is known."""

    def __init__(self) -> None:
        self._times, self._shares = [perf_counter()], [0.0]

    def __call__(self, share: float) -> None:
        if share > self._shares[-1]:
            self._times.append(perf_counter())
            self._shares.append(share)
        timed = len(self._times) - 1 - _WARM_UP_STEPS
        if share < 1 and timed >= _FEWEST_STEPS:
            is_long = self._times[-1] - self._times[_WARM_UP_STEPS] > _ENOUGH_SECONDS
            if is_long or timed >= _MOST_STEPS:
                raise _EnoughError

    def total(self) -> float:
        """The time so far, and what is left at the median pace."""
        paces = (np.diff(self._times) / np.diff(self._shares))[_WARM_UP_STEPS:]
        left = (1 - self._shares[-1]) * float(np.median(paces)) if len(paces) else 0.0
        return perf_counter() - self._times[0] + left


class _Noise:
    """A `Reader` in place of frozen features that are not cached yet."""

    def __init__(self, width: int) -> None:
        self._rows = np.random.default_rng(0).standard_normal((4096, width), np.float32)

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self._rows[positions % len(self._rows)]


def measure(run: RunJob, cohort: Prepared, scratch: Path, *, encodes: bool) -> Costs:
    """Time ``run`` on its source sites, and with ``encodes`` its frozen backbone too. Nothing is written."""
    card = run.card
    items = cohort.items.assign(side=split_fold(cohort.items, run.holdout, run.seed, run.shares))
    items = items[items["side"] != HOLDOUT]
    patch_size = card.geometry.patch_size if card.geometry else None
    sources = stored = OpenSites.of(cohort, items, patch_size)
    if run.features and all(path.exists() for views in run.features.values() for path in views):
        sources = OpenSites.of(cohort, items, patch_size, run.features)
    elif run.features and card.feature_width:
        sources = replace(stored, views=[_Noise(card.feature_width)])

    with run.shared.runtime.applied():
        began = perf_counter()
        fit_sample = partial(patches_to_fit, cohort, run.holdout, patch_size or 0)
        model = Trials(run, sources, fit_sample, scratch, lambda share: None).new_model(0)
        sites = [*card.sites, *sorted(set(items["site"]) - set(card.sites))]
        training, validation = (
            sources.units(by_slide(rows) if model._bag_size else rows, card.classes, sites)
            for rows in (sources.items[sources.items["side"] == side] for side in (TRAIN, VALIDATION))
        )
        preparing, stopwatch = perf_counter() - began, _Stopwatch()
        data = SourceData(model, training, validation, stopwatch)
        evaluations = min(model._train.evaluations, model._train.steps)
        model._train.evaluations = 1  # Validations are counted apart, from the cost of scoring.
        with suppress(_EnoughError):
            fit(model, data, keep_best=False)
        seconds = preparing + stopwatch.total()

        positions = np.arange(min(sources.items["count"].sum(), model._chunk_size))
        width = next(patch_outputs(model, sources.views[0], positions[:1])).features.shape[1]
        score = _seconds_each(
            lambda: [output.logits.cpu() for output in patch_outputs(model, sources.views[0], positions)],
            len(positions),
        )
        encode = _encoding_seconds(model, stored, positions) if encodes else 0.0
    size = sum(value.nbytes for value in model.state_dict().values() if isinstance(value, torch.Tensor))
    has_steps = isinstance(model.algorithm, StepAlgorithm)
    validated = sum(
        samples.shape[: 2 if model._bag_size else 1].numel() for samples, *_ in data._staged_validation
    )
    seconds += validated * score * (evaluations if has_steps else 0)
    return Costs(seconds, score, encode, size, size * _CHECKPOINT_COPIES * has_steps, width)


def _encoding_seconds(model: Model, patches: OpenSites, positions: np.ndarray) -> float:
    assert model.pixels is not None
    model.pixels.train()

    @torch.no_grad()
    def encode() -> None:
        for chunk in read_chunks(patches.views[0], positions, model._runtime, len(positions)):
            model._encode(chunk).cpu()

    return _seconds_each(encode, len(positions))


def _seconds_each(work: Callable[[], object], count: int) -> float:
    """Of the second call, as the first sets up kernels and buffers."""
    work()
    began = perf_counter()
    work()
    return (perf_counter() - began) / count
