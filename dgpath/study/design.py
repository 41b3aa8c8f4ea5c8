"""A study's design: its settings as typed values, with its cohort and arms, checked before any work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from dgpath.cohort.cohort import Cohort
from dgpath.cohort.folds import Protocol, Splitter, split_columns
from dgpath.cohort.inspection import inspect_cohort
from dgpath.cohort.loading import load_cohort
from dgpath.cohort.targets import TARGETS, Classification, Target
from dgpath.cohort.targets.decision import ThresholdRule, positive_class
from dgpath.deploy.adapter import DEFAULT_ADAPTER, Adapter
from dgpath.evaluation.subgroups import parse_by, split_groups
from dgpath.executors.slurm_options import SlurmOptions
from dgpath.features.encoding.backbone import Backbone
from dgpath.features.encoding.encoder import choose_sizes
from dgpath.features.encoding.weights import SCRATCH
from dgpath.features.files.encoders import encoder_of
from dgpath.messages import InputError, Notice, counted
from dgpath.plugin.base import Configurable, Plugin, fields_of, from_spec
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Settings, Tree
from dgpath.runtime import choose_device
from dgpath.slides.options import TileOptions
from dgpath.storage import default_cache, make_folder
from dgpath.study.arms import Arm, DataTraits, arm_names, definition, resolve_arms
from dgpath.study.covariate_columns import check_covariates
from dgpath.study.options import PAPER, StudyOptions, listed
from dgpath.study.request import Request
from dgpath.training.card import Geometry
from dgpath.training.recipe import Recipe
from dgpath.training.tuning import FROZEN, FULL

# Each flag that chooses folds, with its protocol and the option of any protocol that it sets.
_FOLD_FLAGS = {
    "holdout": ("each-site", "holdout"),
    "folds": ("site-folds", "count"),
    "test_site": ("test-sites", "test_site"),
    "split_column": ("split-column", "split_column"),
}
_FIXES = {
    "pixels": "Add --frozen",
    "bags": "Choose another --aggregator",
    "features": "Give it images, unfrozen",
}


@dataclass(frozen=True)
class Design:
    """What is to be compared, on which data, under which protocol and on which machines.

    ``labels`` says whether patches, slides or patients are scored. ``table`` is how the user's table was
    read, and ``encoder`` is the name that imported features give for theirs. The ``rule`` says how each
    model's threshold for the ``positive`` class is chosen.
    """

    options: StudyOptions
    table: Tree
    tiling: TileOptions
    slurm: SlurmOptions
    device: str
    cache: Path
    cohort: Cohort
    encoder: str | None
    labels: str
    positive: str | None
    rule: ThresholdRule
    covariates: list[str]
    arms: list[Arm]
    protocol: Protocol
    adapters: list[Adapter]
    warnings: list[str]

    @property
    def store(self) -> Path:
        return self.options.store or self.cache / "patches"

    @property
    def named_files(self) -> list[str | Path]:
        """The settings that may name a file of the user's."""
        tables = [self.table.get(key, "") for key in ("clinical", "features")]
        return [self.options.data, self.options.weights, *tables, *self.options.plugins]

    @property
    def scored_by(self) -> str:
        """The column by which a row of predictions finds its rows of the cohort."""
        return "id" if self.labels == "patch" and self.cohort.kind == "patches" else "slide"

    def target_of(self, sources: pd.DataFrame) -> Target:
        target = TARGETS[self.cohort.task].of(sources)
        if not (isinstance(target, Classification) and self.positive in target.classes):
            return target
        if self.options.positive is None and self.rule != ThresholdRule():
            # Otherwise the labels of a held-out site would decide which class the threshold is for.
            own = positive_class(sources["label"].value_counts().to_dict())
            if own != self.positive:
                raise InputError(
                    f"Which class is the rarer, {own} or {self.positive}, depends on the site that is held "
                    "out. Name the class that --threshold is for with --positive."
                )
        return replace(target, positive=self.positive)

    def named_sites(self) -> list[str]:
        """The sites that the user asked to hold out. An unknown one is refused."""
        names = [*getattr(self.protocol, "holdout", ()), *getattr(self.protocol, "test_site", ())]
        return Splitter(self.cohort).named(names) if names else []


