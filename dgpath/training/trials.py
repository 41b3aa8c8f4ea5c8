"""Train a recipe's trials and choose among them. Nothing here is given what is held out."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from dgpath.cohort.patients import groups_of
from dgpath.cohort.readers import OpenRows
from dgpath.cohort.splits import TEST, TRAIN, VALIDATION, patient_folds
from dgpath.cohort.targets import Classification, strata_of
from dgpath.executors.stopping import stop_points
from dgpath.messages import InputError
from dgpath.runtime import Runtime
from dgpath.seeding import derive_seed
from dgpath.storage import checksums, read_versioned_json, verify, write_checked_json
from dgpath.training.algorithm import optimizers_of
from dgpath.training.calibration import calibrated
from dgpath.training.checkpoint import Checkpoint
from dgpath.training.inference import score_sample
from dgpath.training.loop import fit
from dgpath.training.model import Model
from dgpath.training.model_files import WEIGHTS_FILE
from dgpath.training.penalty import fit_probe
from dgpath.training.recipe import BALANCED, Training
from dgpath.training.source_data import OutOfFold, SourceData

Record = dict[str, Any]
_FOLDS, _CALIBRATION_FOLDS = 5, 3


class _Trained(NamedTuple):
    model: Model
    record: Record
    out_of_fold: OutOfFold | None = None


class Trials:
    """Each training leaves a record in ``work``, so that a rerun goes on from the first without one.

    ``sources`` have each row's ``split`` and ``domain``. ``training`` are those that `best` trains on. Under
    a frozen backbone, ``patches`` are those on which the transforms that made its features were fitted.
    Unless it ``scores_sources``, selection by patient folds keeps back no test patients, and trains once.
    """

    def __init__(
        self,
        job: Training,
        runtime: Runtime,
        sources: OpenRows,
        patches: OpenRows | None,
        work: Path,
        report: Callable[[float], None],
        *,
        scores_sources: bool = True,
    ) -> None:
        self._job, self._runtime, self._work, self._report = job, runtime, work, report
        self._sources, self._patches = sources, patches
        self._select, split = job.trials[0].select, sources.rows["split"]
        self._by_folds = by_folds = self._select == "patient-folds"
        self._refits = by_folds and scores_sources and bool((split == TEST).any())
        if by_folds:
            self.training = sources.take(split != TEST) if self._refits else sources
        else:
            self.training = sources.take(split == TRAIN)
        self._validation = sources.take((split == VALIDATION) & (not by_folds))
        self._inner = self._inner_splits()
        self._started = 0
        choosing = len(job.trials) * max(len(self._inner), 1) + bool(self._inner)
        self._count = choosing - 1 + job.trials[0].ensemble * (1 + self._refits)

    def best(self) -> tuple[Model, Record]:
        """The chosen model, and how it was trained and chosen."""
        trials = range(len(self._job.trials))
        if self._inner:
            scores = [self._cross_validate(trial) for trial in trials]
            trial = _winner(scores)
            chosen = self._train(
                trial, "chosen", self.training, self._validation, scores[trial]["selected_step"]
            )
        elif len(trials) == 1:
            trial, chosen = 0, self._train(0, "chosen", self.training, self._validation)
            scores = [chosen.record]
        else:
            scores = []
            for trial in trials:
                scores.append(
                    self._recorded(trial, f"trial{trial}", self.training, self._validation, keep=True)
                )
                for loser in set(range(trial + 1)) - {_choose(scores)}:
                    shutil.rmtree(self._work / f"trial{loser}", ignore_errors=True)
            trial = _winner(scores)
            chosen = self._restored(trial, scores[trial])
        tried = [
            {"validation": score.get("validation"), "error": score.get("error"), **vars(recipe)}
            for score, recipe in zip(scores, self._job.trials, strict=True)
        ]
        model = self._complete(trial, "chosen", chosen, self.training, is_kept=not self._refits)
        return model, chosen.record | {"trial": trial, "trials": tried if len(tried) > 1 else []}

    def refit(self, model: Model, record: Record) -> tuple[Model, OpenRows]:
        """The model to keep, and its training rows: all the sources' where patient folds chose it."""
        if not self._refits:
            return model, self.training
        again = self._train(
            record["trial"], "refit", self._sources, self._validation, record["selected_step"]
        )
        record.update(again.record)
        return self._complete(record["trial"], "refit", again, self._sources, is_kept=True), self._sources

    @property
    def unseen(self) -> tuple[np.ndarray, np.ndarray]:
        """After `refit`: the ids of source rows, and predictions for them that were made without them."""
        model, found = self._kept, self._find_unseen()
        logits = model.adjusted(torch.from_numpy(found.scores), torch.empty(0))
        return found.ids, model.target.decode(model.with_shares(logits).numpy())

    def new_model(self, trial: int, training: OpenRows, member: int = 0) -> Model:
        recipe, seed = self._job.trials[trial], self._job.card.seed
        card = replace(
            self._job.card,
            sites=sorted(training.rows["site"].unique()),
            domains=sorted(training.rows["domain"].unique()),
            precision=self._runtime.precision,
            algorithm=recipe.algorithm,
            transforms=recipe.augment + recipe.transforms,
            train=recipe.train,
            seed=derive_seed(seed, "member", member) if member else seed,
        )
        model = Model(card, self._runtime, self._job.weights)
        if model.pixels:
            model.pixels.fit_on(self._patches or training, self._runtime)
        return model

    def _complete(
        self, trial: int, name: str, first: _Trained, training: OpenRows, *, is_kept: bool
    ) -> Model:
        """Give a trained model the other members of its ensemble, and calibrate it."""
        stop = first.record["selected_step"] if self._inner else None
        raw = first.model.with_members(list(self._other_members(trial, name, training, stop)))

        @cache
        def find_unseen() -> OutOfFold:
            if first.out_of_fold and raw.scores_its_samples:
                return first.out_of_fold
            if len(self._validation.rows):
                return _predicted(raw, self._validation)
            # Further trainings are cheap on features. On pixels only a threshold is worth them.
            is_worth_it = is_kept and (raw.card.feature_width or self._job.rule.needed())
            pieces = self._cross_predict(trial, training, stop) if is_worth_it else ()
            nothing = OutOfFold(np.empty(0, object), np.empty(0, int), np.empty((0, raw.target.width)))
            return OutOfFold(*map(np.concatenate, zip(nothing, *pieces, strict=True)))

        if isinstance(raw.target, Classification):
            rule = self._job.rule if is_kept or len(find_unseen().ids) else BALANCED
            model = calibrated(raw, training, find_unseen(), rule)
        else:
            _, scored = score_sample(raw, training, "sources")
            model = raw.with_target(raw.target.calibrated(scored.values))
        if is_kept:
            self._kept, self._find_unseen = model, find_unseen
        return model

    def _other_members(self, trial: int, name: str, training: OpenRows, stop: int | None) -> Iterator[Model]:
        count = self._job.trials[trial].ensemble
        for member in range(1, count):
            kept = None
            # A convex model is the same under any seed, so these members also leave out different patients.
            if self._by_folds and (folds := self._patient_folds(training, max(count - 1, _FOLDS))).any():
                kept = folds != member - 1
            yield self._train(trial, f"{name}{member}", training, self._validation, stop, member, kept).model

    def _cross_predict(self, trial: int, training: OpenRows, stop: int | None) -> Iterator[OutOfFold]:
        folds = self._patient_folds(training, _CALIBRATION_FOLDS)
        for at in np.unique(folds) if folds.any() else ():
            without = self._train(
                trial, f"calibration{at}", training, self._validation, stop, kept=folds != at
            )
            yield _predicted(without.model, training.take(folds == at))

    def _patient_folds(self, opened: OpenRows, count: int) -> np.ndarray:
        rows, groups = opened.rows, groups_of(opened.rows)
        patients = pd.factorize(groups.where(groups != "", rows["id"]), sort=True)[0]
        strata = rows.groupby(["domain", strata_of(rows, opened.task)]).ngroup().to_numpy()
        return patient_folds(patients, strata, self._job.card.seed, count)

    def _inner_splits(self) -> list[tuple[OpenRows, OpenRows]]:
        """The training and validation rows of each training that selection takes, where it takes several."""
        rows, job = self.training.rows, self._job
        if self._select == "leave-one-site-out":
            known = self._sources.take(self._sources.rows["split"] != TEST)
            return [
                (self.training.take(rows["domain"] != domain), known.take(known.rows["domain"] == domain))
                for domain in sorted(rows["domain"].unique())
            ]
        # Each training of a linear head chooses its own penalty, which makes up for choosing a step.
        if not self._by_folds or (len(job.trials) == 1 and job.card.train["head"] == "linear"):
            return []
        folds = self._patient_folds(self.training, _FOLDS)
        return [(self.training.take(folds != at), self.training.take(folds == at)) for at in np.unique(folds)]

    def _cross_validate(self, trial: int) -> Record:
        """The trial's best step and score, on average over the inner splits."""
        records = [
            self._recorded(trial, f"trial{trial}-without{at}", *split) for at, split in enumerate(self._inner)
        ]
        if failed := next((record for record in records if "error" in record), None):
            return failed
        train = self._job.trials[trial].train
        has_steps = records[0]["history"] and not (train["swad"] or train["average_last"])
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

    def _recorded(
        self, trial: int, name: str, training: OpenRows, validation: OpenRows, keep: bool = False
    ) -> Record:
        path = self._work / f"{name}.json"
        try:
            record = read_versioned_json(path, 1)
            self._started += 1
            return {key: value for key, value in record.items() if key != "format"}
        except InputError:  # It has not been trained, or its record is damaged.
            pass
        try:
            model, record, _ = self._train(trial, name, training, validation)
            if keep:
                model.save_beside(self._work / name, None)
                record["files"] = checksums(self._work / name, [WEIGHTS_FILE])
        except FloatingPointError as error:  # A draw that diverges loses; it does not end the search.
            record = {"error": str(error)}
        write_checked_json(path, {"format": 1} | record)
        (self._work / f"{name}.pt").unlink(missing_ok=True)
        return record

    def _restored(self, trial: int, record: Record) -> _Trained:
        folder = self._work / f"trial{trial}"
        try:
            verify(folder, record.pop("files"))
        except InputError:
            return self._train(trial, "chosen", self.training, self._validation)
        model = self.new_model(trial, self.training)
        if record["penalty"] is not None:
            model.set_penalty(record["penalty"])
        model.restore(safetensors.torch.load_file(folder / WEIGHTS_FILE))
        return _Trained(model, record)

    def _train(
        self,
        trial: int,
        name: str,
        training: OpenRows,
        validation: OpenRows,
        stop: int | None = None,
        member: int = 0,
        kept: np.ndarray | None = None,
    ) -> _Trained:
        """The model is shaped for all of ``training``, and learns from the rows that are ``kept``."""
        job, model = self._job, self.new_model(trial, training, member)
        domains = model.card.domains or []
        domains = [*domains, *sorted(set(validation.rows["domain"].unique()) - set(domains))]
        units = [
            (rows.slides() if model.bag_size else rows).units(model.target, domains)
            for rows in (training if kept is None else training.take(kept), validation)
        ]
        before, self._started = self._started, self._started + 1
        data = SourceData(
            model, units[0], units[1], lambda share: self._report(min((before + share) / self._count, 1))
        )
        probe, algorithm = None, model.algorithm
        is_linear = model.options.head == "linear" and model.card.feature_width and not model.bag_size
        if is_linear and algorithm.uses_penalty:
            probe = fit_probe(data, job.card.seed, model.options.penalty)
            model.set_penalty(probe.penalty)
        with stop_points() as stop_if_asked:
            # A resumed ensemble should not train its finished members again.
            path, keeps_end = self._work / f"{name}.pt", job.trials[trial].ensemble > 1 and not self._by_folds
            checkpoint = Checkpoint(path, job.checkpoint_seconds, stop_if_asked, keeps_end=keeps_end)
            result = fit(
                model, data, keep_best=self._select == "source-validation", stop=stop, checkpoint=checkpoint
            )
        for optimizer in optimizers_of(algorithm):
            optimizer.state.clear()  # It is twice the size of the weights, and an ensemble holds many models.
        unseen = data.out_of_fold or (probe.out_of_fold(algorithm) if probe else None)
        score, loss = result.validation or (None, None)
        record = {
            "history": result.history,
            "selected_step": result.selected_step,
            "validation": score,
            "validation_loss": loss,
            "penalty": model.options.penalty,
            "seconds_waiting": data.seconds_waited,
        }
        return _Trained(model, record, unseen)


def _predicted(model: Model, unseen: OpenRows) -> OutOfFold:
    rows, scored = score_sample(model, unseen, "calibration", whole_bags=True)
    return OutOfFold(rows["id"].to_numpy(object), model.target.strata(rows), scored.logits.astype(float))


def _choose(scores: list[Record]) -> int:
    """The best trial so far; the earliest among equals."""
    ranks = [
        (-np.inf, 0) if "error" in score else (score["validation"], -score["validation_loss"])
        for score in scores
    ]
    return ranks.index(max(ranks))


def _winner(scores: list[Record]) -> int:
    trial = _choose(scores)
    if "error" in scores[trial]:
        raise FloatingPointError(f"in every trial {scores[trial]['error']}")
    return trial
