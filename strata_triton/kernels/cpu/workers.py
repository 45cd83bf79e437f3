"""The CPU's threads."""

from __future__ import annotations

import functools
import logging
import math
import threading
from pathlib import Path

import numba
import psutil
import torch

_log = logging.getLogger(__name__)
_chosen = threading.local()  # numba's thread count belongs to the calling thread

# Held around parallel kernels: two at once would oversubscribe OpenMP, and abort numba's own pool.
turn = threading.Lock()


@functools.cache
def _start_pool() -> int:
    """Start numba's pool, and return its size."""
    torch_threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(torch_threads)  # they share one OpenMP runtime, whose setting numba overwrites
    if numba.threading_layer() == "workqueue":
        _log.warning("numba found no OpenMP runtime, so the CPU kernels are slower; install libgomp")
    return int(numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


def _container_cores() -> float:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no cgroup, or no limit
        return math.inf


@functools.cache
def physical_cores() -> int:
    """Count the physical cores that this process may use. More threads would spin against each other."""
    return int(min(psutil.cpu_count(logical=False) or math.inf, _container_cores(), _start_pool()))


def use(threads: int | None) -> None:
    """Set the workers for kernels that this thread launches, up to one per logical core."""
    wanted = min(threads or physical_cores(), _start_pool())
    if getattr(_chosen, "count", None) != wanted:
        numba.set_num_threads(wanted)
        _chosen.count = wanted


def count() -> int:
    if not hasattr(_chosen, "count"):
        use(None)
    return int(_chosen.count)
