"""Reads from files on several threads, so that their page faults and disk reads overlap."""

from __future__ import annotations

import functools
import itertools
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .threads import ThreadPool

THREADS = 16  # more than the cores do no harm, since they mostly wait
_LEAST_BYTES, _LEAST_ROWS = 4 << 20, 128  # of a task; less is not worth waking a thread

Bytes = NDArray[np.uint8]
Result = TypeVar("Result")


@functools.cache
def _pool(process: int) -> ThreadPool:
    """Return this process's pool: a forked child has none of its parent's threads."""
    return ThreadPool(THREADS, "copy")


def start(read: Callable[..., Result], *arguments: Any) -> Future[Result]:
    return _pool(os.getpid()).submit(read, *arguments)


def wait_for(tasks: Iterable[Future[Any]]) -> None:
    """Wait for each task in turn, and raise the error of the first that has failed."""
    for task in tasks:
        task.result()


def split_evenly(count: int, tasks: int) -> list[slice]:
    step = max(-(-count // min(max(tasks, 1), THREADS)), 1)
    return [slice(first, first + step) for first in range(0, count, step)]


def runs(*series: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Yield the ranges of indices over which all the series count up by one."""
    if len(series[0]) < 2:
        return iter([(0, 1)] * len(series[0]))
    breaks = np.flatnonzero(np.any([np.diff(numbers) != 1 for numbers in series], axis=0)) + 1
    return itertools.pairwise([0, *breaks.tolist(), len(series[0])])


def copy(target: Bytes, source: Bytes) -> None:
    """Copy between two arrays of [matrices, rows, row bytes]."""
    if source.size < 2 * _LEAST_BYTES:
        np.copyto(target, source)
        return
    if len(source) == 1:
        target, source = target[0], source[0]
    parts = split_evenly(len(source), source.size // _LEAST_BYTES)
    list(_pool(os.getpid()).map(lambda part: np.copyto(target[part], source[part]), parts))


def touch(mapped: Bytes) -> None:
    """Bring in every page of some flat bytes."""
    parts = split_evenly(len(mapped), len(mapped) // _LEAST_BYTES)
    list(_pool(os.getpid()).map(lambda part: mapped[part][:: mmap.PAGESIZE].max(), parts))


def gather(target: Bytes, table: Bytes, rows: NDArray[np.integer[Any]]) -> list[Future[Bytes]]:
    """Start target[i] = table[rows[i]], and return what must be waited for. The rows must exist."""
    if len(rows) < 2 * _LEAST_ROWS:
        table.take(rows, 0, target, "clip")  # the default mode would go through a buffer
        return []
    parts = split_evenly(len(rows), len(rows) // _LEAST_ROWS)
    return [_pool(os.getpid()).submit(table.take, rows[part], 0, target[part], "clip") for part in parts]
