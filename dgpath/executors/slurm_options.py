"""What each job asks of the cluster."""

import re
import shlex
from typing import Any

from dgpath.messages import InputError
from dgpath.plugin.base import Configurable
from dgpath.plugin.options import option

_RESERVED = {
    "time": "set slurm.minutes",
    "cpus-per-task": "set slurm.cpus",
    "array": "set slurm.parallel or slurm.array_size",
    **dict.fromkeys(
        ("job-name", "output", "error", "signal", "nodes", "ntasks", "ntasks-per-node", "clusters", "wait"),
        "leave it out",
    ),
}
_GPU_FLAGS = {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
_NEED_A_GPU = {"cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu", "gpu-bind", "gpu-freq"}
_GPU_RESOURCE = re.compile(r"(gres[/:])?(gpu|mps|shard)([:=]|$)")


class SlurmOptions(Configurable):
    """What each job asks of the cluster under `--executor slurm`."""

    name = "slurm"

    partition: str | None = option(None, "Partition; the cluster's default if none")
    tiling_partition: str | None = option(
        None, "Partition for tiling, which asks for no GPU. Default: partition"
    )
    account: str | None = option(None, "Account to charge")
    minutes: int = option(240, "Time limit of a job, after which it is requeued", ge=2)
    cpus: int = option(4, "Cores for each job", ge=1)
    memory_gb: float | None = option(None, "Memory for each job; the cluster's default if none", ge=0.01)
    gpus: int = option(0, "GPUs for each job", ge=0)
    parallel: int = option(64, "Most jobs that run at once", ge=1)
    array_size: int = option(1000, "Most jobs in the queue at once, within the cluster's own limit", ge=1)
    requeues: int = option(10, "Times that a job is requeued before it counts as failed", ge=0)
    blocked_hours: float = option(24, "Longest wait while a limit, a hold or an outage blocks all jobs", gt=0)
    sbatch: str = option("", "More sbatch flags, as in '--qos=long --constraint=a100'")
    setup: str = option("", "Shell lines to run before each job, as in 'module load cuda'")

    def check_options(self) -> None:
        for key in ("partition", "tiling_partition", "account"):
            if re.search(r"\s", getattr(self, key) or ""):
                raise InputError(f"slurm.{key} cannot hold a space or a line break. Check the name.")
        self._more_flags()

    @property
    def uses_gpu(self) -> bool:
        """Whether a job gets a GPU, by ``gpus`` or by a flag in ``sbatch``."""
        return bool(self.gpus) or any(count != "0" for count in self._gpu_counts_in_flags())

    def without_gpus(self) -> "SlurmOptions":
        """The same options for jobs that only tile, which would hold a GPU and never use it."""
        words = []
        for name, value in self._more_flags().items():
            if name in ("gres", "tres-per-task"):
                value = ",".join(each for each in str(value).split(",") if not _GPU_RESOURCE.match(each))
            if value and name not in _GPU_FLAGS | _NEED_A_GPU:
                words.append(f"--{name}" if value is True else f"--{name}={value}")
        partition = self.tiling_partition or self.partition
        return SlurmOptions(**self.options | {"gpus": 0, "sbatch": shlex.join(words), "partition": partition})

    def submitit_parameters(self) -> dict[str, Any]:
        flags = self._more_flags()
        # sbatch heeds one --gres only. Where the flags ask for GPUs, they are the more exact.
        gres = [f"gpu:{self.gpus}"] if self.gpus and not self._gpu_counts_in_flags() else []
        gres += [str(flags.pop("gres"))] if "gres" in flags else []
        return {
            "partition": self.partition,
            "account": self.account,
            "time": self.minutes,
            "signal_delay_s": min(120, self.minutes * 15),
            "ntasks_per_node": 1,
            "cpus_per_task": self.cpus,
            "srun_args": [f"--cpus-per-task={self.cpus}"],  # Not every release's srun inherits it.
            "mem": self.memory_gb and f"{round(self.memory_gb * 1024)}M",
            "gres": ",".join(gres) or None,
            "array_parallelism": self.parallel,
            "wckey": None,  # submitit's own is refused where keys are enforced.
            "stderr_to_stdout": True,
            # MKL and OpenBLAS follow it too. The user's own value stays, be it set here or on the login node.
            "setup": [f'export OMP_NUM_THREADS="${{OMP_NUM_THREADS:-{self.cpus}}}"', self.setup],
            "additional_parameters": {"requeue": True, **flags},
        }

    def _gpu_counts_in_flags(self) -> list[str]:
        """The last field of each request: ``2`` for gpu:a100:2, and ``gpu`` or a type for one GPU."""
        flags = self._more_flags()
        requests = [str(flags[name]) for name in _GPU_FLAGS & flags.keys()]
        listed = f"{flags.get('gres', '')},{flags.get('tres-per-task', '')}".split(",")
        requests += [each for each in listed if _GPU_RESOURCE.match(each)]
        return [re.split("[:=]", request)[-1] for request in requests]

    def _more_flags(self) -> dict[str, str | bool]:
        flags: dict[str, str | bool] = {}
        try:
            words = shlex.split(self.sbatch)
        except ValueError as error:
            raise InputError(f"Cannot read slurm.sbatch ({error}). Check its quotes.") from error
        for word in words:
            match = re.fullmatch(r"--([a-z][a-z-]*)(?:=(.+))?", word)
            if not match:
                raise InputError(f"slurm.sbatch takes flags written --NAME or --NAME=VALUE, not {word!r}.")
            if match[1] in _RESERVED:
                raise InputError(f"slurm.sbatch cannot hold --{match[1]}: {_RESERVED[match[1]]}.")
            if match[1] == "gres" and "gres" in flags:
                flags["gres"] = f"{flags['gres']},{match[2]}"
            else:
                flags[match[1]] = match[2] or True
        return flags
