"""All the data that an algorithm is handed. Nothing in it leads to the held-out site."""

import time
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dgpath.data.batches import BalancedSampler, prefetch, read_units
from dgpath.data.samples import Units
from dgpath.seeding import stream
from dgpath.training.batch import Batch
from dgpath.training.model import FEATURE_CHUNK, Model

_SCALER_SAMPLES = 4096
_BAGS_PER_PASS = 8

Staged = tuple[Tensor, Tensor, tuple[int, ...]]


class SourceData:
    """The source sites' training and validation data, as batches on the device."""

    def __init__(
        self, model: Model, training: Units, validation: Units, report: Callable[[float], None] | None = None
    ) -> None:
        self._model, self._runtime, self._seed = model, model._runtime, model._card.seed
        self._training, self._validation, self._report = training, validation, report
        self._sampler = BalancedSampler(training, model._train.batch_size, len(model.classes), self._seed)
        self._seconds_waited = 0.0
        if model.scaler:
            rng = stream(self._seed, "scaler")
            rows = read_units(training.even_sample(_SCALER_SAMPLES, rng), rng, None, augmented=False)
            model.scaler.fit(self._runtime.upload(torch.from_numpy(rows)))

    def batches(self, stop: int, start: int = 0) -> Iterator[Batch]:
        """The augmented training batches of steps ``start`` to ``stop``, the same for every arm.

        The global random generators are seeded for the step as each batch is yielded.
        """

        def read(job: tuple[int, np.ndarray]) -> Staged:
            return self._stage(
                self._training.take(job[1]), stream(self._seed, "samples", job[0]), augmented=True
            )

        # Reading a few rows of features is quicker than handing them from one thread to another.
        is_light = (
            self._model.scaler is not None and self._model._bag_size is None and self._runtime.device == "cpu"
        )
        jobs = ((step, self._sampler.units_at(step)) for step in range(start, stop))
        staged = prefetch(read, jobs, 0 if is_light else self._runtime.reader_threads)
        for step in range(start, stop):
            began = time.perf_counter()
            ready = next(staged)
            self._seconds_waited += time.perf_counter() - began
            self._runtime.reseed(self._seed, "step", step)
            yield self._to_batch(ready, augment=True)

    def training_sample(self, limit: int) -> Batch:
        """At most ``limit`` distinct training samples, as even over sites and classes as the data allows."""
        rng = stream(self._seed, "training sample")
        units = self._training.even_sample(limit, rng, whole=self._model._bag_size is not None)
        self._runtime.reseed(self._seed, "training sample")
        return self._to_batch(self._stage(units, rng, augmented=True), augment=True)

    def validation(self) -> Iterator[Batch]:
        """A bounded, fixed sample of the validation data, not augmented. There may be none."""
        return (self._to_batch(staged, augment=False) for staged in self._staged_validation)

    def progress(self, share: float) -> None:
        """Tell the progress bar how much of `Algorithm.fit` is done, from 0 to 1."""
        if self._report:
            self._report(share)

    @cached_property
    def _staged_validation(self) -> list[Staged]:
        model, rng = self._model, stream(self._seed, "validation")
        is_bags = model._bag_size is not None
        limit = model._train.validation_samples
        # Bags are large, so that their number is bounded by the memory they take as well.
        limit = min(limit, max(32, 2**17 // model._bag_size)) if model._bag_size else limit
        units = self._validation.even_sample(limit, rng, whole=is_bags)
        size = _BAGS_PER_PASS if is_bags else FEATURE_CHUNK if model.scaler else model._chunk_size
        chunks = (np.arange(at, min(at + size, len(units))) for at in range(0, len(units), size))
        return [self._stage(units.take(chunk), rng, augmented=False) for chunk in chunks]

    def _stage(self, units: Units, rng: np.random.Generator, *, augmented: bool) -> Staged:
        samples = read_units(units, rng, self._model._bag_size, augmented=augmented)
        sizes = tuple(np.unique(units.sites, return_counts=True)[1].tolist())
        indices = np.stack([units.labels, units.sites]).astype(np.int64)
        return self._runtime.stage(samples), self._runtime.stage(indices), sizes

    @torch.no_grad()
    def _to_batch(self, staged: Staged, *, augment: bool) -> Batch:
        samples, indices, sizes = staged
        if samples.dtype == torch.uint8 and self._model.pixels:
            self._model.pixels.train(augment)
        labels, sites = self._runtime.upload(indices)
        return Batch(self._model._prepare(self._runtime.upload(samples)), labels, sites, sizes)
