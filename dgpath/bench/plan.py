"""A study's plan: its cohort, folds and arms, and the runs that they multiply into."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dgpath.adaptation.adapter import DEFAULT_ADAPTER, Adapter
from dgpath.bench import version1
from dgpath.bench.arms import Arm, Data, arm_names, resolve_arms
from dgpath.bench.checks import check_arm, check_sites, label_level, unused_settings
from dgpath.bench.grid import Grid, make_geometry
from dgpath.bench.jobs import Run
from dgpath.bench.options import listed
from dgpath.bench.request import Request
from dgpath.data.cohort import Cohort
from dgpath.data.folds import SMALL_SITES, Fold, Protocol, Splitter, make_folds, split_columns
from dgpath.data.indexed import Tiler, by_patient, index_cohort
from dgpath.data.inspection import inspect_cohort
from dgpath.data.loading import load_cohort
from dgpath.data.splits import TRAIN, VALIDATION
from dgpath.data.wording import some
from dgpath.errors import InputError
from dgpath.evaluation.subgroups import parse_by, split_groups
from dgpath.files import default_cache, make_folder
from dgpath.plugin.base import fields_of, from_spec
from dgpath.plugin.registry import registry
from dgpath.slides.options import TileOptions
from dgpath.targets import TARGETS
from dgpath.training.weights import SCRATCH

# Each flag that chooses folds, with its protocol and the option of any protocol that it sets.
_FOLD_FLAGS = {
    "holdout": ("each-site", "holdout"),
    "folds": ("site-folds", "count"),
    "test_site": ("test-sites", "test_site"),
    "split_column": ("split-column", "split_column"),
}


@dataclass(frozen=True)
class Study:
    """A request with its cohort, checked as far as can be before any slide is tiled."""

    request: Request
    cohort: Cohort
    labels: str
    arms: list[Arm]
    protocol: Protocol
    adapters: list[Adapter]
    cache: Path
    warnings: list[str]


@dataclass(frozen=True)
class Plan:
    """``study`` has its cohort indexed. ``folds`` are each seed's, and ``notes`` are for the terminal."""

    study: Study
    folds: dict[int, list[Fold]]
    small_sites: list[str]
    grid: Grid
    runs: list[Run]
    notes: list[str]
    listed_files: pd.Series

    @property
    def holdouts(self) -> list[str]:
        return sorted({site for run in self.runs for site in run.holdouts})


def load_study(request: Request, data: Any = None) -> Study:
    """``data`` is a cohort or a DataFrame, where the Python call was given one."""
    if request.options.defaults == "0.1":
        request = version1.with_its_defaults(request)
    arm_names(request)  # Wrong names are refused before the cohort, which can be slow to load.
    cache = make_folder(request.options.cache or default_cache())
    cohort = load_cohort(
        request.options.data if data is None else data, settings=request.settings(), cache=cache
    )
    request = request.for_dataset(cohort.settings)
    options, settings, labels = request.options, request.settings(), label_level(cohort, request.options)
    protocol, tiling = _choose_protocol(request), settings.build(TileOptions)
    if len(cohort.sites) < 2 and protocol.name != "split-column":
        raise InputError(
            f"The data has one site ({cohort.sites[0]}), so none can be held out. Add sites, or name the "
            "column that holds the hospital with --site-column."
        )
    _named_sites(protocol, cohort)
    TARGETS[cohort.task].metric_key(options.metric)
    for text in options.by:
        column, cuts = parse_by(text, cohort.column_names)
        split_groups(cohort.column(column), cuts, text)
    names = listed(options.adapter) or [DEFAULT_ADAPTER]
    adapters = [settings.create("adapter", name) for name in names if options.local_labels]
    for adapter in adapters:
        adapter.require(TARGETS[cohort.task].of(cohort.items))

    arms = resolve_arms(request, Data.of(cohort, options.labels))
    warnings: list[str] = []
    for arm in arms:
        check_arm(arm, cohort, labels, options)
        if protocol.name == "each-site":
            check_sites(arm, len(cohort.sites) - 1, "With one site held out")
        backbone = arm.recipe.backbone and from_spec("backbone", arm.recipe.backbone)
        if backbone and cohort.kind == "slides":
            make_geometry(tiling.size, options, backbone)
        warnings += backbone.warnings_for(cohort) if backbone and arm.recipe.weights != SCRATCH else []
    others = [protocol, *adapters, *[tiling] * (cohort.kind == "slides")]
    warnings += unused_settings(request, cohort, arms, others)
    if options.adapter and not options.local_labels:
        warnings.append("--adapter has no effect without --local-labels.")
    warnings += [
        f"The table's column {name} says who trains, but this study makes its own folds. To use it, pass "
        f"--split-column {name}."
        for name in split_columns(cohort)
        if protocol.name in ("each-site", "site-folds", "test-sites")
    ]
    warnings += inspect_cohort(cohort).warnings
    return Study(request, cohort, labels, arms, protocol, adapters, cache, list(dict.fromkeys(warnings)))


