"""`bench --dry-run`: the real plan, with one small real run of each arm timed and scaled up."""

import shutil
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from dgpath.bench.features import cache_features
from dgpath.bench.grid import Grid
from dgpath.bench.jobs import Run
from dgpath.bench.overview import describe_plan, describe_study
from dgpath.bench.plan import Plan, load_study, make_plan
from dgpath.bench.request import Request
from dgpath.bench.run import train_and_score
from dgpath.bench.sample_tiling import SampleTiler
from dgpath.console import warn
from dgpath.data.folds import Fold
from dgpath.data.indexed import with_rows
from dgpath.data.wording import counted
from dgpath.errors import InputError
from dgpath.executors.local import available_cores
from dgpath.executors.slurm_options import SlurmOptions
from dgpath.targets import strata_of

_STEPS = 6
_PATCHES_PER_CELL = 8
# A checkpoint has the weights, Adam's two moments and the best weights so far.
_CHECKPOINT_COPIES = 4


@dataclass
class Stage:
    """The ``seconds`` of some ``jobs`` one after another, and the ``bytes`` that they leave in ``folder``."""

    folder: Path
    jobs: int = 0
    seconds: float = 0.0
    bytes: float = 0.0

    def add(self, seconds: float, size: float) -> None:
        self.jobs, self.seconds, self.bytes = self.jobs + 1, self.seconds + seconds, self.bytes + size


@dataclass(frozen=True)
class Costs:
    """Seconds for a run's ``training``, to ``score`` a sample and to ``encode`` a patch; and bytes."""

    training: float
    score: float
    encode: float
    model_bytes: int
    bytes_per_sample: float


def dry_run(request: Request, console: Console) -> None:
    study = load_study(request)
    options, store = study.request.options, study.request.options.store or study.cache / "patches"
    describe_study(console, study)
    with TemporaryDirectory(prefix=".dry-run-", dir=study.cache) as scratch:
        tiler = SampleTiler(store, Path(scratch), options.workers)
        with console.status("Reading the cohort"):
            plan = make_plan(study, tiler, options.out.resolve(), inputs=Path(scratch))
        plan.grid.save_inputs()
        waiting = describe_plan(console, plan, len(study.warnings))
        with console.status("Timing a few steps of each arm"):
            stages, seconds = estimate(plan, waiting, Path(scratch), console)
    _print_runs(console, plan, waiting, seconds)
    if waiting:
        _print_stages(
            console, plan, {"Tiling": Stage(store, tiler.untiled, tiler.seconds, tiler.bytes)} | stages
        )
    else:
        console.print("Every run is finished. The command would only gather the results.")
    if tiler.untiled:
        console.print(
            f"Not tiled yet: {counted(tiler.untiled, 'slide')}. Their patches are estimated from "
            f"{tiler.sampled}, and finished runs cannot be recognised until they are tiled.",
            soft_wrap=True,
        )
    console.print(f"Dry run: nothing was written to {options.out}.", soft_wrap=True)


def estimate(
    plan: Plan, waiting: list[Run], scratch: Path, console: Console
) -> tuple[dict[str, Stage], dict[Path, float]]:
    """The stages, and each run's seconds. An arm that fails is left out, with a warning."""
    items, seconds = plan.study.cohort.items, {}
    stages = {"Frozen features": Stage(plan.study.cache)}
    stages |= {name: Stage(plan.grid.shared.out) for name in ("Training", "Scoring", "Checkpoints")}
    missing, checkpoints = {job.path: job for job in plan.grid.missing_features(waiting)}, []
    for arm in dict.fromkeys(run.arm for run in waiting):
        runs = [run for run in waiting if run.arm == arm]
        try:
            costs = _measure(plan, runs[0], scratch)
        except InputError:
            raise
        except Exception as error:  # A study would report it too, and go on with the other arms.
            warn(
                console, f"{arm} failed in its first steps, and is left out: {type(error).__name__}: {error}"
            )
            continue
        for run in runs:
            for path in {path for views in run.features.values() for path in views} & missing.keys():
                count = items["count"][items["site"] == missing.pop(path).site].sum()
                stages["Frozen features"].add(count * costs.encode, count * 4 * (run.card.feature_width or 0))
            scored = _scored_samples(run)
            stages["Training"].add(costs.training, costs.model_bytes * (1 if run.holdouts else 2))
            stages["Scoring"].add(scored * costs.score, scored * costs.bytes_per_sample)
            seconds[run.folder] = costs.training + scored * costs.score
            checkpoints.append(
                costs.model_bytes * _CHECKPOINT_COPIES * (costs.training > run.checkpoint_seconds)
            )
    stages["Checkpoints"].bytes = sum(sorted(checkpoints)[-_workers(plan, "Training") :])
    return stages, seconds


