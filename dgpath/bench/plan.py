"""The grid of runs. A run's folder is named by all that decides its result, so none is ever stale."""

from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import dgpath
from dgpath.bench.arms import Arm, Recipe
from dgpath.bench.folds import Fold, choose_holdouts, make_fold
from dgpath.bench.jobs import RUN_FORMAT, FeatureJob, RunJob, Shared
from dgpath.bench.prepared import Prepared
from dgpath.bench.resources import threads_per_job, worker_count
from dgpath.bench.search import draw_trials
from dgpath.bench.setup import Setup, check_sites
from dgpath.data.feature_files import FeatureFiles
from dgpath.errors import InputError
from dgpath.files import digest, safe_name
from dgpath.plugin.base import from_spec
from dgpath.plugin.fingerprint import source_key
from dgpath.training.backbone import measure_width
from dgpath.training.card import ModelCard, Spec
from dgpath.training.encoder import build_backbone
from dgpath.training.transform import Transform, is_fitted

FEATURES_FORMAT = 1


@dataclass(frozen=True)
class Plan:
    setup: Setup
    cohort: Prepared
    out: Path
    shared: Shared
    folds: list[Fold]
    runs: list[RunJob]
    feature_jobs: dict[Path, FeatureJob]
    warnings: list[str]

    @property
    def holdouts(self) -> list[str]:
        return sorted({fold.holdout for fold in self.folds if fold.holdout})

    def missing_features(self) -> list[FeatureJob]:
        """What the unfinished runs need and the cache lacks."""
        paths = {
            path for run in self.runs if not run.is_done for views in run.features.values() for path in views
        }
        return [self.feature_jobs[path] for path in sorted(paths) if not path.exists()]


def make_plan(setup: Setup, cohort: Prepared, out: Path) -> Plan:
    options = setup.options
    holdouts = choose_holdouts(sorted(cohort.items["site"].unique()), options.holdout)
    wanted: list[tuple[str | None, int]] = [
        (site, seed) for seed in range(options.seeds) for site in holdouts
    ]
    wanted += [(None, 0)] * options.final
    folds = [
        make_fold(cohort, site, seed, options, setup.backbone, setup.tiling.size) for site, seed in wanted
    ]
    warnings = list(dict.fromkeys(warning for fold in folds for warning in _check(fold, setup)))
    shared = Shared(
        out / "cohorts" / f"{cohort.key}.csv",
        cohort.kind,
        setup.backbone.spec if setup.backbone else None,
        setup.weights,
        setup.device,
        options.precision,
        threads_per_job(setup, worker_count(setup, len(folds) * len(setup.arms))),
        out / ".progress",
    )
    grid = _Grid(setup, cohort, shared, out)
    # ERM is the quickest, so it goes last in each fold and no worker is left with a long run at the end.
    runs = [grid.run(arm, fold) for fold in folds for arm in reversed(setup.arms)]
    return Plan(setup, cohort, out, shared, folds, runs, grid.feature_jobs, warnings)


def _check(fold: Fold, setup: Setup) -> list[str]:
    options = setup.options
    if len(fold.classes) < 2:
        raise InputError(
            f"{fold.title}, the source sites have fewer than two classes. Check the labels and patient ids, "
            "or hold out other sites with --holdout."
        )
    for arm in setup.arms:
        check_sites(arm, len(fold.sites), options, fold.title)
    if fold.has_validation or options.select == "leave-one-site-out":
        return []
    if options.search > 1:
        raise InputError(
            f"{fold.title}, there are too few patients to validate on, so --search cannot choose. Use "
            "--select leave-one-site-out."
        )
    if options.select == "last-step":
        return []
    return [f"{fold.title}, there are too few patients to validate on, so runs keep their last step."]


