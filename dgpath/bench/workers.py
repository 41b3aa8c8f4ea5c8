"""Hand what a plan has left to do to its workers."""

import shutil
from collections.abc import Callable
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from dgpath.bench.features import cache_features
from dgpath.bench.jobs import FeatureJob, Run
from dgpath.bench.machine import executor_for
from dgpath.bench.plan import Plan
from dgpath.bench.progress import map_with_progress
from dgpath.bench.run import execute_run, rehearse_adapting, shared_backbone
from dgpath.console import warn
from dgpath.executors.base import Outcome
from dgpath.training.model_files import SUMMARY_FILE

_ERROR_FILE = "error.txt"
_MOST_RUNS_LOGGED = 20


class Workers:
    """``failures`` are the runs that failed. The others go on whatever happens to one."""

    def __init__(self, plan: Plan, console: Console) -> None:
        self._plan, self._console = plan, console
        self.failures: list[dict[str, Any]] = []

    def train(self, waiting: list[Run]) -> list[Run]:
        """Train the ``waiting`` runs, and return all the plan's finished ones."""
        plan, broken_features, failed = self._plan, {}, set()

        def after_features(job: FeatureJob, outcome: Outcome) -> None:
            if outcome.error:
                broken_features[job.path] = outcome

        def after_run(run: Run, outcome: Outcome) -> None:
            if outcome.error:
                failed.add(run.folder)
                self._fail(run, outcome)
                return
            (run.folder / _ERROR_FILE).unlink(missing_ok=True)
            # A log file shows no bar until the end.
            if not self._console.is_terminal and (not run.pooled or len(waiting) <= _MOST_RUNS_LOGGED):
                self._console.print(f"Finished {run.title}", soft_wrap=True)

        features = {job.path.stem: job for job in plan.grid.missing_features(waiting)}
        self._map("Features", cache_features, features, after_features)
        runs = {}
        for run in waiting:
            needs = (path for views in run.features.values() for path in views)
            if broken := next((broken_features[path] for path in needs if path in broken_features), None):
                after_run(run, broken)
            else:
                runs[run.name] = run
        self._map("Runs", execute_run, runs, after_run)
        finished = [run for run in plan.runs if run.folder not in failed]
        for run in finished:
            # A command that was killed just as the run ended has left its checkpoint.
            shutil.rmtree(run.folder / "work", ignore_errors=True)
        for run in {
            run.weights: run for run in finished if run.card.is_frozen or run.card.is_partly_tuned
        }.values():
            shared_backbone(run)  # It may have been damaged since.
        return finished

    def rehearse(self, finished: list[Run]) -> pd.DataFrame | None:
        """The table behind ``--local-labels``."""
        study, tables = self._plan.study, {}
        counts = sorted(set(study.request.options.local_labels))
        scored = [run for run in finished if run.holdouts and counts]
        runs = [run for run in scored if (run.folder / SUMMARY_FILE).exists()]
        if len(runs) < len(scored):
            warn(
                self._console,
                f"--local-labels leaves out {len(scored) - len(runs)} runs of dgpath 0.1, whose models "
                "have no summary of their sources. Train them again, in another --out.",
            )

        def after(job: tuple[Run, ...], outcome: Outcome) -> None:
            if outcome.error:
                self._fail(job[0], outcome)
            else:
                tables[job[0].name] = outcome.value

        features = {job.path.stem: job for job in self._plan.grid.missing_features(runs)}
        self._map("Features", cache_features, features, lambda *_: None)
        self._map(
            "Adapting", rehearse_adapting, {run.name: (run, study.adapters, counts) for run in runs}, after
        )
        return pd.concat([tables[name] for name in sorted(tables)], ignore_index=True) if tables else None

    def _fail(self, run: Run, outcome: Outcome) -> None:
        log = run.folder / _ERROR_FILE
        self.failures.append(
            {"algo": run.arm, "seed": run.seed, "holdout": run.fold or None, "error": outcome.error}
        )
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(outcome.traceback or str(outcome.error), encoding="utf-8")
        message = Text.assemble(("Failed: ", "red"), f"{run.title}: {outcome.error} (see {log})")
        self._console.print(message, soft_wrap=True)

    def _map(
        self, title: str, function: Callable[[Any], Any], jobs: dict[str, Any], after: Callable[..., None]
    ) -> None:
        if jobs:
            grid, shared = self._plan.grid, self._plan.grid.shared
            executor = executor_for(
                self._plan.study.request, shared.out, min(len(jobs), grid.workers), shared.threads
            )
            map_with_progress(
                executor,
                function,
                jobs,
                title=title,
                folder=shared.progress_folder,
                console=self._console,
                on_outcome=after,
            )
