"""Run what a plan has left to do."""

import shutil
from collections.abc import Callable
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

    def run_all(
        title: str, function: Callable[[Any], None], jobs: dict[str, Any], after: Callable[..., None]
    ) -> None:
        if jobs:
            executor, folder = _executor(plan, len(jobs)), plan.shared.progress_folder
            map_with_progress(
                executor, function, jobs, title=title, folder=folder, console=console, on_outcome=after
            )

    features = {job.path.stem: job for job in plan.missing_features()}
    run_all("Features", cache_features, features, after_features)
    runs = {}
    for run in plan.runs:
        needs = (path for views in run.features.values() for path in views)
        if run.is_done:
            # A command that was killed just as the run ended has left its checkpoint.
            shutil.rmtree(run.folder / "work", ignore_errors=True)
        elif broken := next((broken_features[path] for path in needs if path in broken_features), None):
            after_run(run, broken)
        else:
            runs[progress_name(run)] = run
    run_all("Runs", execute_run, runs, after_run)
    return failures


def _executor(plan: Plan, jobs: int) -> Executor:
    workers = min(jobs, worker_count(plan.setup, len(plan.runs)))
    return executor_for(plan.setup, plan.out, workers, plan.shared.threads)
