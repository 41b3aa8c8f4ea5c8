"""A study's plan: its indexed cohort, its folds, and a run for each arm, fold and seed."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import dgpath
from dgpath.cohort.cohort import Cohort
from dgpath.cohort.folds import SMALL_SITES, Fold, Splitter, make_folds
from dgpath.cohort.indexed import Tiler, by_patient, index_cohort, most_patches, save_indexed, table_key
from dgpath.cohort.patch_files import common_size
from dgpath.cohort.splits import TRAIN, VALIDATION
from dgpath.cohort.targets import TARGETS
from dgpath.features.cache import Encoding, FeatureCache, RunInputs, StoredCohort
from dgpath.features.encoding.backbone import measure_width
from dgpath.features.encoding.encoder import build_backbone
from dgpath.features.encoding.weights import cache_weights
from dgpath.features.files.reading import FeatureFiles
from dgpath.messages import InputError, Notice, some
from dgpath.plugin.base import from_spec
from dgpath.plugin.fingerprint import source_key
from dgpath.runtime import fastest_precision
from dgpath.storage import OutputFolder, digest, matches_checksum, safe_name
from dgpath.study.arms import Arm
from dgpath.study.design import Design, check_sites, make_geometry, plugins_of
from dgpath.study.run import RUN_FILE, RUN_FORMAT, Run
from dgpath.training.card import Geometry, ModelCard
from dgpath.training.recipe import Recipe
from dgpath.training.tuning import apply_tune


@dataclass(frozen=True)
class Plan(Design):
    """``folds`` are each seed's. At ``seen_sites``, other patients train the model that is scored there.

    ``waiting`` are the runs that have not finished, or whose files have the ``damage`` that is listed.
    """

    out: Path
    folds: dict[int, list[Fold]]
    small_sites: list[str]
    seen_sites: list[str]
    runs: list[Run]
    waiting: list[Run]
    damage: list[str]

    @property
    def holdouts(self) -> list[str]:
        return sorted({site for run in self.runs for site in run.holdouts})

    @property
    def baseline_card(self) -> ModelCard:
        return next(run.card for run in self.runs if run.arm == self.arms[0].name)


def make_plan(design: Design, tiler: Tiler, inputs: OutputFolder, *, find_copies: bool = True) -> Plan:
    """The cohort and folds are written to ``inputs``, where the runs read them."""
    options = design.options
    cohort = index_cohort(
        design.cohort,
        design.tiling,
        tiler,
        per_cell=options.patches_per_cell,
        strict=options.strict,
        cache=design.cache,
        find_copies=find_copies,
    )
    warnings = [*design.warnings, *cohort.warnings, *map(Notice, _check_indexed(design, cohort))]
    cohort = by_patient(cohort) if design.labels == "patient" else cohort

    shares = options.validation_share, options.test_share
    splitter = Splitter(cohort, _scored_sizes(cohort, options.labels), options.min_site_size, shares)
    folds = {seed: make_folds(design.protocol, splitter, seed) for seed in range(options.seeds)}
    seeded = [(seed, fold) for seed, own in folds.items() for fold in own]
    seeded += [(0, splitter.final())] if options.final else []
    all_folds, arms = [fold for _, fold in seeded], design.arms
    if options.select is None and any(fold.is_given for fold in all_folds):
        # The user's table says who validates, so those patients choose the model.
        arms = [replace(arm, recipe=replace(arm.recipe, select="source-validation")) for arm in arms]
    design = replace(design, cohort=cohort, arms=arms)
    warnings += [*splitter.warnings, *map(Notice, _check_folds(design, all_folds))]
    if seen := _seen_sites(cohort, all_folds):
        scope = "Those scores are for new patients at a known site, and say nothing of an unseen hospital."
        warnings.append(Notice(f"Other rows of {some(seen)} train the models that are scored there. {scope}"))

    maker = _RunMaker(design, inputs)
    runs = [run for seed, fold in seeded for run in maker.runs(fold, seed)]
    damage = {run.folder: run.damage() for run in runs if (run.folder / RUN_FILE).exists()}
    return Plan(
        **vars(replace(design, warnings=list(dict.fromkeys(warnings)))),
        out=maker.out,
        folds=folds,
        small_sites=splitter.small_sites,
        seen_sites=seen,
        runs=runs,
        waiting=[run for run in runs if damage.get(run.folder, True)],
        damage=[text for text in damage.values() if text],
    )


def lock_of(out: OutputFolder) -> FileLock:
    """Held while writing in a study's folder, so that two commands can share it. Each run has its own."""
    return FileLock(out.path / ".lock")


def _scored_sizes(cohort: Cohort, labels: str | None) -> np.ndarray:
    """The slides or patches that each row adds to its site. A site's own labels say which it counts in."""
    sizes = np.empty(len(cohort.items), int)
    for _, rows in cohort.items.groupby("site"):
        level = labels or Cohort(cohort.name, cohort.kind, rows, task=cohort.task).label_level
        sizes[rows.index] = rows["count"] if level == "patch" else ~rows["slide"].duplicated()
    return sizes