class _Grid:
    def __init__(self, setup: Setup, cohort: Prepared, shared: Shared, out: Path) -> None:
        self._setup, self._cohort, self._shared, self._out = setup, cohort, shared, out
        self.feature_jobs: dict[Path, FeatureJob] = {}
        self._source_keys: dict[tuple[str, str], str] = {}
        self._feature_width = cache(self._measure_width)
        self._backbone_key = [
            self._code("backbone", shared.backbone) if shared.backbone else None,
            setup.weights and setup.weights.stem,
            shared.device,
            shared.precision,
            dgpath.__version__,
        ]

    def run(self, arm: Arm, fold: Fold) -> RunJob:
        setup, options, recipe = self._setup, self._setup.options, arm.recipe
        width = self._feature_width(fold.geometry.input_size if fold.geometry else None)
        card = ModelCard(
            classes=fold.classes,
            sites=fold.sites,
            labels=setup.labels,
            algorithm=recipe.algorithm,
            aggregator=setup.aggregator.spec,
            transforms=recipe.augment + recipe.transforms,
            train=recipe.train,
            seed=fold.seed,
            precision=options.precision,
            backbone=self._shared.backbone,
            geometry=fold.geometry,
            feature_width=None if setup.inputs == "pixels" else width,
            mpp=fold.mpp,
            tiling=setup.tiling.options if self._cohort.kind == "slides" else None,
            synthetic=setup.cohort.synthetic,
        )
        trials = draw_trials(arm, options.search, fold.seed)
        code = [
            self._code("algorithm", recipe.algorithm),
            self._code("aggregator", card.aggregator),
            [self._code("transform", spec) for spec in card.transforms],
        ]
        settings = [
            fold.holdout,
            fold.shares,
            options.select,
            asdict(card),
            [asdict(trial) for trial in trials],
        ]
        key = digest([RUN_FORMAT, self._cohort.key, self._backbone_key, code, settings])
        place = safe_name(fold.holdout) if fold.holdout else "all-sites"
        return RunJob(
            self._shared,
            self._out / "runs" / safe_name(arm.name) / place / f"seed{fold.seed}-{key}",
            arm.name,
            fold.seed,
            fold.holdout,
            card,
            trials,
            options.select,
            fold.shares,
            self._features(recipe, fold) if setup.is_frozen else {},
            options.checkpoint_seconds,
        )

    def _measure_width(self, input_size: int | None) -> int:
        """Building the backbone here also refuses weights that do not fit, before any training."""
        if self._setup.backbone is None or input_size is None:
            return FeatureFiles(self._cohort.items["path"].to_numpy(object)[:1]).width
        return measure_width(
            build_backbone(self._setup.backbone, input_size, self._setup.weights), input_size
        )

    def _code(self, kind: str, spec: Spec) -> Any:
        name = kind, digest(spec)
        if name not in self._source_keys:
            self._source_keys[name] = source_key(from_spec(kind, spec))
        return [spec, self._source_keys[name]]

    def _features(self, recipe: Recipe, fold: Fold) -> dict[str, list[Path]]:
        transforms: list[Transform] = [from_spec("transform", spec) for spec in recipe.transforms]
        at_test = [transform for transform in transforms if transform.at_test]
        augmented = recipe.train["views"] * any(transform.is_random for transform in transforms)
        return {
            site: [
                self._feature_file(site, fold, transforms if view else at_test, view)
                for view in range(1 + augmented * (site in fold.sites))
            ]
            for site in self._cohort.site_keys
        }

    def _feature_file(self, site: str, fold: Fold, transforms: list[Transform], view: int) -> Path:
        assert fold.geometry is not None
        specs = [transform.spec for transform in transforms]
        fitted_on = [self._cohort.key, fold.holdout] if any(map(is_fitted, transforms)) else None
        code = [self._code("transform", spec) for spec in specs]
        data = [site, self._cohort.site_keys[site], asdict(fold.geometry)]
        key = digest([data, self._backbone_key, code, fitted_on, view])
        path = self._setup.cache / "features" / f"v{FEATURES_FORMAT}" / f"{key}.npy"
        self.feature_jobs.setdefault(
            path, FeatureJob(self._shared, path, site, fold.holdout, fold.geometry, specs, view)
        )
        return path
