"""A trained model's outputs on stored samples, a chunk at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dgpath.data.batches import prefetch
from dgpath.data.samples import Reader
from dgpath.training.batch import Output
from dgpath.training.model import FEATURE_CHUNK, Model
from dgpath.training.runtime import Runtime


class SlideScore(NamedTuple):
    """A slide's (classes,) probabilities; and its patches' (N, classes) probabilities or (N,) attention."""

    probabilities: np.ndarray
    patches: np.ndarray | None
    attention: np.ndarray | None


def read_chunks(reader: Reader, positions: np.ndarray, runtime: Runtime, size: int) -> Iterator[Tensor]:
    chunks = np.split(positions, range(size, len(positions), size)) if len(positions) else []
    threads = runtime.reader_threads if len(chunks) > 1 else 0
    return map(runtime.upload, prefetch(lambda chunk: runtime.stage(reader.read(chunk)), chunks, threads))


def _model_chunks(model: Model, reader: Reader, positions: np.ndarray) -> Iterator[Tensor]:
    # A frozen model reads cached features in a study, and pixels afterwards.
    is_cached = model._card.is_frozen and len(positions) and reader.read(positions[:1]).ndim == 2
    return read_chunks(reader, positions, model._runtime, FEATURE_CHUNK if is_cached else model._chunk_size)


def patch_outputs(model: Model, reader: Reader, positions: np.ndarray) -> Iterator[Output]:
    return map(model._infer_singly, _model_chunks(model, reader, positions))


def score_patches(model: Model, reader: Reader, positions: np.ndarray) -> np.ndarray:
    """(N, classes) probabilities."""
    # Filled in place: small pieces kept between the chunks' large tensors would fragment the heap.
    probabilities, done = np.empty((len(positions), len(model.classes)), np.float32), 0
    for output in patch_outputs(model, reader, positions):
        probabilities[done : done + len(output.logits)] = output.logits.softmax(1).cpu().numpy()
        done += len(output.logits)
    return _finite(probabilities)


@torch.no_grad()
def score_slide(model: Model, reader: Reader, start: int, count: int) -> SlideScore:
    positions = np.arange(start, start + count)
    if model._bag_size is None:
        patches = score_patches(model, reader, positions)
        return SlideScore(model._aggregator.aggregate(patches), patches, None)
    bag = torch.cat([model.eval()._encode(chunk) for chunk in _model_chunks(model, reader, positions)])
    probabilities = model._infer(bag[None]).logits.softmax(1)[0]
    return SlideScore(_finite(probabilities.cpu().numpy()), None, model._attention(bag).cpu().numpy())


def _finite(probabilities: np.ndarray) -> np.ndarray:
    if not np.isfinite(probabilities).all():
        raise FloatingPointError("the model's probabilities are not finite")
    return probabilities
