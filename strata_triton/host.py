"""The host's memory, as far as a container lets this process use it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Ram(NamedTuple):
    free: int  # with the page cache, which gives way
    total: int


def ram(with_swap: bool = False) -> Ram:
    memory = psutil.virtual_memory()
    found = [Ram(memory.available + (psutil.swap_memory().free if with_swap else 0), memory.total), *_limits()]
    return Ram(max(min(own.free for own in found), 0), min(own.total for own in found))


def _limits() -> Iterator[Ram]:
    """Of this process's control groups and all above them, in both of Linux's layouts."""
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
        own = Path(name.lstrip("/"))
        for group in (root / folder for folder in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                most, used = (int((group / file).read_text()) for file in (limit, usage))
                counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield Ram(most - used + cached, most)
