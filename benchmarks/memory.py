"""Peak memory of this process, and of a command with its workers. Linux only."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def own_peak_megabytes(process: int | str = "self") -> float:
    # Not ru_maxrss: that can be the parent's, from before exec.
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def bench(*arguments: Any, source: Path | None = None) -> Cost:
    """Run `dgpath bench`. Its memory is the largest sum of the peaks of processes alive at once.

    ``source`` is another checkout to run it from.
    """
    environment = os.environ | ({"PYTHONPATH": f"{source}{os.pathsep}{source / 'plugins'}"} if source else {})
    command = [sys.executable, "-m", "dgpath", "bench", "--no-report", *map(str, arguments)]
    start, peak = time.perf_counter(), 0.0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, cwd=source, env=environment)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # A process may end while it is read.
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(own_peak_megabytes(each.pid) for each in family))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.25)
    if process.returncode:
        sys.exit(f"This failed: {' '.join(command)}")
    return Cost(time.perf_counter() - start, peak)
