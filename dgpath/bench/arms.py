"""Arms: whole recipes under names, each with the ERM that it is compared with."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import product
from operator import getitem
from typing import Any, NamedTuple

from dgpath.bench.options import NARROW, NARROW_WIDTH, POOLED, Selection, listed
from dgpath.bench.request import Request, as_tree
from dgpath.data.cohort import Cohort
from dgpath.data.feature_files import FeatureFiles
from dgpath.errors import InputError, unknown_name
from dgpath.plugin.base import Configurable, fields_of
from dgpath.plugin.options import Choice, LogUniform, Uniform
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings, Tree, merge
from dgpath.seeding import derive_seed
from dgpath.training.aggregator import BagPooling, FeaturePooling
from dgpath.training.algorithm import InputKind, StepAlgorithm
from dgpath.training.card import Spec
from dgpath.training.encoder import create_backbone
from dgpath.training.options import TrainOptions
from dgpath.training.tuning import FROZEN, FULL, default_rate, parse_tune

BASELINE = "erm"
_AVERAGING = "swad"
_FEATURES_LR, _LR_SPAN = 1e-3, 5

Ranges = dict[tuple[Any, ...], Uniform | Choice]


@dataclass(frozen=True)
class Recipe:
    """All that decides how a model trains. ``augment`` are the transforms that all arms share.

    Imported features have no ``backbone``, ``weights`` or ``tune``.
    """

    algorithm: Spec
    transforms: list[Spec]
    augment: list[Spec]
    train: Spec
    backbone: Spec | None
    weights: str | None
    tune: str | None
    aggregator: Spec
    select: Selection

    @property
    def is_pooled(self) -> bool:
        return issubclass(registry().get("aggregator", self.aggregator["name"]), FeaturePooling)

    @property
    def inputs(self) -> InputKind:
        if self.tune not in (None, FROZEN):
            return "pixels"
        is_bags = issubclass(registry().get("aggregator", self.aggregator["name"]), BagPooling)
        return "bags" if is_bags else "features"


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


class Data(NamedTuple):
    """What the defaults of a recipe depend on. ``is_split`` says that the table chose who validates."""

    has_pixels: bool
    has_slide_labels: bool
    is_split: bool = False
    is_narrow: bool = False

    @classmethod
    def of(cls, cohort: Cohort, labels: str | None, is_split: bool = False) -> "Data":
        # Not by whether patches' labels mix within a slide: a held-out site's would then change the recipe.
        has_slide_labels = labels != "patch" and (cohort.kind != "patches" or labels is not None)
        is_narrow = (
            cohort.kind == "features" and FeatureFiles(cohort.items["path"].tolist()).width <= NARROW_WIDTH
        )
        return cls(cohort.kind != "features", has_slide_labels, is_split, is_narrow)


class _Parts(NamedTuple):
    """What an arm has in common with its ERM twin, as the user wrote it."""

    backbone: str | None
    weights: str | None
    tune: str | None
    aggregator: str | None


_PARTS = _Parts._fields


def arm_names(request: Request) -> list[str]:
    """The arms asked for, before lists multiply them. Unknown names are refused."""
    options, named = request.options, request.settings().section("arms")
    names = [name if name in named else "+".join(_words(name)) for name in listed(options.algo)] or list(
        named
    )
    if not names:
        choices = ", ".join(registry().names("algorithm"))
        raise InputError(f"Name the methods to compare with --algo. Choose from: {choices}.")
    if BASELINE in named:
        raise InputError("The arm 'erm' is the plain baseline. Give your arm another name.")
    for name in names:
        algorithm, *extras = _words(definition(name, named)[0])
        if algorithm not in registry().names("algorithm") and named and name not in named:
            raise unknown_name("algorithm or arm", algorithm, [*registry().names("algorithm"), *named])
        request.settings().create("algorithm", algorithm)
        for extra in set(extras) - {_AVERAGING}:
            request.settings().create("transform", extra)
    for backbone in listed(options.backbone):
        # Not imported yet: a study of features never needs it, and torchvision takes seconds.
        registry().entry("backbone", backbone.removeprefix("backbone:").partition(":")[0])
    return list(dict.fromkeys(names))


def resolve_arms(request: Request, data: Data) -> list[Arm]:
    """Plain ERM first; then, for each backbone, tuning and aggregator, the arms asked for and their twins."""
    options, named = request.options, request.settings().section("arms")
    tunes = [parse_tune(tune) for tune in listed(options.tune)] or [FROZEN if options.frozen else FULL]
    on_pixels = [listed(options.backbone), [options.weights], list(dict.fromkeys(tunes))]
    lists: list[Any] = [
        *(on_pixels if data.has_pixels else [[None]] * 3),
        listed(options.aggregator) or [None],
    ]
    combinations = [_Parts(*each) for each in product(*lists)]
    arms: dict[str, Arm] = {}

    def erm_with(parts: _Parts) -> Arm:
        name = _name(BASELINE, parts, combinations[0])
        if name not in arms:
            arm = _resolve(request, data, name, BASELINE, {}, parts)
            arms[name] = replace(arm, baselines=() if name == BASELINE else (BASELINE,))
        return arms[name]

    wanted: dict[tuple[str, _Parts], str] = {}
    for shared, asked in product(combinations, arm_names(request)):
        erm_with(shared)
        own = definition(asked, named)[1].get("study", {}) if data.has_pixels or asked in named else {}
        own = {key: value for key, value in own.items() if data.has_pixels or key == "aggregator"}
        parts = shared._replace(**own | ({"tune": parse_tune(own["tune"])} if "tune" in own else {}))
        name = _name(asked, parts, combinations[0]._replace(**{key: getattr(parts, key) for key in own}))
        if asked != BASELINE and (asked, parts) not in wanted:
            wanted[asked, parts] = name
            arms[name] = _resolve(request, data, name, *definition(asked, named), parts)
    for (_, parts), name in wanted.items():
        arm, first = arms[name], arms[BASELINE]
        is_twin = arm.recipe == _resolve(request, data, name, BASELINE, {}, parts).recipe
        plain = first if is_twin and _name(BASELINE, parts, combinations[0]) not in arms else erm_with(parts)
        baselines, fair = [plain.name], _with_transforms(plain.recipe, arm.recipe)
        if options.matched_baselines and fair not in (plain.recipe, arm.recipe):
            twin = next((other for other in arms.values() if other.recipe == fair), None)
            twin = twin or _erm_under(arm, plain, fair, taken=arms)
            arms.setdefault(twin.name, twin)
            baselines.append(twin.name)
        arms[name] = replace(arm, baselines=tuple(baselines))
    return list(arms.values())


def _name(base: str, parts: _Parts, first: _Parts) -> str:
    return "+".join([base, *(str(own) for own, usual in zip(parts, first, strict=True) if own != usual)])


def _with_transforms(recipe: Recipe, other: Recipe) -> Recipe:
    """``recipe`` with its images treated as ``other``'s are."""
    train = recipe.train
    if other.augment != recipe.augment:
        train = train | {"augment": other.train["augment"]}
    return replace(recipe, transforms=other.transforms, augment=other.augment, train=train)


