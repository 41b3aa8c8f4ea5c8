"""Everything that can be checked before slides are tiled."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgpath.bench.arms import Arm, resolve_arms
from dgpath.bench.config import Request
from dgpath.bench.folds import choose_holdouts, make_geometry
from dgpath.bench.options import StudyOptions
from dgpath.data.cohort import Cohort, LabelLevel
from dgpath.data.loading import load_cohort
from dgpath.errors import InputError
from dgpath.executors.slurm_options import SlurmOptions
from dgpath.files import default_cache, make_folder
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings
from dgpath.slides.options import TileOptions
from dgpath.training.aggregator import Aggregator, BagPooling
from dgpath.training.algorithm import InputKind
from dgpath.training.backbone import Backbone
from dgpath.training.runtime import choose_device
from dgpath.training.weights import cache_weights

_FEATURES_LR = 1e-3


@dataclass(frozen=True)
class Setup:
    """A request, resolved against its cohort. With imported features there is no ``backbone``."""

    options: StudyOptions
    settings: Settings
    cohort: Cohort
    arms: list[Arm]
    backbone: Backbone | None
    weights: Path | None
    aggregator: Aggregator
    tiling: TileOptions
    labels: LabelLevel
    inputs: InputKind
    device: str
    cache: Path

    @property
    def is_frozen(self) -> bool:
        return self.backbone is not None and self.inputs != "pixels"


def set_up(request: Request, data: Any = None) -> Setup:
    """``data`` is a cohort or a DataFrame, where the Python call was given one."""
    # Wrong names are refused before the cohort, which can be slow to load.
    resolve_arms(request, _FEATURES_LR, on_pixels=True)
    registry().get("backbone", _backbone_name(request.options.backbone)[0])
    cache = make_folder(request.options.cache or default_cache())
    wanted = request.options.data if data is None else data
    cohort = (
        data if isinstance(data, Cohort) else load_cohort(wanted, settings=request.settings(), cache=cache)
    )

    request = request.for_dataset(cohort.settings)
    options, settings = request.options, request.settings()
    choose_holdouts(cohort.sites, options.holdout)
    aggregator = settings.create("aggregator", options.aggregator.removeprefix("aggregator:"))
    backbone = (
        None if cohort.kind == "features" else settings.create("backbone", *_backbone_name(options.backbone))
    )
    inputs = _input_kind(aggregator, on_pixels=backbone is not None and not options.frozen)
    default_lr = backbone.learning_rate if backbone and inputs == "pixels" else _FEATURES_LR
    arms = resolve_arms(request, default_lr, on_pixels=inputs == "pixels")
    for arm in arms:
        _check_inputs(arm, inputs, has_pixels=backbone is not None)
        check_sites(arm, len(cohort.sites) - 1, options, "With one site held out")
    if backbone is None and (options.crop or options.input_size):
        raise InputError("--crop and --input-size need pixels, but the data are features. Leave them out.")
    tiling = settings.build(TileOptions)
    if backbone and cohort.kind == "slides":
        make_geometry(tiling.size, options, backbone)
    labels = _label_level(cohort, options, inputs)
    slurm = settings.build(SlurmOptions)
    on_cluster = options.executor == "slurm"
    device = _cluster_device(options, slurm) if on_cluster else choose_device(options.device)
    weights = cache_weights(backbone, options.weights, cache) if backbone else None
    return Setup(
        options, settings, cohort, arms, backbone, weights, aggregator, tiling, labels, inputs, device, cache
    )


def check_sites(arm: Arm, available: int, options: StudyOptions, situation: str) -> None:
    needed = registry().get("algorithm", arm.recipe.algorithm["name"]).min_sites
    spare = options.select == "leave-one-site-out"
    if available < needed + spare:
        raise InputError(
            f"{situation}, {arm.name} has {available} source site{'s' * (available != 1)} to train on but "
            f"needs {needed + spare}{' under --select leave-one-site-out' * spare}. Add a site, or choose "
            f"another {'rule' if available >= needed else 'method'}."
        )


def _backbone_name(text: str) -> tuple[str, dict[str, str]]:
    """In ``timm:NAME``, what follows the colon is the backbone's option ``model``."""
    name, _, model = text.removeprefix("backbone:").partition(":")
    return name, {"model": model} if model else {}


def _input_kind(aggregator: Aggregator, on_pixels: bool) -> InputKind:
    if isinstance(aggregator, BagPooling) and on_pixels:
        raise InputError(f"The aggregator {aggregator.name} trains on a slide's features. Add --frozen.")
    return "pixels" if on_pixels else "bags" if isinstance(aggregator, BagPooling) else "features"


def _check_inputs(arm: Arm, inputs: InputKind, has_pixels: bool) -> None:
    accepts = registry().get("algorithm", arm.recipe.algorithm["name"]).accepts
    if inputs not in accepts:
        fixes = {
            "pixels": "Add --frozen",
            "bags": "Choose another --aggregator",
            "features": "Give it images, unfrozen",
        }
        raise InputError(f"{arm.name} trains on {' or '.join(accepts)}, not on {inputs}. {fixes[inputs]}.")
    if arm.recipe.transforms and not has_pixels:
        raise InputError(
            f"The transforms of {arm.name} need pixels, but the data are features. Leave that arm out."
        )


def _label_level(cohort: Cohort, options: StudyOptions, inputs: InputKind) -> LabelLevel:
    labels = options.labels or cohort.label_level
    if labels == "slide" and (cohort.items["slide"] == "").any():
        raise InputError("--labels slide needs every patch's slide. Add a `slide` column to the manifest.")
    if labels == "patch" and inputs == "bags":
        raise InputError(
            f"The aggregator {options.aggregator} needs a label for each slide, but labels are per patch. "
            "Give a `slide` column in which no slide mixes labels."
        )
    return labels


def _cluster_device(options: StudyOptions, slurm: SlurmOptions) -> str:
    return options.device if options.device != "auto" else "cuda" if slurm.gpus else "cpu"
