"""The hooks through which a package adds plugins.

A package names a module in the ``dgpath`` entry-point group. That module implements any of these hooks,
marked with ``@dgpath.hookimpl``, and calls ``register`` once for each of its plugins.
"""

from typing import Protocol

import pluggy

hookspec = pluggy.HookspecMarker("dgpath")
hookimpl = pluggy.HookimplMarker("dgpath")

# Each kind of plugin, and its plural: the hook's suffix and the key in `dgpath plugins --json`.
KINDS = {
    "algorithm": "algorithms",
    "backbone": "backbones",
    "sampler": "samplers",
    "alignment": "alignment_losses",
    "metric": "metric_losses",
    "transform": "transforms",
    "aggregator": "aggregators",
    "dataset": "datasets",
    "protocol": "protocols",
    "adapter": "adapters",
}


class Register(Protocol):
    def __call__(self, plugin: type | str, name: str | None = None) -> None:
        """Add a plugin class, or a ``"module:Class"`` reference and its name, imported on first use."""


@hookspec
def register_algorithms(register: Register) -> None:
    """Add `Algorithm` classes: the source sites' data → a predictor."""


@hookspec
def register_backbones(register: Register) -> None:
    """Add `Backbone` classes: images → features."""


@hookspec
def register_samplers(register: Register) -> None:
    """Add `PatchSampler` classes: a slide → patch coordinates."""


@hookspec
def register_alignment_losses(register: Register) -> None:
    """Add `AlignmentLoss` classes: features, logits and labels of two sites → a scalar."""


@hookspec
def register_metric_losses(register: Register) -> None:
    """Add `MetricLoss` classes: embeddings and labels → a scalar."""


@hookspec
def register_transforms(register: Register) -> None:
    """Add `Transform` classes: an image batch → an image batch."""


@hookspec
def register_aggregators(register: Register) -> None:
    """Add `Aggregator` classes: a slide's patches → its prediction."""


@hookspec
def register_datasets(register: Register) -> None:
    """Add `Dataset` classes: a name → a cohort."""


@hookspec
def register_protocols(register: Register) -> None:
    """Add `Protocol` classes: a cohort and a seed → folds."""


@hookspec
def register_adapters(register: Register) -> None:
    """Add `Adapter` classes: a model and a new site's slides, a few of them labelled → a model."""
