"""`bench --dry-run`: a study's runs, and the time and disk that the unfinished ones need."""

import shutil
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from dgpath.bench.config import Request
from dgpath.bench.jobs import RunJob
from dgpath.bench.overview import describe_plan, describe_setup
from dgpath.bench.plan import Plan, make_plan
from dgpath.bench.prepared import prepare
from dgpath.bench.rehearsal import Costs, measure
from dgpath.bench.resources import worker_count
from dgpath.bench.sample_tiling import SampleTiler
from dgpath.bench.setup import Setup, set_up
from dgpath.bench.unused import unused_settings
from dgpath.console import warn
from dgpath.data.inspection import inspect_cohort
from dgpath.data.wording import counted
from dgpath.errors import InputError
from dgpath.executors.local import available_cores
from dgpath.executors.slurm_options import SlurmOptions

_EMBEDDED = 800  # Samples whose features a run of the first seed keeps, in float16.
_ROW_BYTES, _PROBABILITY_BYTES = 80, 11


@dataclass
class Stage:
    """The ``seconds`` of some ``jobs`` one after another, and the ``bytes`` that they leave in ``folder``."""

    folder: Path
    jobs: int = 0
    seconds: float = 0.0
    bytes: float = 0.0


@dataclass
class Estimate:
    stages: dict[str, Stage]
    run_seconds: dict[Path, float] = field(default_factory=dict)


def rehearse(request: Request, console: Console) -> None:
    setup = set_up(request)
    options = setup.options
    describe_setup(console, setup)
    for message in (*unused_settings(request, setup), *inspect_cohort(setup.cohort).warnings):
        warn(console, message)
    store = options.store or setup.cache / "patches"
    with TemporaryDirectory(prefix=".dry-run-", dir=setup.cache) as scratch:
        tiler = SampleTiler(store, Path(scratch), options.workers)
        with console.status("Reading the cohort"):
            cohort, warnings = prepare(
                setup.cohort, setup.tiling, tiler, per_cell=options.patches_per_cell, strict=options.strict
            )
        plan = make_plan(setup, cohort, options.out.resolve())
        for message in (*warnings, *plan.warnings):
            warn(console, message)
        describe_plan(console, plan)
        with console.status("Timing a few steps of each arm"):
            estimate = estimate_costs(plan, Path(scratch), console)
    estimate.stages = {"Tiling": Stage(store, tiler.untiled, tiler.seconds, tiler.bytes)} | estimate.stages
    _print_runs(console, plan, estimate)
    _print_stages(console, plan, estimate)
    if tiler.untiled:
        console.print(
            f"Not tiled yet: {counted(tiler.untiled, 'slide')}. Their patches are estimated from "
            f"{tiler.sampled}, and finished runs cannot be recognised until they are tiled.",
            soft_wrap=True,
        )
    console.print(f"Dry run: nothing was written to {options.out}.", soft_wrap=True)


def estimate_costs(plan: Plan, scratch: Path, console: Console) -> Estimate:
    """Each arm is timed on its first unfinished run. One that fails is left out, with a warning."""
    stages = {"Frozen features": Stage(plan.setup.cache)}
    stages |= {name: Stage(plan.out) for name in ("Training", "Scoring", "Checkpoints")}
    estimate, samples = Estimate(stages), plan.cohort.items.groupby("site")["count"].sum().to_dict()
    scored = plan.cohort.items.groupby("site")["slide"].nunique().to_dict()
    rows = scored if plan.setup.labels == "slide" else samples
    missing = {job.path: job for job in plan.missing_features()}
    unfinished = defaultdict(list)
    for run in plan.runs:
        if not run.is_done:
            unfinished[run.arm].append(run)
    checkpoints = []
    for arm, runs in unfinished.items():
        paths = {path for run in runs for views in run.features.values() for path in views} & missing.keys()
        here = replace(runs[0], shared=replace(plan.shared, device=_timing_device(plan.setup)))
        try:
            costs = measure(here, plan.cohort, scratch, encodes=bool(paths))
        except InputError:
            raise
        except Exception as error:  # A study would report it too, and go on with the other arms.
            warn(
                console, f"{arm} failed in its first steps, and is left out: {type(error).__name__}: {error}"
            )
            continue
        for path in paths:
            count = samples[missing.pop(path).site]
            _add(stages["Frozen features"], count * costs.encode, count * 4 * (here.card.feature_width or 0))
        for run in runs:
            training, scoring = _training(run, costs), _scoring(run, costs, samples, rows)
            _add(stages["Training"], *training)
            _add(stages["Scoring"], *scoring)
            estimate.run_seconds[run.folder] = training[0] + scoring[0]
            checkpoints.append(costs.checkpoint_bytes)
    stages["Checkpoints"].bytes = sum(sorted(checkpoints)[-_workers(plan, "Training") :])
    return estimate


