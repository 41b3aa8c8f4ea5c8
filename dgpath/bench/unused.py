"""Warnings about settings that nothing in the study reads."""

from collections.abc import Iterator

from dgpath.bench.arms import Recipe, definition
from dgpath.bench.config import Request
from dgpath.bench.setup import Setup
from dgpath.plugin.base import Configurable, Plugin, fields_of, from_spec
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings

Name = tuple[str, str]


def unused_settings(request: Request, setup: Setup) -> Iterator[str]:
    chosen, is_tiled = request.chosen(), setup.cohort.kind == "slides"
    by_arm = {arm.name: _of_recipe(arm.recipe) for arm in setup.arms}
    used = {("dataset", setup.cohort.name), ("dataset", setup.options.data)}.union(*by_arm.values())
    for owner in (setup.backbone, setup.aggregator, setup.tiling if is_tiled else None):
        used.update(_plugins_in(owner) if owner else ())
    yield from _idle(chosen, used, "this study")

    named = chosen.section("arms")
    for name in named:
        if name in by_arm:
            own = Request(()).chosen(definition(name, named)[1])
            yield from _idle(own, by_arm[name], f"the arm {name}")
    if not is_tiled and (keys := list(chosen.section("tile"))):
        yield f"The data are not slides, so tiling options have no effect ({', '.join(keys)})."
    study = chosen.section("study")
    if setup.backbone is None and (keys := [key for key in ("backbone", "weights") if key in study]):
        yield f"The data are features, so there is no use for --{' or --'.join(keys)}."


def _idle(settings: Settings, used: set[Name], user: str) -> Iterator[str]:
    for kind in KINDS:
        for name in registry().names(kind):
            if (kind, name) not in used and (options := settings.of_plugin(kind, name)):
                paths = ", ".join(f"{name}.{key}" for key in options)
                yield f"Setting {paths} has no effect: {user} does not use the {kind} {name}."


def _of_recipe(recipe: Recipe) -> set[Name]:
    transforms = [from_spec("transform", spec) for spec in recipe.augment + recipe.transforms]
    plugins = [from_spec("algorithm", recipe.algorithm), *transforms]
    return {name for plugin in plugins for name in _plugins_in(plugin)}


def _plugins_in(owner: Configurable) -> Iterator[Name]:
    if isinstance(owner, Plugin):
        yield owner.kind, owner.name
    for key, field in fields_of(type(owner)).items():
        if field.option.is_part:
            yield from _plugins_in(getattr(owner, key))
