"""Keeps PyTorch's idle threads off the cores that a CPU device is about to use.

After each parallel operator, GNU OpenMP's workers spin for milliseconds, waiting for the next. How long is read from
the environment when PyTorch is imported, which is usually before miopy is.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable

_PAUSE_SOFT = 1


def release_idle_threads() -> None:
    """Ends the calling thread's workers, if it has any. The next parallel operator starts new ones."""
    if pause := _pause_function():
        pause(_PAUSE_SOFT)


@functools.cache
def _pause_function() -> Callable[[int], int] | None:
    # Whoever has set how threads wait gets what they asked for.
    if sys.platform != "linux" or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        return None
    try:
        # Looked up through PyTorch's library, to find the copy of OpenMP that it uses.
        library = ctypes.CDLL(sys.modules["torch._C"].__file__, os.RTLD_NOLOAD)
    except OSError:
        return None
    return getattr(library, "omp_pause_resource_all", None)