def _check_indexed(design: Design, indexed: Cohort) -> list[str]:
    """Warn of the sites that indexing left with no samples, or refuse if the study needs them."""
    blank = sorted(set(design.cohort.sites) - set(indexed.sites))
    cause = f"No slide of {some(blank)} gave any {'features' if indexed.kind == 'features' else 'patches'}"
    if blank and (len(indexed.sites) < 2 or set(blank) & set(design.named_sites())):
        raise InputError(f"{cause}, so the study cannot use it. Check those slides, or use other sites.")
    return [f"{cause}, so the study goes on without it."] if blank else []


def _check_folds(design: Design, folds: list[Fold]) -> list[str]:
    """Refuse folds that cannot be trained or scored, and return warnings."""
    items, options, unvalidated = design.cohort.items, design.options, []
    target = TARGETS[design.cohort.task].of(items)
    rules = {arm.recipe.select for arm in design.arms}
    slides, finer = items["slide"].factorize()[0], "slide" if design.labels == "patient" else "patch"
    for fold in folds:
        title = f"With {fold.name} held out" if fold.name else "With all sites"
        if shortfall := target.shortfall(items[fold.is_source]):
            raise InputError(
                f"{title}, the source sites {shortfall}. Check the labels and patient ids, or hold out "
                "other sites with --holdout."
            )
        if design.rule.kind != "balanced" and not (items["label"][fold.is_source] == design.positive).any():
            raise InputError(
                f"{title}, no source patient is {design.positive}, so --threshold has nothing to go by. Hold "
                "out other sites with --holdout."
            )
        is_cut = (np.diff(slides) == 0) & (np.diff(fold.splits.codes) != 0)
        if design.labels != "patch" and is_cut.any():
            raise InputError(
                f"{title}, {items['slide'].iloc[is_cut.argmax()]} is in two splits, but is "
                f"scored as one. Keep its rows together, or pass --labels {finer}."
            )
        for arm in design.arms:
            domains = set(fold.domains[fold.splits == TRAIN])
            check_sites(arm, len(domains), title, is_pooled=SMALL_SITES in domains)
        if not (fold.splits == VALIDATION).any():
            if options.search > 1 and rules & {"source-validation", "last-step"}:
                raise InputError(
                    f"{title}, there are too few patients to validate on, so --search cannot choose. Use "
                    "--select leave-one-site-out."
                )
            if "source-validation" in rules:
                unvalidated.append(fold.name or "no site")
    folds_named = some(list(dict.fromkeys(unvalidated)))
    cause = f"With {folds_named} held out, there are too few patients to validate on"
    return [f"{cause}, so runs keep their last step."] if unvalidated else []


def _seen_sites(cohort: Cohort, folds: list[Fold]) -> list[str]:
    sites = cohort.items["site"]
    return sorted(
        {site for fold in folds for site in set(sites[fold.is_held_out]) & set(sites[fold.is_source])}
    )


