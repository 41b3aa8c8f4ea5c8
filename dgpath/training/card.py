"""All that is known about a model apart from its weights."""

from dataclasses import dataclass
from typing import Any

Spec = dict[str, Any]


@dataclass(frozen=True)
class Geometry:
    """Patches of ``patch_size`` px are cut to their central ``crop``, then resized to ``input_size``."""

    patch_size: int
    crop: int | None
    input_size: int


@dataclass(frozen=True)
class ModelCard:
    """Enough to build the model again. Plugins are given as `Plugin.spec`.

    A model of imported features has no ``backbone`` or ``geometry``. ``feature_width`` is set where
    training saw features, frozen or imported. ``mpp`` is the patches' resolution before any resize.
    """

    classes: list[str]
    sites: list[str]
    labels: str
    algorithm: Spec
    aggregator: Spec
    transforms: list[Spec]
    train: Spec
    seed: int
    precision: str
    backbone: Spec | None = None
    geometry: Geometry | None = None
    feature_width: int | None = None
    mpp: float | None = None
    tiling: Spec | None = None
    synthetic: bool = False

    @property
    def is_frozen(self) -> bool:
        return self.backbone is not None and self.feature_width is not None

    @property
    def effective_mpp(self) -> float | None:
        """µm per pixel of what the backbone sees."""
        if self.mpp is None or self.geometry is None:
            return None
        return self.mpp * (self.geometry.crop or self.geometry.patch_size) / self.geometry.input_size
