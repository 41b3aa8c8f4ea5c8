"""Keep freed memory for reuse. The command line does this; importing dgpath never does."""

import ctypes
import os
import platform

# glibc's mallopt parameters, and the variables that set them in worker processes.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": (_M_TRIM_THRESHOLD, 2**31 - 1), "MALLOC_MMAP_MAX_": (_M_MMAP_MAX, 0)}


def keep_freed_memory() -> None:
    """glibc would hand each large tensor back to the kernel, for the next step to fault in page by page."""
    if platform.libc_ver()[0] != "glibc":
        return
    for variable, (parameter, value) in _SETTINGS.items():
        if variable not in os.environ:
            os.environ[variable] = str(value)
            ctypes.CDLL(None).mallopt(parameter, value)
