"""The checks of a transform."""

from typing import Any
from unittest import SkipTest

import numpy as np
import torch
from torch import Tensor

from dgpath.testing._subject import Subject, require, require_repeatable, seed, shape_of
from dgpath.testing._toys import CLASSES, stained_patches
from dgpath.training.state import load_state

_COUNT, _SIDE = 24, 32


def gives_images(subject: Subject) -> None:
    """It must return float32 images in [0, 1] of the shape that it got, and leave its input unchanged."""
    images = _images()
    _apply(_fitted(subject.make()), images, "On stained patches")
    require(
        torch.equal(images, _images()), "It changed its input. Work on a copy, or use no in-place operation."
    )


def changes_images(subject: Subject) -> None:
    """It must do something to training images."""
    transform, images = _fitted(subject.make()), _images()
    require(
        any(not torch.allclose(transform(images.clone()), images, atol=1e-4) for _ in range(4)),
        "It returns its input as it was. Return the result, and check the defaults of its options.",
    )


def is_deterministic(subject: Subject) -> None:
    """One seed must give the same images."""
    require_repeatable(subject, lambda transform: _fitted(transform)(_images()))


def survives_blank_patches(subject: Subject) -> None:
    """It must take patches with no tissue: white, black or of one colour."""
    blanks = torch.tensor([1.0, 0.0, 0.9]).view(3, 1, 1, 1).repeat(1, 3, _SIDE, _SIDE)
    transform = _fitted(subject.make())
    _apply(transform, blanks, "On blank patches")
    if transform.at_test:
        _apply(transform.eval(), blanks, "On blank test patches")


def is_steady_at_test(subject: Subject) -> None:
    """At test time an image's result must depend neither on chance nor on the rest of its batch."""
    transform = _fitted(subject.make())
    if not transform.at_test:
        raise SkipTest("it runs in training only")
    trained = transform(_images())
    whole = transform.eval()(_images())
    seed("another")
    require(
        torch.allclose(transform(_images()[:2]), whole[:2], atol=1e-3),
        "A test image's result depends on chance or on the other images. Draw only while self.training is "
        "true, and take statistics from each image alone or in `fit`.",
    )
    require(
        transform.is_random or torch.allclose(trained, whole, atol=1e-3),
        "It treats training and test images differently. Set is_random = True.",
    )


def saves_and_loads(subject: Subject) -> None:
    """All that `fit` learns must be in buffers registered in `__init__`."""
    fitted, loaded = _fitted(subject.make()), subject.make()
    load_state(loaded, fitted.state_dict())
    results = []
    for transform in (fitted, loaded):
        seed()
        results.append(transform(_images()))
    require(
        torch.equal(*results),
        "A loaded copy gives other images. Keep what `fit` learns in buffers registered in __init__.",
    )


CHECKS = (
    gives_images,
    changes_images,
    is_deterministic,
    survives_blank_patches,
    is_steady_at_test,
    saves_and_loads,
)


def _images() -> Tensor:
    numbers = np.arange(_COUNT)
    patches = stained_patches(numbers % CLASSES, numbers // CLASSES, _SIDE)
    return torch.from_numpy(patches).permute(0, 3, 1, 2) / 255


def _fitted(transform: Any) -> Any:
    with torch.no_grad():
        transform.eval().fit(_images())
    return transform.train()


def _apply(transform: Any, images: Tensor, case: str) -> None:
    result = transform(images)
    require(
        isinstance(result, Tensor) and (result.shape, result.dtype) == (images.shape, images.dtype),
        f"{case} it gave {shape_of(result)}. Return a float32 tensor of the input's {shape_of(images)}.",
    )
    require(
        result.isfinite().all(),
        f"{case} it gave NaN or infinity. Clamp what you divide by or take the log of.",
    )
    require(
        result.min() >= -1e-4 and result.max() <= 1 + 1e-4,
        f"{case} it gave values from {result.min():.3g} to {result.max():.3g}. End with .clamp(0, 1).",
    )
