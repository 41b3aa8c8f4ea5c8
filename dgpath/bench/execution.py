"""Run what a plan has left to do."""

from typing import Any

from rich.console import Console
from rich.text import Text

from dgpath.bench.frozen import cache_features
from dgpath.bench.jobs import FeatureJob, RunJob
from dgpath.bench.plan import Plan
from dgpath.bench.progress import map_with_progress
from dgpath.bench.resources import executor_for, worker_count
from dgpath.bench.run import execute_run, progress_name
from dgpath.executors.base import Executor, Outcome

_ERROR_FILE = "error.txt"


def execute(plan: Plan, console: Console) -> list[dict[str, Any]]:
    """Returns the runs that failed. The others go on whatever happens to one."""
    plan.cohort.save(plan.shared.cohort_file)
    broken_features: dict[Any, Outcome] = {}
    failures = []

    def after_features(job: FeatureJob, outcome: Outcome) -> None:
        if outcome.error:
            broken_features[job.path] = outcome

    def after_run(run: RunJob, outcome: Outcome) -> None:
        log = run.folder / _ERROR_FILE
        if outcome.error is None:
            log.unlink(missing_ok=True)
            if not console.is_terminal:  # A log file shows no bar until the end.
                console.print(f"Finished {run.title}", soft_wrap=True)
            return
        failures.append({"algo": run.arm, "seed": run.seed, "holdout": run.holdout, "error": outcome.error})
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(outcome.traceback or outcome.error, encoding="utf-8")
        console.print(
            Text.assemble(("Failed: ", "red"), f"{run.title}: {outcome.error} (see {log})"), soft_wrap=True
        )

    shared = {"folder": plan.shared.progress_folder, "console": console}
    if features := {job.path.stem: job for job in plan.missing_features()}:
        executor = _executor(plan, len(features))
        map_with_progress(
            executor, cache_features, features, title="Features", on_outcome=after_features, **shared
        )  # type: ignore[arg-type]
    runs = {}
    for run in (run for run in plan.runs if not run.is_done):
        needs = (path for views in run.features.values() for path in views)
        if broken := next((broken_features[path] for path in needs if path in broken_features), None):
            after_run(run, broken)
        else:
            runs[progress_name(run)] = run
    if runs:
        map_with_progress(
            _executor(plan, len(runs)), execute_run, runs, title="Runs", on_outcome=after_run, **shared
        )  # type: ignore[arg-type]
    return failures


def _executor(plan: Plan, jobs: int) -> Executor:
    workers = min(jobs, worker_count(plan.setup, len(plan.runs)))
    return executor_for(plan.setup, plan.out, workers, plan.shared.threads)
