"""What SLURM's reason for a job that is not running means for whoever waits.

The codes are those of "Job Reason Codes" in SLURM's manual, and of squeue's for the states.
"""

import re

from dgpath.executors.slurm_commands import Status

_LOWER_MINUTES = "Lower slurm.minutes, or choose another partition or QOS."
_ASK = "Ask the cluster's administrators."

# Waiting mends none of these. The first that fits gives the fix.
_NEVER_STARTS = {
    r"PartitionTimeLimit|(Assoc|QOS)MaxWallDurationPerJob": _LOWER_MINUTES,
    r"(Assoc|QOS)Max\w+Per(Job|Node)|MaxMemPerLimit|PartitionConfig": (
        "It asks for more than a job may: lower slurm.cpus, memory_gb, gpus or minutes."
    ),
    r"QOSMin": "It asks for less than its QOS demands: raise slurm.cpus, memory_gb or gpus.",
    r"BadConstraints|PartitionNodeLimit": (
        "No working node of the partition fits it: check slurm.partition and slurm.sbatch."
    ),
    r"PartitionInactive": "Choose another slurm.partition.",
    r"InvalidAccount|AccountNotAllowed": "Check slurm.account and slurm.partition.",
    r"InvalidQOS|QOSNotAllowed": "Check --qos in slurm.sbatch, and slurm.partition.",
    # Not ...RunMinutes, which counts running jobs only, and so clears as they end.
    r"(Assoc|QOS)Grp\w+(?<!Run)Minutes": "The allowance is used up: choose another slurm.account or QOS.",
    r"DependencyNeverSatisfied": "Check --dependency in slurm.sbatch.",
    r"ReservationDeleted|RESV_DEL_HOLD": "Check --reservation in slurm.sbatch.",
    r"DeadLine": "Check --deadline in slurm.sbatch.",
    r"JobHeldAdmin|JobHoldMaxRequeue|JobLaunchFailure|BurstBufferOperation|REQUEUE_HOLD": _ASK,
    r"launch.failed|.*requeued.(in.)?held": _ASK,
}

# The job has its place in the queue. Any other reason may clear or not: a limit on all of a user's jobs
# reads the same whether other jobs fill it, or this one alone is past it.
_TAKES_ITS_TURN = re.compile(
    r"(Priority|Resources|BeginTime|Dependency|Reservation|Licenses|Prolog|Cleaning|BurstBufferStageIn"
    r"|BurstBufferResources|FedJobLock|Nodes.required.for.job.*|ReqNodeNotAvail,.May.be.reserved.*)"
)
# These say nothing of the job, and come and go between the others.
_UNTOLD = {"", "None", "WaitingForScheduling", "SchedDefer", "JobArrayTaskLimit"}
_HELD_STATES = {"REQUEUE_HOLD", "RESV_DEL_HOLD"}


def reason_of(status: Status) -> str | None:
    """Why the job has not started, or None if it has."""
    if status.state in _HELD_STATES:
        return status.state
    return status.reason if status.state == "PENDING" else None


def fix_if_it_never_starts(reason: str) -> str | None:
    return next((fix for codes, fix in _NEVER_STARTS.items() if re.match(codes, reason)), None)


def takes_its_turn(reason: str) -> bool:
    return bool(_TAKES_ITS_TURN.fullmatch(reason))


def is_blocked(reason: str) -> bool:
    """Something other than its turn holds it back, for a time that SLURM does not tell."""
    return not (reason in _UNTOLD or takes_its_turn(reason) or fix_if_it_never_starts(reason))
