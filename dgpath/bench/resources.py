"""How a study shares out a machine."""

import os
from pathlib import Path

import psutil
import torch

from dgpath.bench.setup import Setup
from dgpath.executors.base import Executor
from dgpath.executors.choose import make_executor
from dgpath.executors.local import available_cores

_GIB_PER_RUN = {"pixels": 6, "bags": 3, "features": 1.5}


def worker_count(setup: Setup, jobs: int) -> int:
    """One run a GPU. On a CPU, several runs side by side use the cores better than one with many threads."""
    if setup.options.workers:
        return setup.options.workers
    if setup.device == "cuda":
        return max(1, min(torch.cuda.device_count(), jobs))
    fit_in_memory = int(psutil.virtual_memory().total / 2**30 / _GIB_PER_RUN[setup.inputs])
    return max(1, min(available_cores(), fit_in_memory, jobs))


def threads_per_job(setup: Setup, workers: int) -> int | None:
    """From the whole plan, not from what is left of it: a CPU's sums depend on the thread count."""
    if setup.options.threads or setup.options.executor == "slurm":
        return setup.options.threads
    return max(1, available_cores() // workers)


def executor_for(setup: Setup, out: Path, workers: int, threads: int | None) -> Executor:
    options = setup.options
    if options.executor == "slurm":
        return make_executor("slurm", setup.settings, workers=options.workers, log_folder=out / "logs")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
    gpus = gpus if setup.device == "cuda" else []
    return make_executor(
        "local", setup.settings, workers=workers, log_folder=out / "logs", threads=threads, gpus=gpus
    )
