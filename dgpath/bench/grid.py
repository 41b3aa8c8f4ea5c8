"""Arms × folds × seeds. A run's folder is named by all that decides its result, so none is ever stale."""

from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dgpath
from dgpath.bench import version1
from dgpath.bench.arms import Arm, Recipe
from dgpath.bench.features import FEATURES_FORMAT
from dgpath.bench.jobs import FeatureJob, Run, Shared
from dgpath.bench.machine import study_device, threads_per_job, worker_count
from dgpath.bench.options import PAPER, StudyOptions
from dgpath.bench.request import Request
from dgpath.bench.run import RUN_FORMAT
from dgpath.data.cohort import Cohort
from dgpath.data.feature_files import FeatureFiles
from dgpath.data.folds import Fold
from dgpath.data.indexed import content_keys, flat_table, most_patches, save_indexed, table_key
from dgpath.data.patch_files import common_size
from dgpath.data.splits import TRAIN
from dgpath.errors import InputError
from dgpath.files import digest, is_sealed, safe_name
from dgpath.plugin.base import from_spec
from dgpath.plugin.fingerprint import source_key
from dgpath.slides.options import TileOptions
from dgpath.targets import TARGETS, Target
from dgpath.training.backbone import Backbone, measure_width
from dgpath.training.card import Geometry, ModelCard, Spec
from dgpath.training.encoder import build_backbone
from dgpath.training.runtime import fastest_precision
from dgpath.training.transform import is_fitted
from dgpath.training.tuning import FROZEN, apply_tune
from dgpath.training.weights import cache_weights