def _measure(plan: Plan, whole: Run, scratch: Path) -> Costs:
    run, grid = _miniature(plan, whole, scratch)
    jobs, began = grid.missing_features([run]), perf_counter()
    for job in jobs:
        cache_features(job)
    items = run.shared.cohort.items
    encoded = sum(items["count"][items["site"] == job.site].sum() for job in jobs)
    encode, ticks = (perf_counter() - began) / max(encoded, 1), []
    run.folder.mkdir(parents=True)
    with run.shared.runtime(run.card.precision).applied():
        record = train_and_score(run, run.folder / "work", lambda _: ticks.append(perf_counter()))

    train, trials = whole.card.train, len(whole.trials) / len(run.trials)
    score = record["seconds_scoring"] / max(_scored_samples(run), 1)
    step = float(np.median(np.diff(ticks))) if len(ticks) > 2 else 0.0
    trainings = len(ticks) / run.card.train["steps"]
    validated = min(train["validation_samples"], _samples(whole, "validation")) * min(
        train["evaluations"], train["steps"]
    )
    more = trainings * (step * (train["steps"] - run.card.train["steps"]) + validated * score)
    sizes = {path.name: path.stat().st_size for path in run.folder.glob("*.*")}
    tables = (
        2 * sum(size for name, size in sizes.items() if name.endswith(".csv")) / max(_scored_samples(run), 1)
    )
    model_bytes = sum(size for name, size in sizes.items() if not name.endswith(".csv"))
    return Costs(
        trials * (record["seconds"] - record["seconds_scoring"] + more), score, encode, model_bytes, tables
    )


def _miniature(plan: Plan, run: Run, scratch: Path) -> tuple[Run, Grid]:
    """``run`` with a few steps and two trials at most, and of pixels a few for each site, class and side."""
    study, fold = plan.study, Fold.load(run.fold_file)
    items = study.cohort.items
    if run.card.geometry:
        cells = items.groupby(
            ["site", strata_of(items, study.cohort.task), np.asarray(fold.sides)], sort=False
        )
        items = items[cells["count"].cumsum() - items["count"] < _PATCHES_PER_CELL]
        items = items.assign(count=items["count"].clip(upper=_PATCHES_PER_CELL))
    fold = replace(fold, sides=fold.sides[items.index], domains=fold.domains[items.index])
    arm = next(arm for arm in study.arms if arm.name == run.arm)
    few = {"steps": min(_STEPS, run.card.train["steps"]), "evaluations": 1}
    arm = replace(arm, recipe=replace(arm.recipe, train=arm.recipe.train | few))
    # A cluster's nodes may have the GPU that this machine lacks.
    here = {
        "executor": "local",
        "device": _timing_device(plan),
        "workers": plan.grid.workers,
        "defaults": "current",
    }
    request = study.request.overruled(here | {"search": min(len(run.trials), 2)})
    grid = Grid(request, with_rows(study.cohort, items), study.labels, [arm], scratch, study.cache, 1)
    grid.features_folder = scratch / "features"
    # A later seed, since the first also embeds a fixed number of samples.
    small = grid.run(arm, fold, 1)
    grid.save_inputs()
    return small, grid


