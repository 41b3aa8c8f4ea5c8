"""What runs on a cluster's node: one job, put back in the queue if it is stopped."""

import os
import pickle
import signal
from contextlib import suppress
from pathlib import Path

import submitit

from dgpath.executors.base import Outcome
from dgpath.executors.slurm_commands import slurm_command, statuses
from dgpath.executors.stopping import Stopped, stop_on


def stopped_too_often(index: int, requeues: int) -> Outcome:
    return Outcome(
        index,
        error=f"The job ran out of time or was preempted, and has used all of slurm.requeues={requeues}. "
        "Run the command again to go on, or raise slurm.minutes.",
    )


def run_on_node(task_file: Path, requeues: int, index: int, packed_job: bytes) -> bytes:
    """The job's pickled `Outcome`. A job that is requeued or cancelled exits without one."""
    task = pickle.loads(task_file.read_bytes())
    environment = submitit.JobEnvironment()
    # These replace submitit's handlers, which ignore SIGTERM and exit in the middle of a step on the other.
    signals = (signal.Signals[f"SIG{environment.USR_SIG}"], signal.SIGTERM)
    for number in signals:
        signal.signal(number, signal.SIG_IGN)
    with suppress(Stopped), stop_on(signals):
        return task.run(index, packed_job)

    # SIGTERM alone does not tell a cancellation from the notice of a preemption, but the job's state does.
    status = (statuses(os.environ["SLURM_JOB_NAME"]) or {}).get(environment.job_id)
    if status and status.state != "RUNNING":
        raise SystemExit("Stopped by SLURM.")
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= requeues:
        return pickle.dumps(stopped_too_often(index, requeues))
    requeued = slurm_command("scontrol", "requeue", environment.job_id)
    if requeued.returncode > 0:
        why = " ".join(requeued.stderr.split())
        error = f"The job was stopped and SLURM would not requeue it ({why}). Run the command again to go on."
        return pickle.dumps(Outcome(index, error=error))
    raise SystemExit("Stopped and requeued.")