class Grid:
    """Makes the runs of an indexed ``cohort``, and the jobs that cache their frozen features."""

    def __init__(
        self,
        request: Request,
        cohort: Cohort,
        labels: str,
        arms: list[Arm],
        out: Path,
        folder: Path,
        runs: int,
        inputs: Path | None = None,
    ) -> None:
        """``folder`` is the cache, ``runs`` their number, and ``inputs`` where `save_inputs` writes."""
        self._inputs = inputs or out
        self.features_folder = folder / "features" / f"v{FEATURES_FORMAT}"
        self._options, self._cohort, self._labels, self._cache = request.options, cohort, labels, folder
        self._tiling = request.settings().build(TileOptions)
        self._site_keys = content_keys(cohort, folder)
        self._key = digest(
            [cohort.kind, cohort.task, self._site_keys, table_key(flat_table(cohort).drop(columns="path"))]
        )
        device = study_device(request)
        self.workers = worker_count(request.options, device, arms, runs)
        file = self._inputs / "cohorts" / f"{digest([self._key, table_key(cohort.items[['path']])])}.csv"
        self.shared = Shared(
            out, file, cohort.kind, cohort.task, device, threads_per_job(request.options, self.workers)
        )
        self.feature_jobs: dict[Path, FeatureJob] = {}
        self.notes: list[str] = []
        self._folds: dict[Path, Fold] = {}
        self._want_even_sites = [
            arm.name for arm in arms if not from_spec("algorithm", arm.recipe.algorithm).takes_uneven_sites
        ] * ("balance" not in request.chosen().section("train"))
        self._known: dict[str, Any] = {}
        self._earlier = version1.Keys(cohort, request.options, device, out, self._tiling.options)
        self._slide_keys = cache(
            lambda site: table_key(cohort.items.loc[cohort.items["site"] == site, ["slide"]])
        )

    def save_inputs(self) -> None:
        """Write the cohort and the folds, which is where jobs read them."""
        save_indexed(self._cohort, self.shared.cohort_file)
        for path, fold in self._folds.items():
            fold.save(path.parent)

    def missing_features(self, runs: list[Run]) -> list[FeatureJob]:
        paths = {path for run in runs for views in run.features.values() for path in views}
        jobs = [self.feature_jobs[path] for path in sorted(paths) if path in self.feature_jobs]
        return [job for job in jobs if not is_sealed(job.path)]

    def run(self, arm: Arm, fold: Fold, seed: int) -> Run:
        options, items = self._options, self._cohort.items
        sources, is_training = items[fold.is_source], fold.sides == TRAIN
        target = TARGETS[self._cohort.task].of(sources)
        arm = self._balanced(arm, target, items[is_training].assign(domain=fold.domains[is_training]))
        recipe, weights = arm.recipe, self._weights(arm.recipe)
        geometry = self._geometry(recipe, fold, sources)
        width = self._once(["width", recipe.backbone, recipe.tune, geometry], self._width, recipe, geometry)
        most = most_patches(sources, self._cohort.task, self._tiling, options.patches_per_cell)
        card = ModelCard(
            classes=target.output_names,
            sites=sorted(items["site"][is_training].unique()),
            labels=self._labels,
            algorithm=recipe.algorithm,
            aggregator=recipe.aggregator,
            transforms=recipe.augment + recipe.transforms,
            train=recipe.train,
            seed=seed,
            precision=self._precision(recipe),
            backbone=recipe.backbone,
            geometry=geometry,
            feature_width=None if recipe.inputs == "pixels" else width,
            mpp=float(np.median(mpps)) if len(mpps := sources["mpp"].dropna()) else None,
            tiling=self._tiling.options | {"max_patches": most} if self._cohort.kind == "slides" else None,
            synthetic=self._cohort.synthetic,
            target=target.spec,
            domains=sorted(set(fold.domains[is_training])),
            tune=recipe.tune,
        )
        trials = arm.trials(options.search, seed)
        # The counts of hits all select alike, so that changing between them trains nothing again.
        metric = "auc" if options.metric in ("auc", "auc_ovo") else None
        code = [
            self._code("algorithm", recipe.algorithm),
            self._code("aggregator", recipe.aggregator),
            [self._code("transform", spec) for spec in card.transforms],
        ]
        recipes = [asdict(trial) | {"weights": None} for trial in trials]
        key = digest(
            [
                RUN_FORMAT,
                self._key,
                fold.key,
                self._encoder_key(card, weights),
                code,
                asdict(card),
                recipes,
                metric,
            ]
        )
        fold_file = self._inputs / "folds" / f"{fold.key}.npz"
        self._folds[fold_file] = fold
        place = (
            self.shared.out
            / "runs"
            / safe_name(arm.name)
            / (safe_name(fold.name) if fold.name else "all-sites")
        )
        earlier = self._earlier.run_folder(place, fold, card, trials, weights)
        features = self._features(card, recipe, weights, fold_file) if recipe.tune == FROZEN else {}
        return Run(
            shared=self.shared,
            folder=earlier or place / f"seed{seed}-{key}",
            arm=arm.name,
            seed=seed,
            fold=fold.name,
            fold_file=fold_file,
            holdouts=sorted(items["site"][fold.is_held_out].unique()),
            card=card,
            trials=trials,
            weights=weights,
            metric=metric,
            features=features,
            pooled=self._pooled(recipe, features) if recipe.is_pooled else {},
            checkpoint_seconds=options.checkpoint_seconds,
        )

    def _once(self, name: object, make: Any, *arguments: Any) -> Any:
        if (key := digest(name)) not in self._known:
            self._known[key] = make(*arguments)
        return self._known[key]

    def _code(self, kind: str, spec: Spec) -> Any:
        return [spec, self._once([kind, spec], lambda: source_key(from_spec(kind, spec)))]

    def _weights(self, recipe: Recipe) -> Path | None:
        def fetch() -> Path | None:
            backbone = recipe.backbone and from_spec("backbone", recipe.backbone)
            return (
                cache_weights(backbone, recipe.weights, self._cache) if backbone and recipe.weights else None
            )

        return self._once(["weights", recipe.backbone, recipe.weights], fetch)

    def _precision(self, recipe: Recipe) -> str:
        """What ``auto`` comes to. On a cluster each run settles it, but shared features must not mix."""
        if self._options.precision != "auto":
            return self._options.precision
        if self._options.executor == "slurm":
            return "auto" if recipe.inputs == "pixels" else "fp32"
        return fastest_precision(self.shared.device)

    def _encoder_key(self, card: ModelCard, weights: Path | None) -> list[Any]:
        code = card.backbone and self._code("backbone", card.backbone)
        return [code, weights and weights.stem, self.shared.device, card.precision, dgpath.__version__]

    def _balanced(self, arm: Arm, target: Target, training: pd.DataFrame) -> Arm:
        """If one algorithm needs sites of equal size, all arms get them, so that they share batches."""
        cells = (
            pd.crosstab(training["domain"].to_numpy(), target.strata(training))
            if self._want_even_sites
            else None
        )
        if (
            cells is None
            or arm.recipe.train["balance"] != "classes"
            or (target.balances_strata and cells.all(axis=None))
        ):
            return arm
        note = (
            f"Batches have the same number from every site, as {', '.join(self._want_even_sites)} does not "
            "set takes_uneven_sites. Classes are balanced as far as that allows."
        )
        self.notes += [note] * (note not in self.notes)
        return replace(arm, recipe=replace(arm.recipe, train=arm.recipe.train | {"balance": "both"}))

    def _geometry(self, recipe: Recipe, fold: Fold, sources: pd.DataFrame) -> Geometry | None:
        if recipe.backbone is None:
            return None
        size = self._tiling.size
        if self._cohort.kind == "patches":
            size = self._once(["size", fold.key], common_size, sources["path"].to_numpy(object))
        return make_geometry(size, self._options, self._backbone(recipe.backbone))

    def _backbone(self, spec: Spec) -> Backbone:
        return self._once(["backbone plugin", spec], from_spec, "backbone", spec)

    def _width(self, recipe: Recipe, geometry: Geometry | None) -> int:
        """Building the backbone here also refuses weights or tuning that do not fit, before any training."""
        if recipe.backbone is None or geometry is None:
            return FeatureFiles(self._cohort.items["path"].to_numpy(object)[:1]).width
        backbone = self._backbone(recipe.backbone)
        module = build_backbone(backbone, geometry.input_size, self._weights(recipe))
        return measure_width(apply_tune(backbone, module, str(recipe.tune)), geometry.input_size)

    def _features(
        self, card: ModelCard, recipe: Recipe, weights: Path | None, fold_file: Path
    ) -> dict[str, list[Path]]:
        transforms = [from_spec("transform", spec) for spec in recipe.transforms]
        augmented = recipe.train["views"] * any(transform.is_random for transform in transforms)

        def file(site: str, view: int) -> Path:
            assert card.backbone and card.geometry
            used = [transform for transform in transforms if view or transform.at_test]
            specs, folder = [each.spec for each in used], self.features_folder
            if not specs and (earlier := self._earlier.feature_file(folder, site, card, weights)):
                return earlier
            fitted_on = [self._key, fold_file.stem] if any(map(is_fitted, used)) else None
            code = [self._code("transform", spec) for spec in specs]
            data = [site, self._site_keys[site], asdict(card.geometry)]
            path = folder / f"{digest([data, self._encoder_key(card, weights), code, fitted_on, view])}.npy"
            job = self.shared, path, site, fold_file, card.backbone, weights, card.precision, card.geometry
            self.feature_jobs.setdefault(path, FeatureJob(*job, specs, view))
            return path

        return {
            site: [file(site, view) for view in range(1 + augmented * (site in card.sites))]
            for site in self._site_keys
        }

    def _pooled(self, recipe: Recipe, features: dict[str, list[Path]]) -> dict[str, list[Path]]:
        code, folder = self._code("aggregator", recipe.aggregator), self.features_folder / "pooled"
        return {
            site: [
                folder / f"{digest([source, self._slide_keys(site), code])}.npy"
                for source in ([path.stem for path in features[site]] if features else [key])
            ]
            for site, key in self._site_keys.items()
        }


def make_geometry(patch_size: int, options: StudyOptions, backbone: Backbone) -> Geometry:
    if options.crop and options.crop > patch_size:
        raise InputError(f"--crop {options.crop} is larger than the patches ({patch_size} px). Lower it.")
    is_papers = options.preset == "paper" and backbone.name == PAPER["backbone"]
    size = options.input_size or backbone.fixed_size or backbone.default_size or options.crop or patch_size
    if is_papers and not options.input_size:
        size = PAPER["tile.size"]
    if backbone.fixed_size not in (None, size):
        raise InputError(
            f"This backbone takes only {backbone.fixed_size} px, not {size}. Leave out --input-size."
        )
    if size < backbone.min_size:
        raise InputError(
            f"{backbone.name} needs at least {backbone.min_size} px, not {size}. "
            f"Pass --input-size {backbone.min_size}."
        )
    return Geometry(patch_size, options.crop, size)
