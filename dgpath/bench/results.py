"""Finished runs, gathered into a study's results."""

import importlib.metadata
import platform
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch

import dgpath
from dgpath.bench.arms import BASELINE
from dgpath.bench.jobs import RUN_FILE, RUN_FORMAT, RunJob
from dgpath.bench.plan import Plan
from dgpath.bench.run import PRETRAINED_EMBEDDINGS
from dgpath.bench.sites import OpenSites, by_slide
from dgpath.evaluation.rows import ROW_COLUMNS
from dgpath.evaluation.scoring import score_study
from dgpath.executors.local import available_cores
from dgpath.files import read_versioned_json
from dgpath.spreadsheet import read_csv

RESULTS_FORMAT = 1
_PACKAGES = ("torch", "torchvision", "timm", "numpy", "scikit-learn")
_SAMPLES_PER_CELL = 4


@dataclass(frozen=True)
class Collected:
    results: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    samples: dict[str, np.ndarray] | None


def collect(plan: Plan, failures: list[dict[str, Any]], warnings: list[str], command: str) -> Collected:
    setup, order = plan.setup, [arm.name for arm in plan.setup.arms]
    done = sorted((run for run in plan.runs if run.is_done), key=lambda run: (order.index(run.arm), run.seed))
    scored, final = [run for run in done if run.holdout], [run for run in done if not run.holdout]
    classes = sorted(plan.cohort.items["label"].unique(), key=lambda name: (name.casefold(), name))
    predictions = _gather(scored, "predictions.csv", classes).drop(columns="site")
    source_predictions = _gather(scored, "source_predictions.csv", classes)
    results = {
        "format": RESULTS_FORMAT,
        "command": command,
        "config": _config(plan),
        "versions": {"dgpath": dgpath.__version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _PACKAGES},
        "hardware": _hardware(plan),
        "cohort": _cohort(plan, classes, warnings),
        "holdouts": plan.holdouts,
        "arms": [
            {"name": arm.name, **vars(arm.recipe), "baselines": list(arm.baselines)} for arm in setup.arms
        ],
        "runs": [_record(plan, run) for run in scored],
        "final": [_record(plan, run) for run in final],
        "failures": failures,
        "pretrained_embeddings": {
            run.holdout: (run.folder / PRETRAINED_EMBEDDINGS).relative_to(plan.out).as_posix()
            for run in scored
            if run.arm == BASELINE and run.seed == 0
        },
    }
    splits = [fold.splits.assign(seed=fold.seed, holdout=fold.holdout) for fold in plan.folds if fold.holdout]
    tables = {
        "predictions.csv": predictions,
        "source_predictions.csv": source_predictions,
        "splits.csv": pd.concat(splits)[["seed", "holdout", "site", "group", "split"]],
    }
    return Collected(score_study(results, predictions, source_predictions), tables, _sample_patches(plan))


def _record(plan: Plan, run: RunJob) -> dict[str, Any]:
    record = read_versioned_json(run.folder / RUN_FILE, RUN_FORMAT)
    del record["format"]
    return record | {"folder": run.folder.relative_to(plan.out).as_posix()}


def _gather(runs: list[RunJob], name: str, classes: list[str]) -> pd.DataFrame:
    """A class that a fold's model has no output for has probability 0."""
    text = [*ROW_COLUMNS, "predicted"]
    columns = ["algo", "seed", "holdout", *text, *(f"p_{name}" for name in classes)]
    tables = [
        table.assign(algo=run.arm, seed=run.seed, holdout=run.holdout).reindex(
            columns=columns, fill_value=0.0
        )
        for run in runs
        if len(table := read_csv(run.folder / name, text))
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)


def _config(plan: Plan) -> dict[str, Any]:
    setup, options = plan.setup, plan.setup.options.options
    return options | {
        "backbone": plan.shared.backbone or {"name": "imported features"},
        "weights": options["weights"] if setup.backbone else None,
        "frozen": setup.is_frozen,
        "selection": options["select"],
        "labels": setup.labels,
        "aggregator": setup.aggregator.spec,
        "train": setup.arms[0].recipe.train,
        "tile": plan.runs[0].card.tiling,
    }


def _cohort(plan: Plan, classes: list[str], warnings: list[str]) -> dict[str, Any]:
    cohort, items = plan.setup.cohort, plan.cohort.items
    scored = by_slide(items).assign(count=1) if plan.setup.labels == "slide" else items
    counts = scored.groupby(["site", "label"])["count"].sum()
    sites = sorted(items["site"].unique())
    return {
        "name": cohort.name,
        "kind": cohort.kind,
        "synthetic": cohort.synthetic,
        "labels": plan.setup.labels,
        "sites": sites,
        "classes": classes,
        "counts": {site: {label: int(count) for label, count in counts[site].items()} for site in sites},
        "mpp": plan.runs[0].card.effective_mpp,
        "items": plan.shared.cohort_file.relative_to(plan.out).as_posix(),
        "warnings": warnings,
    }


def _hardware(plan: Plan) -> dict[str, Any]:
    """Of the machine that ran the command. Each run records its own device, precision and threads."""
    has_gpu = plan.setup.device == "cuda" and torch.cuda.is_available()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "cores": available_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
        "gpu": torch.cuda.get_device_name() if has_gpu else None,
    }


def _sample_patches(plan: Plan) -> dict[str, np.ndarray] | None:
    geometry = plan.folds[0].geometry
    if geometry is None:
        return None
    sites = OpenSites.of(plan.cohort, plan.cohort.items, geometry.patch_size)
    cells = sites.items.groupby(["site", "label"])
    rows = pd.concat(sites.even_sample(cell, _SAMPLES_PER_CELL, "report") for _, cell in cells)
    try:
        pixels = sites.views[0].read(rows["start"].to_numpy())
    except dgpath.InputError:
        return None  # An unreadable patch has failed its runs already; the others keep their results.
    return {"pixels": pixels, "site": rows["site"].to_numpy(str), "label": rows["label"].to_numpy(str)}
