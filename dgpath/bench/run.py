"""The job of one run: train on the source sites, and only then open the held-out one."""

import shutil
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock

from dgpath.bench.arms import BASELINE
from dgpath.bench.embeddings import save_embeddings
from dgpath.bench.jobs import RUN_FILE, RUN_FORMAT, RunJob
from dgpath.bench.predictions import predict_rows
from dgpath.bench.progress import Reporter
from dgpath.bench.sites import OpenSites, patches_to_fit
from dgpath.bench.trials import Trials
from dgpath.data.samples import Reader
from dgpath.data.splits import HOLDOUT, TEST, VALIDATION, split_fold
from dgpath.files import atomic_path, remove_partials, write_json
from dgpath.spreadsheet import write_csv
from dgpath.training.inference import patch_outputs, read_chunks
from dgpath.training.model import Model

PRETRAINED_EMBEDDINGS = "pretrained_embeddings.npz"
_TRAINING_SHARE = 0.95


def execute_run(job: RunJob) -> None:
    """Safe to call again after a kill, and from two commands at once."""
    job.folder.mkdir(parents=True, exist_ok=True)
    work = job.folder / "work"
    with FileLock(job.folder / ".lock"), job.shared.runtime.applied():
        if not job.is_done:
            remove_partials(job.folder)
            remove_partials(work)
            write_json(job.folder / RUN_FILE, _train_and_score(job, work))
        shutil.rmtree(work, ignore_errors=True)


def _train_and_score(job: RunJob, work: Path) -> dict[str, Any]:
    began, cohort = time.perf_counter(), job.shared.cohort
    items = cohort.items.assign(side=split_fold(cohort.items, job.holdout, job.seed, job.shares))
    patch_size = job.card.geometry.patch_size if job.card.geometry else None
    open_sites = partial(OpenSites.of, cohort, patch_size=patch_size, features=job.features)
    report = Reporter(job.shared.progress_folder, progress_name(job))

    sources = open_sites(items[items["side"] != HOLDOUT])
    fit_sample = cache(partial(patches_to_fit, cohort, job.holdout, patch_size or 0))
    trials = Trials(job, sources, fit_sample, work, lambda share: report(share * _TRAINING_SHARE))
    model, record = trials.best()
    if job.holdout is None:
        model.save(job.folder)
    else:
        model._save(job.folder, _shared_backbone(job))
        record |= _score(job, model, trials, sources, open_sites(items[items["side"] == HOLDOUT]))
    header = {"format": RUN_FORMAT, "algo": job.arm, "seed": job.seed, "holdout": job.holdout}
    runtime = {
        **vars(model._runtime),
        "threads": torch.get_num_threads(),
        "seconds": time.perf_counter() - began,
    }
    return header | {"mpp": job.card.effective_mpp} | runtime | record


def _score(
    job: RunJob, model: Model, trials: Trials, sources: OpenSites, held_out: OpenSites
) -> dict[str, Any]:
    side = sources.items["side"]
    write_csv(predict_rows(model, held_out.views[0], held_out.items), job.folder / "predictions.csv")
    write_csv(
        predict_rows(model, sources.views[0], sources.items[side == TEST]),
        job.folder / "source_predictions.csv",
    )
    if job.seed > 0:
        return {"diagnostics": None}
    unseen: list[tuple[OpenSites, pd.DataFrame]] = [
        (held_out, held_out.items),
        (sources, sources.items[side.isin([VALIDATION, TEST])]),
    ]
    if job.arm == BASELINE:
        untrained = model if job.card.feature_width else trials.new_model(0)
        save_embeddings(job.folder / PRETRAINED_EMBEDDINGS, partial(_embed, untrained, True), unseen)
    return {
        "diagnostics": save_embeddings(job.folder / "embeddings.npz", partial(_embed, model, False), unseen)
    }


def _embed(model: Model, backbone_only: bool, reader: Reader, positions: np.ndarray) -> torch.Tensor:
    pieces: Iterator[torch.Tensor]
    if backbone_only and model._card.feature_width:
        pieces = read_chunks(reader, positions, model._runtime, len(positions))
    else:
        pieces = (output.features for output in patch_outputs(model, reader, positions))
    return torch.cat(list(pieces))


def _shared_backbone(job: RunJob) -> Path | None:
    """The study's one copy of a frozen backbone's weights, which outlasts the cache."""
    if not job.card.is_frozen or job.shared.weights is None:
        return None
    path = job.shared.cohort_file.parents[1] / "backbones" / job.shared.weights.name
    if not path.exists():
        with atomic_path(path) as copy:
            shutil.copyfile(job.shared.weights, copy)
    return path


def progress_name(job: RunJob) -> str:
    return f"{job.folder.parents[1].name}-{job.folder.name}"