def _erm_under(arm: Arm, plain: Arm, recipe: Recipe, taken: Mapping[str, Arm]) -> Arm:
    # An algorithm that brings its own augmentation has it named in its twin.
    brought = registry().get("algorithm", arm.recipe.algorithm["name"]).defaults.get("train.augment", ())
    added = [
        spec for spec in arm.recipe.augment if spec["name"] in brought and spec not in plain.recipe.augment
    ]
    transforms = "".join(f"+{spec['name']}" for spec in added + arm.recipe.transforms)
    name = BASELINE + transforms + plain.name.removeprefix(BASELINE)
    ranges = plain.ranges | {path: span for path, span in arm.ranges.items() if path[0] == "transforms"}
    return Arm(f"{name} (as {arm.name})" if name in taken else name, recipe, ranges, (plain.name,))


def _resolve(request: Request, data: Data, name: str, formula: str, own: Tree, parts: _Parts) -> Arm:
    on_pixels = parts.tune not in (None, FROZEN)
    usual = "mean" if on_pixels or not data.has_slide_labels else "pooled"
    pooling = registry().get("aggregator", (parts.aggregator or usual).removeprefix("aggregator:"))
    is_pooled = issubclass(pooling, FeaturePooling)
    if is_pooled and data.has_pixels and not request.dataset.get("study", {}).keys() & {"frozen", "tune"}:
        request = request.for_dataset(merge(request.dataset, POOLED))  # Its own are meant for pixels.
    elif is_pooled:
        request = request.with_defaults(POOLED | (NARROW if data.is_narrow else {}))
    algorithm_name, *extras = _words(formula)
    cls = registry().get("algorithm", algorithm_name)
    if cls.on_features and (is_pooled or not data.has_pixels):
        cls = registry().get("algorithm", cls.on_features)
    settings = request.settings(request.algorithm_defaults.get(cls.name, cls.defaults), own)
    chosen = request.chosen(own)
    backbone = create_backbone(parts.backbone, settings) if parts.backbone else None

    def train_of(source: Settings) -> Tree:
        # The arm's own `train` is the most particular, then its algorithm's, then everyone's.
        by_algorithm = source.of_plugin("algorithm", cls.name).get("train", {})
        return {**source.section("train"), **by_algorithm, **own.get("train", {})}

    train = TrainOptions(**train_of(settings) | ({"swad": True} if _AVERAGING in extras else {}))
    train.lr = train.lr or (
        default_rate(backbone, str(parts.tune)) if backbone and on_pixels else _FEATURES_LR
    )
    if _AVERAGING in extras and not issubclass(cls, StepAlgorithm):
        raise InputError(
            f"{cls.name} does not train step by step, so it cannot take +{_AVERAGING}. Remove it."
        )
    own_names = [each for each in (*cls.transforms, *extras) if each != _AVERAGING]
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
        select=request.options.select
        or ("patient-folds" if is_pooled and not data.is_split else "source-validation"),
    )
    return Arm(name, recipe, ranges)


def _words(formula: str) -> list[str]:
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
        if not isinstance(value, Mapping) and key not in ("steps", "batch_size", *_PARTS)
    ]
    shared = own.keys() & {"study", "tile", "table", "slurm", "arms"}
    if loose or shared:
        key = (loose or sorted(shared))[0]
        raise InputError(
            f"The arm '{name}' cannot set '{key}'. An arm has `algo`, `backbone`, `weights`, `tune`, "
            "`aggregator`, and paths such as train.lr or masf.beta1."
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