def load_design(request: Request, data: Any = None, features: Any = None) -> Design:
    """Refuses all that can be refused before a slide is tiled. A Python call may give the data itself."""
    names = arm_names(request)  # Wrong names are refused before the cohort, which can be slow to load.
    cache = make_folder(request.options.cache or default_cache())
    source = request.options.data if data is None else data
    cohort = load_cohort(source, settings=request.settings(), cache=cache, features=features)

    request = request.for_dataset(cohort.settings)
    options, settings, chosen = request.options, request.settings(), request.chosen()
    adapters = (listed(options.adapter) or [DEFAULT_ADAPTER]) if options.local_labels else []
    slurm = settings.build(SlurmOptions)
    arms = resolve_arms(request, names, DataTraits.of(cohort, options.labels))
    positive, rule = _choose_decision(options, cohort)
    design = Design(
        options=options,
        table=settings.section("table"),
        tiling=_choose_tiling(settings, options, arms),
        slurm=slurm,
        device=_choose_device(options, slurm),
        cache=cache,
        cohort=cohort,
        encoder=encoder_of(cohort.items["path"].tolist()) if cohort.kind == "features" else None,
        labels=options.labels or cohort.label_level,
        positive=positive,
        rule=rule,
        covariates=listed(options.covariates),
        arms=arms,
        protocol=_choose_protocol(options, settings, chosen.section("study")),
        adapters=[settings.create("adapter", name) for name in adapters],
        warnings=[],
    )
    notices = map(Notice, [*_check(design), *_unused_settings(design, chosen)])
    design.warnings.extend(dict.fromkeys([*notices, *inspect_cohort(cohort, find_copies=False).warnings]))
    return design


def _choose_decision(options: StudyOptions, cohort: Cohort) -> tuple[str | None, ThresholdRule]:
    rule, named = (
        ThresholdRule.parse(options.threshold),
        None if options.positive is None else str(options.positive),
    )
    if cohort.task != "classification":
        if named or rule.kind != "balanced":
            raise InputError(
                f"--positive and --threshold are for classes, not {cohort.task}. Leave them out."
            )
        return None, rule
    positive = positive_class(cohort.items["label"].value_counts().to_dict(), named)
    rule.check(positive)
    return positive, rule


def _choose_tiling(settings: Settings, options: StudyOptions, arms: list[Arm]) -> TileOptions:
    """Unless a size is given, slides are cut at the first backbone's own, as `dgpath embed` cuts them."""
    backbone = arms[0].recipe.backbone
    if backbone is None or "size" in settings.section("tile"):
        return settings.build(TileOptions)
    size, _ = choose_sizes(from_spec("backbone", backbone), None, None)
    return settings.build(TileOptions, {"size": max(size, options.crop or 0)})


def _choose_device(options: StudyOptions, slurm: SlurmOptions) -> str:
    if options.executor == "local":
        return choose_device(options.device)
    return options.device if options.device != "auto" else "cuda" if slurm.uses_gpu else "cpu"


def _choose_protocol(options: StudyOptions, settings: Settings, chosen: Tree) -> Protocol:
    flags = [flag for flag in _FOLD_FLAGS if getattr(options, flag)]
    # The user's choice of folds takes the place of a dataset's.
    flags = [flag for flag in flags if flag in chosen] if chosen.keys() & {*flags, "protocol"} else flags
    name = options.protocol or _FOLD_FLAGS[flags[0] if flags else "holdout"][0]
    cls = registry().get("protocol", name.removeprefix("protocol:"))
    given = {_FOLD_FLAGS[flag][1]: getattr(options, flag) for flag in flags}
    for flag in flags:
        if _FOLD_FLAGS[flag][1] not in fields_of(cls):
            other = f"--protocol {name}" if options.protocol else f"--{flags[0].replace('_', '-')}"
            raise InputError(
                f"{other} and --{flag.replace('_', '-')} both choose the folds. Give one of them."
            )
    if "min_site_size" in chosen and "small_sites" in fields_of(cls):
        given["small_sites"] = settings.given(cls).get("small_sites", False)
    return settings.build(cls, given)


def _check(design: Design) -> list[str]:
    """Refuse a design that cannot work, and return what its backbones warn of."""
    cohort, options, protocol, warnings = design.cohort, design.options, design.protocol.name, []
    _check_labels(cohort, design.labels)
    if len(cohort.sites) < 2 and protocol != "split-column":
        raise InputError(
            f"The data has one site ({cohort.sites[0]}), so none can be held out. Add sites, or name the "
            "column that holds the hospital with --site-column."
        )
    design.named_sites()
    TARGETS[cohort.task].metric_key(options.metric)
    for text in options.by:
        column, cuts = parse_by(text, cohort.column_names)
        split_groups(cohort.column(column), cuts, text)
    check_covariates(cohort, design.covariates, [arm.name for arm in design.arms])
    for adapter in design.adapters:
        adapter.require(TARGETS[cohort.task].of(cohort.items))
    for arm in design.arms:
        _check_arm(design, arm)
        if protocol == "each-site":
            check_sites(arm, len(cohort.sites) - 1, "With one site held out")
        if arm.recipe.backbone:
            backbone = from_spec("backbone", arm.recipe.backbone)
            if cohort.kind == "slides":
                make_geometry(design.tiling.size, options, backbone)
            if arm.recipe.weights != SCRATCH:
                warnings += backbone.warnings_for(cohort)
    return warnings


