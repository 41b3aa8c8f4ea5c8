"""A study's arms: each one's recipe, from the settings and the defaults that suit the data."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import product
from operator import getitem
from typing import Any, NamedTuple

from dgpath.cohort.cohort import Cohort
from dgpath.evaluation.baselines import BASELINE, ArmTraits, find_baselines
from dgpath.features.encoding.encoder import create_backbone
from dgpath.features.files.reading import FeatureFiles
from dgpath.messages import InputError, unknown_name
from dgpath.plugin.base import Configurable, fields_of
from dgpath.plugin.options import Choice, LogUniform, Uniform
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings, Tree, merge
from dgpath.seeding import derive_seed
from dgpath.study.options import StudyOptions, listed
from dgpath.study.request import Request, as_tree
from dgpath.training.aggregator import BagPooling, FeaturePooling
from dgpath.training.algorithm import StepAlgorithm
from dgpath.training.options import TrainOptions
from dgpath.training.recipe import Recipe
from dgpath.training.tuning import FROZEN, FULL, default_rate, parse_tune

AVERAGING = "swad"
_FEATURES_LR, _LR_SPAN = 1e-3, 5
# Hundreds of slide vectors make a convex problem that a few steps solve, and need a penalty, not depth.
_POOLED: dict[str, Any] = {
    "train.head": "linear",
    "train.width": 64,
    "train.steps": 400,
    "train.batch_size": 96,
    "train.lr": 0.03,
    "train.weight_decay": 0,
}
# Up to this width the problem is well enough conditioned to be solved in fewer, longer steps.
_NARROW_WIDTH, _NARROW = 256, {"train.steps": 70, "train.lr": 0.07}
# A sample is a whole slide of hundreds of tiles, and attention overfits a cohort within a few epochs.
_BAGS = {"train.steps": 400, "train.batch_size": 16}
# A Cox loss compares slides with each other, so it needs more of them in a batch.
_SURVIVAL_BAGS = {"train.batch_size": 48}

Ranges = dict[tuple[Any, ...], Uniform | Choice]


@dataclass(frozen=True)
class Arm:
    """``ranges`` are what a search may draw, by their path in the recipe."""

    name: str
    recipe: Recipe
    ranges: Ranges
    baselines: tuple[str, ...] = ()

    def trials(self, count: int, seed: int) -> list[Recipe]:
        """The recipe as it is, then random draws. Arms with an option in common draw the same values."""
        trials = [self.recipe]
        for trial in range(1, count):
            tree = asdict(self.recipe)
            for (*owner, key), span in self.ranges.items():
                options = reduce(getitem, owner, tree)
                value = span.draw(random.Random(derive_seed(seed, "search", trial, *owner, key)))
                is_whole = isinstance(span, Uniform) and isinstance(options[key], int)
                options[key] = round(value) if is_whole else value
            trials.append(Recipe(**tree))
        return trials


class DataTraits(NamedTuple):
    """What the defaults of a recipe depend on."""

    has_pixels: bool
    has_slide_labels: bool
    is_narrow: bool = False
    has_one_vector_each: bool = False
    is_survival: bool = False

    @classmethod
    def of(cls, cohort: Cohort, labels: str | None) -> "DataTraits":
        # Whether labels mix within a slide is not asked, or a held-out site's labels could change the recipe.
        has_slide_labels = labels != "patch" and (cohort.kind != "patches" or labels is not None)
        traits = cls(has_pixels=True, has_slide_labels=True)
        if cohort.kind == "features":
            files = FeatureFiles(cohort.items["path"].tolist())
            # A patient's files make one bag.
            traits = cls.of_features(files.width, bool(files.counts.max() == 1) and labels != "patient")
        return traits._replace(has_slide_labels=has_slide_labels, is_survival=cohort.task == "survival")

    @classmethod
    def of_features(cls, width: int, has_one_vector_each: bool) -> "DataTraits":
        """Those of imported features with slide labels."""
        return cls(False, True, is_narrow=width <= _NARROW_WIDTH, has_one_vector_each=has_one_vector_each)


class Parts(NamedTuple):
    """What an arm has in common with its ERM twin, as the user wrote it."""

    backbone: str | None
    weights: str | None
    tune: str | None
    aggregator: str | None


def arm_names(request: Request) -> list[str]:
    """The arms asked for, before lists multiply them. Unknown names are refused."""
    options, settings = request.options, request.settings()
    named = settings.section("arms")
    asked = listed(options.algo) or list(named)
    names = [name if name in named else "+".join(_words_of(name)) for name in asked]
    if not names:
        choices = ", ".join(registry().offered("algorithm"))
        raise InputError(f"Name the methods to compare with --algo. Choose from: {choices}.")
    if BASELINE in named:
        raise InputError("The arm 'erm' is the plain baseline. Give your arm another name.")
    for name in names:
        algorithm, *extras = _words_of(definition(name, named)[0])
        if algorithm not in registry().names("algorithm") and named and name not in named:
            raise unknown_name("algorithm or arm", algorithm, [*registry().offered("algorithm"), *named])
        if why := settings.create("algorithm", algorithm).retired:
            raise InputError(f"{algorithm} can no longer be trained. {why}")
        for extra in set(extras) - {AVERAGING}:
            settings.create("transform", extra)
    for backbone in listed(options.backbone):
        # Not imported yet: a study of features never needs it, and torchvision takes seconds.
        registry().entry("backbone", backbone.removeprefix("backbone:").partition(":")[0])
    return list(dict.fromkeys(names))


def resolve_arms(request: Request, names: list[str], data: DataTraits) -> list[Arm]:
    """Plain ERM first; then the arms asked for under each backbone, tuning and aggregator; then their twins.

    A twin is the ERM that an arm is compared with: it has the same network, and the same transforms.
    """
    options, named = request.options, request.settings().section("arms")
    tunes = [parse_tune(tune) for tune in listed(options.tune)] or [FROZEN if options.frozen else FULL]
    on_pixels: list[Any] = [listed(options.backbone), [options.weights], dict.fromkeys(tunes)]
    aggregators: list[Any] = listed(options.aggregator)
    lists = [*(on_pixels if data.has_pixels else [[None]] * 3), aggregators or [None]]
    combinations = [Parts._make(each) for each in product(*lists)]

    arms: dict[str, Arm] = {}
    parts_of: dict[str, tuple[str, Parts]] = {}
    for shared, asked in product(combinations, dict.fromkeys([BASELINE, *names])):
        formula, own = definition(asked, named)
        fixed = {
            key: parse_tune(value) if key == "tune" else value
            for key, value in own.get("study", {}).items()
            if key == "aggregator" or (data.has_pixels and key in Parts._fields)
        }
        parts = shared._replace(**fixed)
        if (asked, parts) not in parts_of.values():
            name = _name(asked, parts, combinations[0]._replace(**fixed))
            arms[name], parts_of[name] = _make_arm(request, data, name, formula, own, parts), (asked, parts)

    traits, missing = {}, []
    for name, (_, parts) in parts_of.items():
        plain = _make_arm(request, data, _name(BASELINE, parts, combinations[0]), BASELINE, {}, parts)
        matched = _erm_with_transforms_of(arms[name], plain)
        images = (
            None if matched.recipe == plain.recipe else (matched.recipe.transforms, matched.recipe.augment)
        )
        # An arm that names the default aggregator has the same network as one that names none.
        network = parts._replace(aggregator=plain.recipe.aggregator["name"])
        traits[name] = ArmTraits(BASELINE if arms[name].recipe == matched.recipe else name, network, images)
        missing.append((name, plain, ArmTraits(BASELINE, network)))
        if options.matched_baselines:
            missing.append((name, matched, ArmTraits(BASELINE, network, images)))
    for wanted_by, twin, twin_traits in missing:
        if twin_traits not in traits.values():
            name = f"{twin.name} (as {wanted_by})" if twin.name in arms else twin.name
            arms[name], traits[name] = replace(twin, name=name), twin_traits
    return [replace(arms[name], baselines=tuple(own)) for name, own in find_baselines(traits).items()]


def _name(base: str, parts: Parts, first: Parts) -> str:
    return "+".join([base, *(str(own) for own, usual in zip(parts, first, strict=True) if own != usual)])


def _erm_with_transforms_of(arm: Arm, plain: Arm) -> Arm:
    theirs, train = arm.recipe, plain.recipe.train
    if theirs.augment != plain.recipe.augment:
        train = train | {"augment": theirs.train["augment"]}
    recipe = replace(plain.recipe, transforms=theirs.transforms, augment=theirs.augment, train=train)
    # An algorithm that brings its own augmentation has it named in its twin.
    brought = registry().get("algorithm", theirs.algorithm["name"]).defaults.get("train.augment", ())
    added = [spec for spec in theirs.augment if spec["name"] in brought and spec not in plain.recipe.augment]
    transforms = "".join(f"+{spec['name']}" for spec in added + theirs.transforms)
    ranges = plain.ranges | {path: span for path, span in arm.ranges.items() if path[0] == "transforms"}
    return Arm(BASELINE + transforms + plain.name.removeprefix(BASELINE), recipe, ranges)


def _make_arm(request: Request, data: DataTraits, name: str, formula: str, own: Tree, parts: Parts) -> Arm:
    on_pixels = parts.tune not in (None, FROZEN)
    usual = "mean" if on_pixels or not data.has_slide_labels else "pooled"
    pooling = registry().get("aggregator", (parts.aggregator or usual).removeprefix("aggregator:"))
    algorithm_name, *extras = _words_of(formula)
    cls = registry().get("algorithm", algorithm_name)
    if cls.on_features and (issubclass(pooling, FeaturePooling) or not data.has_pixels):
        cls = registry().get("algorithm", cls.on_features)
    # One vector has no covariance, and storing its zeros would take 17 times the memory.
    is_in_vain = cls.aggregator == "covariance" and data.has_one_vector_each
    if cls.aggregator and usual == "pooled" and not (parts.aggregator or is_in_vain):
        pooling = registry().get("aggregator", cls.aggregator)
    is_pooled = issubclass(pooling, FeaturePooling)
    if is_pooled and data.has_pixels and not request.dataset.get("study", {}).keys() & {"frozen", "tune"}:
        request = request.for_dataset(merge(request.dataset, _POOLED))  # The dataset's are for pixels.
    elif is_pooled:
        request = request.with_defaults(_POOLED | (_NARROW if data.is_narrow else {}))
    elif issubclass(pooling, BagPooling):
        request = request.with_defaults(_BAGS | (_SURVIVAL_BAGS if data.is_survival else {}))
    settings = request.settings(cls.defaults, own)
    options, chosen = settings.build(StudyOptions), request.chosen(own)
    backbone = create_backbone(parts.backbone, settings) if parts.backbone else None

    def train_of(source: Settings) -> Tree:
        # The arm's own `train` is the most particular, then its algorithm's, then everyone's.
        by_algorithm = source.of_plugin("algorithm", cls.name).get("train", {})
        return {**source.section("train"), **by_algorithm, **own.get("train", {})}

    train = TrainOptions(**train_of(settings) | ({"swad": True} if AVERAGING in extras else {}))
    train.lr = train.lr or (
        default_rate(backbone, str(parts.tune)) if backbone and on_pixels else _FEATURES_LR
    )
    if AVERAGING in extras and not issubclass(cls, StepAlgorithm):
        raise InputError(
            f"{cls.name} does not train step by step, so it cannot take +{AVERAGING}. Remove it."
        )
    own_names = [each for each in (*cls.transforms, *extras) if each != AVERAGING]
    transforms = [settings.create("transform", each) for each in dict.fromkeys(own_names)]
    augment = [
        settings.create("transform", each) for each in train.augment if on_pixels and each not in own_names
    ]
    algorithm = settings.build(cls)

    ranges = dict(_ranges(("algorithm",), algorithm, chosen.given(cls)))
    # A linear head's penalty takes the place of weight decay.
    ranges |= _ranges(("train",), train, train_of(chosen) | ({"weight_decay": 0} if is_pooled else {}))
    if "lr" not in train_of(chosen):
        ranges["train", "lr"] = LogUniform(train.lr / _LR_SPAN, train.lr * _LR_SPAN)
    # On frozen features every draw would need a cache of its own.
    for index, transform in enumerate(transforms if on_pixels else ()):
        ranges |= _ranges(("transforms", index), transform, chosen.given(type(transform)))
    recipe = Recipe(
        algorithm=algorithm.spec,
        transforms=[each.spec for each in transforms],
        augment=[each.spec for each in augment],
        train=train.options,
        backbone=backbone.spec if backbone else None,
        weights=parts.weights,
        tune=parts.tune,
        aggregator=settings.build(pooling).spec,
        select=options.select or ("patient-folds" if is_pooled else "source-validation"),
        ensemble=options.ensemble,
    )
    return Arm(name, recipe, ranges)


def _words_of(formula: str) -> list[str]:
    """The names in ``algorithm+transform``, spelt as their plugins spell them."""
    known = {*registry().names("algorithm"), *registry().names("transform")}
    words = (
        word.strip().removeprefix("algorithm:").removeprefix("transform:") for word in formula.split("+")
    )
    return [word if word in known else word.lower() for word in words]


def definition(name: str, named: Tree) -> tuple[str, Tree]:
    """An arm's ``algorithm+transform`` formula, and the settings that are its alone."""
    if name not in named:
        return name, {}
    own = dict(named[name]) if isinstance(named[name], Mapping) else {"algo": named[name]}
    formula = str(own.pop("algo", name))
    loose = [
        key
        for key, value in own.items()
        if not isinstance(value, Mapping) and key not in ("steps", "batch_size", "ensemble", *Parts._fields)
    ]
    shared = own.keys() & {"study", "tile", "table", "slurm", "arms"}
    if loose or shared:
        key = (loose or sorted(shared))[0]
        raise InputError(
            f"The arm '{name}' cannot set '{key}'. An arm has `algo`, `backbone`, `weights`, `tune`, "
            "`aggregator`, `ensemble`, and paths such as train.lr or masf.beta1."
        )
    return formula, as_tree(own)


def _ranges(
    at: tuple[Any, ...], owner: Configurable, fixed: Tree
) -> Iterator[tuple[tuple[Any, ...], Uniform | Choice]]:
    for key, (option, _) in fields_of(type(owner)).items():
        if option.is_part:
            yield from _ranges((*at, key), getattr(owner, key), fixed.get(key, {}))
        elif option.search and key not in fixed:
            yield (*at, key), option.search
