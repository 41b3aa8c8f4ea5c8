"""Arms: an algorithm with its options and transforms, under a name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dgpath.bench.config import Request, as_tree
from dgpath.errors import InputError, unknown_name
from dgpath.plugin.base import Configurable, fields_of
from dgpath.plugin.options import Choice, LogUniform, Uniform
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings, Tree
from dgpath.training.algorithm import StepAlgorithm
from dgpath.training.card import Spec
from dgpath.training.options import TrainOptions

BASELINE = "erm"
_AVERAGING = "swad"
_LR_SPAN = 5

Ranges = dict[tuple[Any, ...], Uniform | Choice]


@dataclass(frozen=True)
class Recipe:
    """How one model trains. ``augment`` are the transforms that all arms share."""

    algorithm: Spec
    transforms: list[Spec]
    augment: list[Spec]
    train: Spec


@dataclass(frozen=True)
class Arm:
    """``ranges`` are what a search may draw, by their path in the recipe."""

    name: str
    recipe: Recipe
    ranges: Ranges
    baselines: tuple[str, ...] = ()


def resolve_arms(request: Request, default_lr: float, *, on_pixels: bool) -> list[Arm]:
    """Plain ERM, the arms asked for, and ERM under each set of transforms that they use."""
    named = request.settings().section("arms")
    asked = [name.strip() for entry in request.options.algo for name in entry.split(",") if name.strip()]
    names = [name if name in named else "+".join(_words(name)) for name in asked] or list(named)
    if not names:
        choices = ", ".join(registry().names("algorithm"))
        raise InputError(f"Name the methods to compare with --algo. Choose from: {choices}.")
    if BASELINE in named:
        raise InputError("The arm 'erm' is the plain baseline. Give your arm another name.")
    arms = {
        name: _resolve(request, name, named, default_lr, on_pixels)
        for name in dict.fromkeys([BASELINE, *names])
    }
    plain = arms[BASELINE]
    for name, arm in list(arms.items())[1:]:
        baselines = [BASELINE]
        fair = _with_transforms(plain.recipe, arm.recipe)
        if fair not in (plain.recipe, arm.recipe):
            twin = next((other for other in arms.values() if other.recipe == fair), None)
            twin = twin or _erm_under(arm, plain, fair, taken=arms)
            arms.setdefault(twin.name, twin)
            baselines.append(twin.name)
        arms[name] = replace(arm, baselines=tuple(baselines))
    return list(arms.values())


def _with_transforms(recipe: Recipe, other: Recipe) -> Recipe:
    """``recipe`` with its images treated as ``other``'s are."""
    train = recipe.train
    if other.augment != recipe.augment:
        train = train | {"augment": other.train["augment"]}
    return replace(recipe, transforms=other.transforms, augment=other.augment, train=train)


def _erm_under(arm: Arm, plain: Arm, recipe: Recipe, taken: Mapping[str, Arm]) -> Arm:
    name = "+".join([BASELINE, *(spec["name"] for spec in arm.recipe.transforms)])
    ranges = plain.ranges | {path: span for path, span in arm.ranges.items() if path[0] == "transforms"}
    return Arm(f"{name} (as {arm.name})" if name in taken else name, recipe, ranges, (BASELINE,))


def _resolve(request: Request, name: str, named: Tree, default_lr: float, on_pixels: bool) -> Arm:
    formula, own = definition(name, named)
    algorithm_name, *extras = _words(formula)
    if algorithm_name not in registry().names("algorithm") and named and name not in named:
        raise unknown_name("algorithm or arm", algorithm_name, [*registry().names("algorithm"), *named])
    cls = registry().get("algorithm", algorithm_name)
    settings, chosen = request.settings(cls.defaults, own), request.chosen(own)

    def train_of(source: Settings) -> Tree:
        # The arm's own `train` is the most particular, then its algorithm's, then everyone's.
        by_algorithm = source.of_plugin("algorithm", cls.name).get("train", {})
        return {**source.section("train"), **by_algorithm, **own.get("train", {})}

    train = TrainOptions(**train_of(settings) | ({"swad": True} if _AVERAGING in extras else {}))
    train.lr = train.lr or default_lr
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
    ranges |= _ranges(("train",), train, train_of(chosen))
    if "lr" not in train_of(chosen):
        ranges["train", "lr"] = LogUniform(train.lr / _LR_SPAN, train.lr * _LR_SPAN)
    # On frozen features every draw would need a cache of its own.
    for index, transform in enumerate(transforms if on_pixels else ()):
        ranges |= _ranges(("transforms", index), transform, chosen.given(type(transform)))
    specs = [[each.spec for each in group] for group in (transforms, augment)]
    return Arm(name, Recipe(algorithm.spec, specs[0], specs[1], train.options), ranges)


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
        if not isinstance(value, Mapping) and key not in ("steps", "batch_size")
    ]
    shared = own.keys() & {"study", "tile", "table", "slurm", "arms"}
    if loose or shared:
        key = (loose or sorted(shared))[0]
        raise InputError(
            f"The arm '{name}' cannot set '{key}'. An arm has `algo`, and paths such as train.lr "
            "or masf.beta1."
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