def _check_labels(cohort: Cohort, labels: str) -> None:
    if labels == "slide" and (cohort.items["slide"] == "").any():
        raise InputError("--labels slide needs every patch's slide. Add a `slide` column to the manifest.")
    if labels == "patient" and (cohort.items["patient"] == "").all():
        raise InputError("--labels patient needs the patients. Add a `patient` column to the manifest.")
    if labels == "patient" and ((cohort.items["patient"] == "") & (cohort.items["slide"] == "")).any():
        raise InputError("--labels patient needs every patch's patient. Fill in the `patient` column.")


def _check_arm(design: Design, arm: Arm) -> None:
    """Refuse a recipe whose parts do not go with each other, or with the data."""
    recipe, aggregator, task = arm.recipe, arm.recipe.aggregator["name"], design.cohort.task
    if recipe.inputs == "pixels" and hasattr(registry().get("aggregator", aggregator), "bag_size"):
        raise InputError(f"The aggregator {aggregator} trains on a slide's features. Add --frozen.")
    if recipe.inputs == "pixels" and recipe.is_pooled:
        raise InputError(f"The aggregator {aggregator} pools a slide's features. Add --frozen.")
    if design.labels == "patch" and (recipe.inputs == "bags" or recipe.is_pooled):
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
    if recipe.backbone is None and (design.options.crop or design.options.input_size):
        raise InputError("--crop and --input-size need pixels, but the data are features. Leave them out.")
    if recipe.tune not in (None, FULL, FROZEN) and recipe.weights == SCRATCH:
        raise InputError(
            f"--tune {recipe.tune} keeps the other weights as they start. Leave out --weights none."
        )
    for plugin in plugins_of(recipe):
        if task not in getattr(plugin, "tasks", (task,)):
            raise InputError(
                f"The {plugin.kind} {plugin.name} does not work with --task {task}, only with "
                f"{' or '.join(plugin.tasks)}. Leave it out."  # type: ignore[attr-defined]
            )


def check_sites(arm: Arm, available: int, situation: str, *, is_pooled: bool = False) -> None:
    needed = registry().get("algorithm", arm.recipe.algorithm["name"]).min_sites
    spare = arm.recipe.select == "leave-one-site-out"
    if available < needed + spare:
        rule = " under --select leave-one-site-out" if spare else ""
        hint = " Small sites count as one: --min-site-size 0 keeps them apart." if is_pooled else ""
        raise InputError(
            f"{situation}, {arm.name} has {counted(available, 'source site')} to train on but needs "
            f"{needed + spare}{rule}. Add a site, or choose another "
            f"{'rule' if available >= needed else 'method'}.{hint}"
        )


def make_geometry(patch_size: int, options: StudyOptions, backbone: Backbone) -> Geometry:
    if options.crop and options.crop > patch_size:
        raise InputError(f"--crop {options.crop} is larger than the patches ({patch_size} px). Lower it.")
    is_papers = options.preset == "paper" and backbone.name == PAPER["backbone"]
    wanted = options.input_size or (PAPER["tile.size"] if is_papers else None)
    return Geometry(patch_size, options.crop, choose_sizes(backbone, patch_size, wanted, options.crop)[1])


def _unused_settings(design: Design, chosen: Settings) -> Iterator[str]:
    cohort = design.cohort
    others = [design.protocol, *design.adapters, *([design.tiling] if cohort.kind == "slides" else [])]
    by_arm = {arm.name: {(each.kind, each.name) for each in plugins_of(arm.recipe)} for arm in design.arms}
    used = {("dataset", cohort.name), ("dataset", design.options.data)}.union(*by_arm.values())
    used |= {(plugin.kind, plugin.name) for owner in others for plugin in _plugins_in(owner)}
    yield from _idle(chosen, used, "this study")

    named = chosen.section("arms")
    for name in named:
        if name in by_arm:
            own = Request(()).chosen(definition(name, named)[1])
            yield from _idle(own, by_arm[name], f"the arm {name}")
    if cohort.kind != "slides" and (keys := list(chosen.section("tile"))):
        yield f"The data are not slides, so tiling options have no effect ({', '.join(keys)})."
    keys = [key for key in ("backbone", "weights", "tune") if key in chosen.section("study")]
    if cohort.kind == "features" and keys:
        yield f"The data are features, so there is no use for --{' or --'.join(keys)}."
    if design.covariates and design.options.final:
        yield "--final saves the models of the images alone. The arms with covariates are only scored."
    if design.options.adapter and not design.options.local_labels:
        yield "--adapter has no effect without --local-labels."
    if design.protocol.name in ("each-site", "site-folds", "test-sites"):
        for name in split_columns(cohort):
            yield (
                f"The table's column {name} says who trains, but this study makes its own folds. To use it, "
                f"pass --split-column {name}."
            )


def _idle(settings: Settings, used: set[tuple[str, str]], user: str) -> Iterator[str]:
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
