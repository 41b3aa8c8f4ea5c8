"""What is refused before any training, and warnings about settings that nothing reads."""

from collections.abc import Iterator

from dgpath.bench.arms import Arm, Recipe, definition
from dgpath.bench.options import StudyOptions
from dgpath.bench.request import Request
from dgpath.data.cohort import Cohort
from dgpath.errors import InputError
from dgpath.plugin.base import Configurable, Plugin, fields_of, from_spec
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings
from dgpath.training.tuning import FROZEN, FULL
from dgpath.training.weights import SCRATCH

Name = tuple[str, str]
_FIXES = {
    "pixels": "Add --frozen",
    "bags": "Choose another --aggregator",
    "features": "Give it images, unfrozen",
}


def label_level(cohort: Cohort, options: StudyOptions) -> str:
    """What is scored."""
    labels = options.labels or cohort.label_level
    if labels == "slide" and (cohort.items["slide"] == "").any():
        raise InputError("--labels slide needs every patch's slide. Add a `slide` column to the manifest.")
    if labels == "patient" and (cohort.items["patient"] == "").all():
        raise InputError("--labels patient needs the patients. Add a `patient` column to the manifest.")
    if labels == "patient" and ((cohort.items["patient"] == "") & (cohort.items["slide"] == "")).any():
        raise InputError("--labels patient needs every patch's patient. Fill in the `patient` column.")
    return labels


def check_arm(arm: Arm, cohort: Cohort, labels: str, options: StudyOptions) -> None:
    """Refuse a recipe whose parts do not go with each other, or with the data."""
    recipe, aggregator = arm.recipe, arm.recipe.aggregator["name"]
    if recipe.inputs == "pixels" and hasattr(registry().get("aggregator", aggregator), "bag_size"):
        raise InputError(f"The aggregator {aggregator} trains on a slide's features. Add --frozen.")
    if recipe.inputs == "pixels" and recipe.is_pooled:
        raise InputError(f"The aggregator {aggregator} pools a slide's features. Add --frozen.")
    if labels == "patch" and (recipe.inputs == "bags" or recipe.is_pooled):
        raise InputError(
            f"The aggregator {aggregator} needs a label for each slide, but labels are per patch. "
            "Give a `slide` column in which no slide mixes labels."
        )
    accepts = registry().get("algorithm", recipe.algorithm["name"]).accepts
    if recipe.inputs not in accepts:
        raise InputError(
            f"{arm.name} trains on {' or '.join(accepts)}, not on {recipe.inputs}. {_FIXES[recipe.inputs]}."
        )
    if recipe.transforms and recipe.backbone is None:
        raise InputError(
            f"The transforms of {arm.name} need pixels, but the data are features. Leave that arm out."
        )
    if recipe.backbone is None and (options.crop or options.input_size):
        raise InputError("--crop and --input-size need pixels, but the data are features. Leave them out.")
    if recipe.tune not in (None, FULL, FROZEN) and recipe.weights == SCRATCH:
        raise InputError(
            f"--tune {recipe.tune} keeps the other weights as they start. Leave out --weights none."
        )
    for plugin in plugins_of(recipe):
        if cohort.task not in getattr(plugin, "tasks", (cohort.task,)):
            raise InputError(
                f"The {plugin.kind} {plugin.name} does not work with --task {cohort.task}, only with "
                f"{' or '.join(plugin.tasks)}. Leave it out."  # type: ignore[attr-defined]
            )


def check_sites(arm: Arm, available: int, situation: str, *, is_pooled: bool = False) -> None:
    needed = registry().get("algorithm", arm.recipe.algorithm["name"]).min_sites
    spare = arm.recipe.select == "leave-one-site-out"
    if available < needed + spare:
        raise InputError(
            f"{situation}, {arm.name} has {available} source site{'s' * (available != 1)} to train on but "
            f"needs {needed + spare}{' under --select leave-one-site-out' * spare}. Add a site, or choose "
            f"another {'rule' if available >= needed else 'method'}."
            + " Small sites count as one: --min-site-size 0 keeps them apart."
            * is_pooled
        )


def unused_settings(
    request: Request, cohort: Cohort, arms: list[Arm], others: list[Configurable]
) -> Iterator[str]:
    """``others`` are what the study uses beside its arms."""
    chosen = request.chosen()
    by_arm = {arm.name: {(each.kind, each.name) for each in plugins_of(arm.recipe)} for arm in arms}
    used = {("dataset", cohort.name), ("dataset", request.options.data)}.union(*by_arm.values())
    used |= {(plugin.kind, plugin.name) for owner in others for plugin in _plugins_in(owner)}
    yield from _idle(chosen, used, "this study")

    named = chosen.section("arms")
    for name in named:
        if name in by_arm:
            own = Request(()).chosen(definition(name, named)[1])
            yield from _idle(own, by_arm[name], f"the arm {name}")
    if cohort.kind != "slides" and (keys := list(chosen.section("tile"))):
        yield f"The data are not slides, so tiling options have no effect ({', '.join(keys)})."
    study = chosen.section("study")
    if cohort.kind == "features" and (
        keys := [key for key in ("backbone", "weights", "tune") if key in study]
    ):
        yield f"The data are features, so there is no use for --{' or --'.join(keys)}."


def _idle(settings: Settings, used: set[Name], user: str) -> Iterator[str]:
    for kind in KINDS:
        for name in registry().names(kind):
            if (kind, name) not in used and (options := settings.of_plugin(kind, name)):
                paths = ", ".join(f"{name}.{key}" for key in options)
                yield f"Setting {paths} has no effect: {user} does not use the {kind} {name}."


def plugins_of(recipe: Recipe) -> Iterator[Plugin]:
    specs = [
        ("algorithm", recipe.algorithm),
        ("aggregator", recipe.aggregator),
        ("backbone", recipe.backbone),
    ]
    for kind, spec in (*specs, *(("transform", spec) for spec in recipe.augment + recipe.transforms)):
        yield from _plugins_in(from_spec(kind, spec)) if spec else ()


def _plugins_in(owner: Configurable) -> Iterator[Plugin]:
    if isinstance(owner, Plugin):
        yield owner
    for key, field in fields_of(type(owner)).items():
        if field.option.is_part:
            yield from _plugins_in(getattr(owner, key))