def _add(stage: Stage, seconds: float, size: float) -> None:
    stage.jobs += 1
    stage.seconds += seconds
    stage.bytes += size


def _training(run: RunJob, costs: Costs) -> tuple[float, float]:
    trials = len(run.trials)
    trainings = trials * len(run.card.sites) + 1 if run.select == "leave-one-site-out" else trials
    if run.holdout:
        return trainings * costs.training, costs.model_bytes
    # A final model has a frozen backbone of its own, and is copied to final/.
    backbone = run.shared.weights.stat().st_size if run.card.is_frozen and run.shared.weights else 0
    return trainings * costs.training, 2 * (costs.model_bytes + backbone)


def _scoring(run: RunJob, costs: Costs, samples: dict[str, int], rows: dict[str, int]) -> tuple[float, float]:
    if run.holdout is None:
        return 0, 0

    def scored(counts: dict[str, int]) -> float:
        return sum(count * (1 if site == run.holdout else run.shares[1]) for site, count in counts.items())

    embedded = min(_EMBEDDED, scored(samples)) * (run.seed == 0)
    # Each row is in the run's own table and in the study's.
    tables = 2 * scored(rows) * (_ROW_BYTES + _PROBABILITY_BYTES * len(run.card.classes))
    return (scored(samples) + embedded) * costs.score, tables + embedded * 2 * costs.feature_width


def _timing_device(setup: Setup) -> str:
    """A cluster's nodes may have the GPU that this machine lacks."""
    return setup.device if torch.cuda.is_available() else "cpu"


def _workers(plan: Plan, stage: str) -> int:
    options = plan.setup.options
    if options.executor == "slurm":
        return options.workers or plan.setup.settings.build(SlurmOptions).parallel
    if stage == "Tiling":
        return options.workers or available_cores()
    return worker_count(plan.setup, len(plan.runs))


def _print_runs(console: Console, plan: Plan, estimate: Estimate) -> None:
    table = _table("Arm", "Held-out site", "Seeds to run", "Finished", "Each", text_columns=4)
    cells = defaultdict(list)
    for run in plan.runs:
        cells[run.arm, run.holdout].append(run)
    for arm in plan.setup.arms:
        for holdout in [*plan.holdouts, *[None] * plan.setup.options.final]:
            runs = cells[arm.name, holdout]
            seeds = [
                ", ".join(str(run.seed) for run in runs if run.is_done == done) for done in (False, True)
            ]
            seconds = max((estimate.run_seconds.get(run.folder, 0) for run in runs), default=0)
            cells_shown = (arm.name, holdout or "none (final model)", *seeds, _duration(seconds))
            table.add_row(*(Text(cell or "–") for cell in cells_shown))
    console.print("", table, "", sep="\n")


def _print_stages(console: Console, plan: Plan, estimate: Estimate) -> None:
    if all(run.is_done for run in plan.runs):
        console.print("Every run is finished. The command would only gather the results.")
        return
    stages = {name: stage for name, stage in estimate.stages.items() if stage.seconds or stage.bytes}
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
    place = "this machine's GPU" if _timing_device(plan.setup) == "cuda" else "this machine's CPU"
    runs = counted(_workers(plan, "Training"), "run")
    on_cluster = plan.setup.options.executor == "slurm"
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
