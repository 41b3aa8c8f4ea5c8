"""All that is known about a model apart from its weights."""

from dataclasses import dataclass, field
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
    ``classes`` name the target's outputs, and ``domains`` are what the ``sites`` trained as. ``encoder`` is
    the name that imported features give theirs. ``predicts`` is the title of the label's column, and
    ``feature_titles`` are those of the features, where they were a table's columns.
    ``calibration`` has the ``slope`` and ``offsets`` of the logits, and ``members`` is an ensemble's size.
    A new field needs a default that describes the models saved before it.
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
    target: Spec
    backbone: Spec | None = None
    geometry: Geometry | None = None
    feature_width: int | None = None
    mpp: float | None = None
    tiling: Spec | None = None
    synthetic: bool = False
    domains: list[str] | None = None
    tune: str | None = None
    encoder: str | None = None
    predicts: str | None = None
    feature_titles: list[str] = field(default_factory=list)
    calibration: Spec | None = None
    members: int = 1
    adapters: list[Spec] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def is_partly_tuned(self) -> bool:
        return self.tune not in (None, "full", "frozen")

    @property
    def is_frozen(self) -> bool:
        return self.backbone is not None and self.feature_width is not None

    @property
    def effective_mpp(self) -> float | None:
        """µm per pixel of what the backbone sees."""
        if self.mpp is None or self.geometry is None:
            return None
        return self.mpp * (self.geometry.crop or self.geometry.patch_size) / self.geometry.input_size
