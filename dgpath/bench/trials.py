"""Train a run's trials and choose among them. Nothing here is given the held-out site."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch

from dgpath.bench.jobs import RunJob
from dgpath.bench.sites import OpenSites, by_slide
from dgpath.data.splits import TRAIN, VALIDATION
from dgpath.executors.stopping import stop_points
from dgpath.files import write_json
from dgpath.training.checkpoint import Checkpoint
from dgpath.training.loop import fit
from dgpath.training.model import WEIGHTS_FILE, Model, load_state
from dgpath.training.source_data import SourceData

Record = dict[str, Any]


class Trials:
    """Each training leaves a record in ``work``, so that a rerun goes on from the first without one.

    ``sources.items`` has each item's ``side``.
    """

    def __init__(
        self,
        job: RunJob,
        sources: OpenSites,
        patches_to_fit: Callable[[], np.ndarray],
        work: Path,
        report: Callable[[float], None],
    ) -> None:
        self._job, self._sources, self._patches_to_fit = job, sources, patches_to_fit
        self._work, self._report = work, report
        self._is_nested = job.select == "leave-one-site-out"
        self._total = len(job.trials) * len(job.card.sites) + 1 if self._is_nested else len(job.trials)
        self._started = 0

    def best(self) -> tuple[Model, Record]:
        """The chosen model, and how it was trained and chosen."""
        if self._is_nested:
            scores = [self._leave_one_site_out(trial) for trial in range(len(self._job.trials))]
            trial = _winner(scores)
            model, record = self._train(trial, "chosen", stop=scores[trial]["selected_step"])
        elif len(self._job.trials) == 1:
            trial, (model, record) = 0, self._train(0, "chosen")
            scores = [record]
        else:
            scores = []
            for trial in range(len(self._job.trials)):
                scores.append(self._recorded(trial, keep_model=True))
                self._drop_models(keep=_choose(scores), among=trial + 1)
            trial = _winner(scores)
            model, record = self.new_model(trial), scores[trial]
            load_state(model, safetensors.torch.load_file(self._work / f"trial{trial}" / WEIGHTS_FILE))
        tried = [
            {"validation": score.get("validation"), "error": score.get("error"), **vars(recipe)}
            for score, recipe in zip(scores, self._job.trials, strict=True)
        ]
        return model.eval(), record | {"trial": trial, "trials": tried if len(tried) > 1 else []}

    def new_model(self, trial: int, sites: list[str] | None = None) -> Model:
        job, recipe, runtime = self._job, self._job.trials[trial], self._job.shared.runtime
        changes = {
            "algorithm": recipe.algorithm,
            "transforms": recipe.augment + recipe.transforms,
            "train": recipe.train,
        }
        card = replace(job.card, sites=sites or job.card.sites, precision=runtime.precision, **changes)  # type: ignore[arg-type]
        model = Model(card, runtime, job.shared.weights)
        if model.pixels and model.pixels.needs_fit:
            runtime.reseed("fit transforms")
            model.pixels.fit(runtime.upload(runtime.stage(self._patches_to_fit())))
        return model

    def _leave_one_site_out(self, trial: int) -> Record:
        """The trial's best step and score, on average over the source sites, each left out in turn."""
        records = [self._recorded(trial, left_out=site) for site in self._job.card.sites]
        if failed := next((record for record in records if "error" in record), None):
            return failed
        has_steps = records[0]["history"] and not self._job.trials[trial].train["swad"]
        points = [
            point
            for record in records
            for point in (record["history"] if has_steps else [record | {"step": 0}])
        ]
        means = pd.DataFrame(points).groupby("step")[["validation", "validation_loss"]].mean()
        step = means.sort_values(
            ["validation", "validation_loss"], ascending=[False, True], kind="stable"
        ).index[0]
        return means.loc[step].to_dict() | {"selected_step": int(step) or None}

    def _recorded(self, trial: int, *, left_out: str | None = None, keep_model: bool = False) -> Record:
        name = f"trial{trial}" + (f"-without{self._job.card.sites.index(left_out)}" if left_out else "")
        path = self._work / f"{name}.json"
        if path.exists():
            self._started += 1
            return json.loads(path.read_text(encoding="utf-8"))
        try:
            model, record = self._train(trial, name, left_out=left_out)
            if keep_model:
                model._save(self._work / name, None)
        except FloatingPointError as error:  # A draw that diverges loses; it does not end the search.
            record = {"error": str(error)}
        write_json(path, record)
        (self._work / f"{name}.pt").unlink(missing_ok=True)
        return record

    def _drop_models(self, keep: int, among: int) -> None:
        for trial in set(range(among)) - {keep}:
            shutil.rmtree(self._work / f"trial{trial}", ignore_errors=True)

    def _train(
        self, trial: int, name: str, *, left_out: str | None = None, stop: int | None = None
    ) -> tuple[Model, Record]:
        job, items = self._job, self._sources.items
        sites = [site for site in job.card.sites if site != left_out]
        model = self.new_model(trial, sites)
        trains, validates = (
            (items["side"] == TRAIN) & (items["site"] != left_out),
            items["side"] == VALIDATION,
        )
        if left_out:
            validates = (items["site"] == left_out) & items["side"].isin([TRAIN, VALIDATION])
        all_sites = [*sites, *sorted(set(items["site"].unique()) - set(sites))]
        training, validation = (
            self._sources.units(
                by_slide(items[rows]) if model._bag_size else items[rows], model.classes, all_sites
            )
            for rows in (trains, validates)
        )
        before, self._started = self._started, self._started + 1
        data = SourceData(
            model, training, validation, lambda share: self._report((before + share) / self._total)
        )
        with stop_points() as stop_if_asked:
            checkpoint = Checkpoint(self._work / f"{name}.pt", job.checkpoint_seconds, stop_if_asked)
            result = fit(
                model, data, keep_best=job.select == "source-validation", stop=stop, checkpoint=checkpoint
            )
        score, loss = result.validation or (None, None)
        record = {"history": result.history, "selected_step": result.selected_step}
        return model, record | {
            "validation": score,
            "validation_loss": loss,
            "seconds_waiting": data._seconds_waited,
        }


def _choose(scores: list[Record]) -> int:
    """The best trial so far; the earliest among equals."""
    ranks = [
        (-1, 0) if "error" in score else (score["validation"], -score["validation_loss"]) for score in scores
    ]
    return ranks.index(max(ranks))


def _winner(scores: list[Record]) -> int:
    trial = _choose(scores)
    if "error" in scores[trial]:
        raise FloatingPointError(f"in every trial {scores[trial]['error']}")
    return trial
