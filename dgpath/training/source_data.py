"""All the data that an algorithm is handed. Nothing in it leads to the held-out site."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dgpath.cohort.batches import BalancedSampler, prefetch, read_units
from dgpath.cohort.samples import ArrayReader, Units
from dgpath.features.encoding.pipeline import FEATURE_CHUNK, FeatureScaler
from dgpath.seeding import stream
from dgpath.training.aggregator import FeaturePooling
from dgpath.training.batch import Batch

if TYPE_CHECKING:
    from dgpath.training.learner import Learner

_SCALER_SAMPLES = 4096
_BAGS_PER_PASS = 8
_POOLED_PER_PASS = 512
# Below this size a batch of features is read more quickly than it is handed from one thread to another.
_LIGHT_BYTES = 2**23
_MOST_VALIDATION_BYTES = 2**28


class OutOfFold(NamedTuple):
    """Raw ``scores`` (N, outputs) for source samples, each from a model that had not seen its patient.

    ``labels`` are the samples' strata. The scores are on the scale of the model's own outputs.
    """

    ids: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


class _Staged(NamedTuple):
    units: Units
    samples: Tensor
    indices: Tensor
    targets: Tensor | None


class SourceData:
    """The source sites' training and validation data, as batches on the device.

    ``seconds_waited`` is how long training has waited for data.
    """

    def __init__(
        self,
        model: "Learner",
        training: Units,
        validation: Units,
        report: Callable[[float], None] | None = None,
    ) -> None:
        self._model, self._runtime, self._seed, self._report = model, model.runtime, model.card.seed, report
        self.has_validation = len(validation) > 0
        self.seconds_waited = 0.0
        self.out_of_fold: OutOfFold | None = None
        self._fit_scaler(training)
        # Pooled slides are few, so they are preprocessed once and not at every step.
        self._is_pooled = isinstance(model.aggregator, FeaturePooling)
        self._training, self._validation = (
            self._preprocessed(units) if self._is_pooled and len(units) else units
            for units in (training, validation)
        )

    def batches(self, stop: int, start: int = 0) -> Iterator[Batch]:
        """The augmented training batches of steps ``start`` to ``stop``, the same for every arm.

        The global random generators are seeded for the step as each batch is yielded.
        """
        model, units = self._model, self._training
        options, proportional = model.options, not model.target.balances_strata
        sampler = BalancedSampler(
            units, options.batch_size, self._seed, options.balance, proportional=proportional
        )
        leaves_no_choice = len(units.views) == 1 and units.counts.max() == 1 and not model.bag_size

        def read(job: tuple[int, np.ndarray]) -> _Staged:
            chosen = units.take(job[1])
            if leaves_no_choice:
                return self._staged(chosen, units.views[0].read(chosen.starts))
            return self._read(chosen, stream(self._seed, "samples", job[0]), augmented=True)

        is_light = model.card.feature_width and self._bytes(options.batch_size) < _LIGHT_BYTES
        threads = 0 if is_light and self._runtime.device == "cpu" else self._runtime.reader_threads
        staged = prefetch(read, ((step, sampler.units_at(step)) for step in range(start, stop)), threads)
        for step in range(start, stop):
            began = time.perf_counter()
            ready = next(staged)
            self.seconds_waited += time.perf_counter() - began
            self._runtime.reseed(self._seed, "step", step)
            yield self._to_batch(ready, augment=True)

    def training_sample(self, limit: int) -> Batch:
        """At most ``limit`` distinct training samples, as even over sites and classes as the data allows."""
        rng = stream(self._seed, "training sample")
        units = self._training.even_sample(limit, rng, whole=self._model.bag_size is not None)
        self._runtime.reseed(self._seed, "training sample")
        return self._to_batch(self._read(units, rng, augmented=True), augment=True)

    def training_pass(self) -> Iterator[Batch]:
        """Every training slide or patch once, not augmented, in several batches."""
        units = self._training.take(np.argsort(self._training.sites, kind="stable"))
        chunks = self._read_chunks(units, stream(self._seed, "training pass"))
        return (self._to_batch(staged, augment=False) for staged in chunks)

    def validation(self) -> Iterator[Batch]:
        """A bounded, fixed sample of the validation data, not augmented. There may be none."""
        is_large = self._bytes(min(len(self._validation), self._validation_limit)) > _MOST_VALIDATION_BYTES
        chunks = self._read_validation() if is_large else self._kept_validation
        return (self._to_batch(staged, augment=False) for staged in chunks)

    def report_out_of_fold(self, sample: Batch, scores: Tensor) -> None:
        """Hand over ``scores`` (N, outputs) for a `training_sample`, each made without the sample's patient.

        They must be on the scale of `Algorithm.forward`'s logits. dgpath calibrates the model by them, which
        spares it further trainings.
        """
        values = scores.detach().double().cpu().numpy()
        self.out_of_fold = OutOfFold(sample.ids, sample.labels.cpu().numpy(), values)

    def progress(self, share: float) -> None:
        """Tell the progress bar how much of `Algorithm.fit` is done, from 0 to 1."""
        if self._report:
            self._report(share)

    def _fit_scaler(self, training: Units) -> None:
        if (scaler := self._model.scaler) is None:
            return
        rng = stream(self._seed, "scaler")
        sample = training.even_sample(_SCALER_SAMPLES, rng)
        rows = self._runtime.upload(torch.from_numpy(read_units(sample, rng, None, augmented=False)))
        if isinstance(scaler, FeatureScaler):
            scaler.fit(rows)
            # Bags are standardised as they are read, on the host.
            self._mean, self._scale = scaler.mean.cpu().numpy(), (1 / scaler.std).cpu().numpy()
        else:
            self._runtime.reseed(self._seed, "fit pooling")
            scaler.fit(rows, rows.new_tensor(sample.labels, dtype=torch.int64))

    @torch.no_grad()
    def _preprocessed(self, units: Units) -> Units:
        chunks = np.split(units.starts, range(_POOLED_PER_PASS, len(units), _POOLED_PER_PASS))
        views = []
        for view in units.views:
            pieces = (self._runtime.upload(torch.from_numpy(view.read(chunk))) for chunk in chunks)
            views.append(
                ArrayReader(torch.cat([self._model.preprocess(each) for each in pieces]).cpu().numpy())
            )
        return replace(units, views=views, starts=np.arange(len(units)))

    def _bytes(self, count: int) -> int:
        """The size of a batch of ``count`` feature vectors or bags."""
        tiles = min(self._model.bag_size or 1, self._training.counts.max())
        return count * tiles * (self._model.card.feature_width or 0) * 4

    @property
    def _validation_limit(self) -> int:
        limit, bag_size = self._model.options.validation_samples, self._model.bag_size
        return min(limit, max(32, 2**17 // bag_size)) if bag_size else limit

    @cached_property
    def _kept_validation(self) -> list[_Staged]:
        return list(self._read_validation())

    def _read_validation(self) -> Iterator[_Staged]:
        rng, is_bags = stream(self._seed, "validation"), self._model.bag_size is not None
        return self._read_chunks(
            self._validation.even_sample(self._validation_limit, rng, whole=is_bags), rng
        )

    def _read_chunks(self, units: Units, rng: np.random.Generator) -> Iterator[_Staged]:
        model = self._model
        size = (
            _BAGS_PER_PASS
            if model.bag_size
            else FEATURE_CHUNK
            if model.card.feature_width
            else model.chunk_size
        )
        for at in range(0, len(units), size):
            yield self._read(units.take(np.arange(at, min(at + size, len(units)))), rng, augmented=False)

    def _read(self, units: Units, rng: np.random.Generator, *, augmented: bool) -> _Staged:
        model = self._model
        samples = read_units(
            units, rng, model.bag_size, augmented=augmented, coordinates=model.uses_coordinates
        )
        if model.bag_size and model.scaler:
            # NumPy standardises the tiles in place, since torch would start threads that slow training's.
            for bag, count in zip(samples, units.counts.tolist(), strict=True):
                tiles = bag[:count, : model.sample_width]
                tiles -= self._mean
                tiles *= self._scale
        return self._staged(units, samples)

    def _staged(self, units: Units, samples: np.ndarray) -> _Staged:
        stage, targets = self._runtime.stage, units.metadata.targets
        indices = stage(np.array([units.labels, units.sites], np.int64))
        return _Staged(
            units, stage(samples), indices, None if targets is None else stage(targets[units.rows])
        )

    def _to_batch(self, staged: _Staged, *, augment: bool) -> Batch:
        model, upload = self._model, self._runtime.upload
        inputs = upload(staged.samples)
        if inputs.dtype == torch.uint8 and model.pixels:
            model.pixels.train(augment)
        if not (self._is_pooled or model.bag_size):
            with torch.no_grad():
                inputs = model.preprocess(inputs)
        labels, sites = upload(staged.indices).unbind()
        sizes = np.bincount(staged.units.sites)
        return Batch(
            inputs,
            labels,
            sites,
            tuple(sizes[sizes > 0].tolist()),
            tuple(sizes.nonzero()[0].tolist()),
            model.target,
            None if staged.targets is None else upload(staged.targets),
            staged.units.metadata,
            staged.units.rows,
        )