class _RunMaker:
    """A run's folder is named by a key of all that decides its result, so a finished run is never stale."""

    def __init__(self, design: Design, inputs: OutputFolder) -> None:
        self._design, self._inputs, cohort = design, inputs, design.cohort
        self._known: dict[str, Any] = {}
        self._cache = FeatureCache(cohort, design.cache)
        self._poolings = [arm.recipe.aggregator for arm in design.arms if arm.recipe.is_pooled]
        self.out = design.options.out.resolve()
        name = f"cohorts/{digest([self._cache.cohort_key, table_key(cohort.items[['path']])])}.csv"
        path = self._store(name, lambda path: save_indexed(cohort, path))
        self._cohort = StoredCohort(path, cohort.kind, cohort.task)

    def runs(self, fold: Fold, seed: int) -> list[Run]:
        """Each arm's run. ERM is the quickest, so it goes last and no worker ends with a long run."""
        fold_file = self._store(f"folds/{fold.key}.npz", lambda path: fold.save(path.parent))
        sources = self._describe_sources(fold)
        return [self._run(arm, fold, seed, fold_file, sources) for arm in reversed(self._design.arms)]

    def _store(self, name: str, save: Callable[[Path], object]) -> Path:
        if not matches_checksum(self._inputs.path / name):
            with lock_of(self._inputs), self._inputs.staged() as stage:
                save(stage / name)
        return self._inputs.path / name

    def _describe_sources(self, fold: Fold) -> dict[str, Any]:
        """The fields of a model's card that are the same for every arm."""
        design, cohort, is_training = self._design, self._design.cohort, fold.splits == TRAIN
        sources = cohort.items[fold.is_source]
        target, mpps = design.target_of(sources), sources["mpp"].dropna()
        most = most_patches(sources, cohort.task, design.tiling, design.options.patches_per_cell)
        return {
            "classes": target.output_names,
            "target": target.spec,
            "predicts": ", ".join(cohort.titles.get(role, role) for role in target.columns),
            "sites": sorted(cohort.items["site"][is_training].unique()),
            "domains": sorted(set(fold.domains[is_training])),
            "labels": design.labels,
            "encoder": design.encoder,
            "feature_titles": list(cohort.feature_titles),
            "mpp": float(np.median(mpps)) if len(mpps) else None,
            "tiling": design.tiling.options | {"max_patches": most} if cohort.kind == "slides" else None,
            "synthetic": cohort.synthetic,
        }

    def _run(self, arm: Arm, fold: Fold, seed: int, fold_file: Path, sources: dict[str, Any]) -> Run:
        design, recipe = self._design, arm.recipe
        weights = self._once(["weights", recipe.backbone, recipe.weights], self._weights, recipe)
        geometry = self._once(["geometry", recipe.backbone, fold.key], self._geometry, recipe, fold)
        network = [recipe.backbone, recipe.weights, recipe.tune, geometry]
        width = self._once(["width", network], self._width, recipe, geometry, weights)
        card = ModelCard(
            **sources,
            algorithm=recipe.algorithm,
            aggregator=recipe.aggregator,
            transforms=recipe.augment + recipe.transforms,
            train=recipe.train,
            seed=seed,
            precision=self._precision(recipe),
            backbone=recipe.backbone,
            geometry=geometry,
            feature_width=None if recipe.inputs == "pixels" else width,
            tune=recipe.tune,
        )
        trials = arm.trials(design.options.search, seed)
        code = self._once(["code", arm.name], lambda: [source_key(each) for each in plugins_of(recipe)])
        # Weights count by their content, wherever their file lies.
        recipes = [asdict(trial) | {"weights": weights and weights.stem} for trial in trials]
        software = [RUN_FORMAT, dgpath.__version__, design.device, code]
        key = digest([software, self._cache.cohort_key, fold.key, asdict(card), recipes, str(design.rule)])
        place = self.out / "runs" / safe_name(arm.name) / safe_name(fold.name or "all-sites")
        is_shared = card.is_frozen or card.is_partly_tuned
        return Run(
            card=card,
            trials=trials,
            weights=weights,
            rule=design.rule,
            checkpoint_seconds=design.options.checkpoint_seconds,
            folder=place / f"seed{seed}-{key}",
            arm=arm.name,
            fold=fold.name,
            holdouts=sorted(design.cohort.items["site"][fold.is_held_out].unique()),
            device=design.device,
            inputs=self._run_inputs(recipe, card, weights, fold_file),
            backbone_file=self.out / "backbones" / weights.name if weights and is_shared else None,
        )

    def _run_inputs(
        self, recipe: Recipe, card: ModelCard, weights: Path | None, fold_file: Path
    ) -> RunInputs:
        patch_size = card.geometry.patch_size if card.geometry else None
        inputs = RunInputs(self._cohort, fold_file, patch_size, card.feature_width)
        if card.is_frozen and card.backbone and card.geometry:
            crop, size = card.geometry.crop, card.geometry.input_size
            encoding = Encoding(card.backbone, weights, crop, size, self._design.device, card.precision)
            inputs = self._cache.frozen(inputs, encoding, card.transforms, card.train["views"], card.sites)
        if not recipe.is_pooled:
            return inputs
        return self._cache.pooled(inputs, card.aggregator, self._poolings)

    def _once(self, name: object, make: Callable[..., Any], *arguments: Any) -> Any:
        if (key := digest(name)) not in self._known:
            self._known[key] = make(*arguments)
        return self._known[key]

    def _weights(self, recipe: Recipe) -> Path | None:
        if recipe.backbone is None or recipe.weights is None:
            return None
        return cache_weights(from_spec("backbone", recipe.backbone), recipe.weights, self._design.cache)

    def _geometry(self, recipe: Recipe, fold: Fold) -> Geometry | None:
        design, size = self._design, self._design.tiling.size
        if recipe.backbone is None:
            return None
        if design.cohort.kind == "patches":
            size = common_size(design.cohort.items["path"][fold.is_source].to_numpy(object))
        return make_geometry(size, design.options, from_spec("backbone", recipe.backbone))

    def _width(self, recipe: Recipe, geometry: Geometry | None, weights: Path | None) -> int:
        """Building the backbone here also refuses weights or tuning that do not fit, before any training."""
        if recipe.backbone is None or geometry is None:
            return FeatureFiles(self._design.cohort.items["path"].to_numpy(object)[:1]).width
        backbone = from_spec("backbone", recipe.backbone)
        module = build_backbone(backbone, geometry.input_size, weights)
        return measure_width(apply_tune(backbone, module, str(recipe.tune)), geometry.input_size)

    def _precision(self, recipe: Recipe) -> str:
        """What ``auto`` comes to. On a cluster each run settles it, but shared features must not mix."""
        options = self._design.options
        if options.precision != "auto":
            return options.precision
        if options.executor == "slurm":
            return "auto" if recipe.inputs == "pixels" else "fp32"
        return fastest_precision(self._design.device)