def make_plan(study: Study, tiler: Tiler, out: Path, inputs: Path | None = None) -> Plan:
    """``inputs`` is where the cohort and folds go for the jobs to read, if not into ``out``."""
    request, options, notes = study.request, study.request.options, []
    tiling, listed_files = request.settings().build(TileOptions), study.cohort.items["path"]
    cohort = index_cohort(
        study.cohort, tiling, tiler, per_cell=options.patches_per_cell, strict=options.strict
    )
    warnings = [*cohort.warnings, *_blank_sites(study, cohort)]
    if options.defaults is None and version1.was_begun_with(cohort, out):
        request = version1.with_its_defaults(request)
        options = request.options
        notes.append(
            "This study was begun by dgpath 0.1, and goes on with that release's defaults. For the current "
            "ones, choose another --out or pass --set study.defaults=current."
        )
    cohort = by_patient(cohort) if study.labels == "patient" else cohort
    shares = options.validation_share, options.test_share
    splitter = Splitter(cohort, _scored_sizes(cohort, options.labels), options.min_site_size, shares)
    folds = {seed: make_folds(study.protocol, splitter, seed) for seed in range(options.seeds)}
    seeded = [(seed, fold) for seed, own in folds.items() for fold in own]
    seeded += [(0, splitter.final())] if options.final else []
    is_split = any(fold.is_given for _, fold in seeded)
    arms = resolve_arms(request, Data.of(cohort, options.labels, is_split))
    study = replace(study, request=request, cohort=cohort, arms=arms)
    warnings += [*dict.fromkeys(splitter.warnings), *_check_folds(study, [fold for _, fold in seeded])]
    study = replace(study, warnings=[*study.warnings, *warnings])

    grid = Grid(request, cohort, study.labels, arms, out, study.cache, len(seeded) * len(arms), inputs)
    # ERM is the quickest, so it goes last in each fold and no worker is left with a long run at the end.
    runs = [grid.run(arm, fold, seed) for seed, fold in seeded for arm in reversed(arms)]
    return Plan(study, folds, splitter.small_sites, grid, runs, [*notes, *grid.notes], listed_files)


def _scored_sizes(cohort: Cohort, labels: str | None) -> np.ndarray:
    """The slides or patches that each row adds to its site. A site's own labels say which it counts in."""
    sizes = np.empty(len(cohort.items), int)
    for _, rows in cohort.items.groupby("site"):
        level = labels or Cohort(cohort.name, cohort.kind, rows, task=cohort.task).label_level
        sizes[rows.index] = rows["count"] if level == "patch" else ~rows["slide"].duplicated()
    return sizes


def _choose_protocol(request: Request) -> Protocol:
    options, chosen = request.options, request.chosen().section("study")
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
        given["small_sites"] = request.settings().given(cls).get("small_sites", False)
    return request.settings().build(cls, given)


def _named_sites(protocol: Protocol, cohort: Cohort) -> list[str]:
    names = [*getattr(protocol, "holdout", ()), *getattr(protocol, "test_site", ())]
    return Splitter(cohort).named(names) if names else []


def _blank_sites(study: Study, indexed: Cohort) -> list[str]:
    blank = sorted(set(study.cohort.sites) - set(indexed.sites))
    cause = f"No slide of {some(blank)} gave any {'features' if indexed.kind == 'features' else 'patches'}"
    if blank and (len(indexed.sites) < 2 or set(blank) & set(_named_sites(study.protocol, study.cohort))):
        raise InputError(f"{cause}, so the study cannot use it. Check those slides, or use other sites.")
    return [f"{cause}, so the study goes on without it."] if blank else []


def _check_folds(study: Study, folds: list[Fold]) -> list[str]:
    items, options, unvalidated = study.cohort.items, study.request.options, []
    target = TARGETS[study.cohort.task].of(items)
    rules = {arm.recipe.select for arm in study.arms}
    slides, finer = items["slide"].factorize()[0], "slide" if study.labels == "patient" else "patch"
    for fold in folds:
        title = f"With {fold.name} held out" if fold.name else "With all sites"
        if shortfall := target.shortfall(items[fold.is_source]):
            raise InputError(
                f"{title}, the source sites {shortfall}. Check the labels and patient ids, or hold out "
                "other sites with --holdout."
            )
        is_cut = (np.diff(slides) == 0) & (np.diff(fold.sides.codes) != 0)
        if study.labels != "patch" and is_cut.any():
            raise InputError(
                f"{title}, {items['slide'].iloc[is_cut.argmax()]} is on two sides of the split, but is "
                f"scored as one. Keep its rows together, or pass --labels {finer}."
            )
        for arm in study.arms:
            domains = set(fold.domains[fold.sides == TRAIN])
            check_sites(arm, len(domains), title, is_pooled=SMALL_SITES in domains)
        if not (fold.sides == VALIDATION).any():
            if options.search > 1 and rules & {"source-validation", "last-step"}:
                raise InputError(
                    f"{title}, there are too few patients to validate on, so --search cannot choose. Use "
                    "--select leave-one-site-out."
                )
            unvalidated += [fold.name or "no site"] * ("source-validation" in rules)
    held_out = some(list(dict.fromkeys(unvalidated)))
    warning = (
        f"With {held_out} held out, there are too few patients to validate on, so runs keep their last step."
    )
    return [warning] if unvalidated else []