def _samples(run: Run, *sides: str) -> int:
    rows = run.shared.cohort.items[Fold.load(run.fold_file).sides.isin(sides)]
    return rows["slide"].nunique() if run.pooled else rows["count"].sum()


def _scored_samples(run: Run) -> int:
    return _samples(run, "holdout", "test") if run.holdouts else 0


def _timing_device(plan: Plan) -> str:
    return plan.grid.shared.device if torch.cuda.is_available() else "cpu"


def _workers(plan: Plan, stage: str) -> int:
    request = plan.study.request
    if request.options.executor == "slurm":
        return request.options.workers or request.settings().build(SlurmOptions).parallel
    return (request.options.workers or available_cores()) if stage == "Tiling" else plan.grid.workers


def _print_runs(console: Console, plan: Plan, waiting: list[Run], seconds: dict[Path, float]) -> None:
    table = _table("Arm", "Held out", "Seeds to run", "Finished", "Each", text_columns=4)
    left = {run.folder for run in waiting}
    for arm in plan.study.arms:
        for fold in dict.fromkeys(run.fold for run in plan.runs):
            runs = [run for run in plan.runs if (run.arm, run.fold) == (arm.name, fold)]
            seeds = [
                ", ".join(str(run.seed) for run in runs if (run.folder in left) == to_run)
                for to_run in (True, False)
            ]
            longest = max(seconds.get(run.folder, 0) for run in runs)
            cells = (arm.name, fold or "none (final model)", *seeds, _duration(longest))
            table.add_row(*(Text(cell or "–") for cell in cells))
    console.print("", table, "", sep="\n")


def _print_stages(console: Console, plan: Plan, stages: dict[str, Stage]) -> None:
    stages = {name: stage for name, stage in stages.items() if stage.seconds or stage.bytes}
    waits = {
        name: stage.seconds / max(min(_workers(plan, name), stage.jobs), 1) for name, stage in stages.items()
    }
    table = _table("Estimate", "Time", "Disk", text_columns=1)
    titles = {"Training": "Training (models)", "Checkpoints": "Checkpoints (until a run ends)"}
    for name, stage in stages.items():
        table.add_row(titles.get(name, name), _duration(waits[name]) or "–", decimal(round(stage.bytes)))
    size = round(sum(stage.bytes for stage in stages.values()))
    table.add_section()
    table.add_row("Total", _duration(sum(waits.values())) or "–", decimal(size), style="bold")
    console.print(table, "", sep="\n")
    place = "this machine's GPU" if _timing_device(plan) == "cuda" else "this machine's CPU"
    runs = counted(_workers(plan, "Training"), "run")
    on_cluster = plan.study.request.options.executor == "slurm"
    console.print(
        f"A rough guide, from a few steps of each arm on {place}, for {runs} at a time. It leaves out "
        f"the report{', the queue and how fast the cluster is' * on_cluster}.",
        soft_wrap=True,
    )
    _warn_of_space(console, list(stages.values()))


def _warn_of_space(console: Console, stages: list[Stage]) -> None:
    by_disk = defaultdict(list)
    for stage in stages:
        nearest = next(path for path in (stage.folder, *stage.folder.resolve().parents) if path.exists())
        by_disk[nearest.stat().st_dev].append((nearest, stage.bytes))
    for needs in by_disk.values():
        needed, free = round(sum(size for _, size in needs)), shutil.disk_usage(needs[0][0]).free
        if needed > free:
            warn(
                console,
                f"The disk of {needs[0][0]} has {decimal(free)} free, and the study needs "
                f"{decimal(needed)} there. Make room, or choose another --out or --cache.",
            )


def _table(*header: str, text_columns: int) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < text_columns else "right", overflow="fold")
    return table


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * size:
            return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"
    return "< 2 s" if seconds else ""
