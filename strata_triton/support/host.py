"""The host's memory and processors, as far as a container lets this process use them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


class Ram(NamedTuple):
    free: int  # with the page cache, which gives way
    total: int
    pinnable: int = sys.maxsize  # the most that the system lets a card's driver pin


def ram(with_swap: bool = False) -> Ram:
    memory = psutil.virtual_memory()
    found = [Ram(memory.available + (psutil.swap_memory().free if with_swap else 0), memory.total), *_limits()]
    return Ram(max(min(limit.free for limit in found), 0), min(limit.total for limit in found), _pinnable(memory.total))


def ram_of_a_desktop(total: int) -> Ram:
    """Describe a machine of this system that has so much RAM. Its other programs take an eighth, and at most 4 GiB."""
    return Ram(total - min(total // 8, 4 << 30), total, _pinnable(total))


def _pinnable(total: int) -> int:
    """Return the cap that users report: about half the RAM under Windows, and about 1 GiB under WSL2."""
    if platform.system() == "Windows":
        return total // 2
    return 1 << 30 if "microsoft" in platform.release().lower() else sys.maxsize


def _limits() -> Iterator[Ram]:
    """Yield the limits of this process's control groups and all above them, in both of Linux's layouts."""
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in memberships:
        if not controllers:
            root, limit, usage, prefix = _GROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit, usage, prefix = _GROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        leaf = Path(name.lstrip("/"))
        for group in (root / folder for folder in (leaf, *leaf.parents)):
            with contextlib.suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                most, used = (int((group / file).read_text()) for file in (limit, usage))
                counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield Ram(most - used + cached, most)


def siblings() -> set[int]:
    """The other hardware threads of the core that runs this thread, as far as it may use them. Linux alone tells."""
    return _siblings_of(_c_library().sched_getcpu()) & os.sched_getaffinity(0) if sys.platform == "linux" else set()


@functools.cache
def _c_library() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)  # keeps the GIL


@functools.cache
def _siblings_of(cpu: int) -> set[int]:
    try:
        ranges = [
            part.split("-") for part in (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text().split(",")
        ]
        return {other for ends in ranges for other in range(int(ends[0]), int(ends[-1]) + 1)} - {cpu}
    except (OSError, ValueError):
        return set()


def kill_children(process: int) -> None:
    """Kill all that a process has started. Any of them may end by itself meanwhile."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def confine(cpus: set[int], thread: int = 0) -> None:
    """Keep a thread, by default this one, to these processors. None at all gives it the process's own again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a container may have lost them
            os.sched_setaffinity(thread, cpus or os.sched_getaffinity(os.getpid()))
