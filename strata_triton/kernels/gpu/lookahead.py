"""Prefetch a decode step's next dense matrices into the L2 cache, while small kernels leave the memory idle.

A dry run shows the order in which a step reads them. Each matmul then gets a few ranges of bytes to ask for as it ends.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import load_constants, prefetch
from ..matrices import Matrices
from ..tiles import LOOKAHEAD_BYTES

_RANGES = tl.constexpr(4)
_upcoming = weakref.WeakKeyDictionary[Matrices, torch.Tensor]()  # by a launch's first matrix: addresses and sizes


@functools.cache
def _nothing(device: torch.device) -> torch.Tensor:
    return torch.zeros(_RANGES.value, 2, dtype=torch.int64, device=device)


def upcoming_of(first: Matrices) -> torch.Tensor:
    """Return the ranges that the launch which starts with this matrix prefetches."""
    found = _upcoming.get(first)
    return _nothing(first.table.device) if found is None else found


def ranges_ahead(launches: Sequence[Sequence[tuple[int, int]]]) -> list[list[tuple[int, int]]]:
    """Given the address and size of each launch's matrices, return those of the ranges that each prefetches."""
    each, reach = LOOKAHEAD_BYTES
    matrices, starts, ends = [matrix for launch in launches for matrix in launch], [0], []
    for launch in launches:
        for _, size in launch:
            starts.append(starts[-1] + size)
        ends.append(starts[-1])
    ranges, front = [], 0
    for end in ends:
        first = max(front, end)
        front = max(min(first + each, end + reach), first)
        cuts = [
            (address - start, max(first, start), min(front, start + size))
            for (address, size), start in zip(matrices, starts, strict=False)
        ]
        ranges.append([(base + begin, stop - begin) for base, begin, stop in cuts if begin < stop][: _RANGES.value])
    return ranges


def look_ahead(launches: Sequence[Sequence[Matrices]]) -> None:
    """Plan for launches that follow each other with no experts between them, which would empty the cache."""
    extents = [[(part.memory[0].data_ptr(), part.memory[0].numel()) for part in parts] for parts in launches]
    for parts, ranges in zip(launches, ranges_ahead(extents), strict=True):
        padded = ranges + [(0, 0)] * (_RANGES.value - len(ranges))
        _upcoming[parts[0]] = torch.tensor(padded, dtype=torch.int64, device=parts[0].table.device)


@triton.jit
def load_upcoming(upcoming: tl.tensor, OVERLAP: tl.constexpr) -> tl.tuple:
    """Return the address and size of the program's part of each range. They never change, so this need not wait."""
    parts: tl.tuple = ()
    if OVERLAP:
        programs = tl.num_programs(1) * tl.num_programs(2)
        index = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
        for entry in tl.static_range(_RANGES):
            address = load_constants(upcoming + 2 * entry, tl.program_id(0) == 0)
            size = load_constants(upcoming + 2 * entry + 1, tl.program_id(0) == 0).to(tl.int32)
            piece = (size // programs + 1023) // 1024 * 1024 + 1024
            parts = parts + (address + index * piece, tl.minimum(piece, size - index * piece))
    return parts


@triton.jit
def prefetch_upcoming(parts: tl.tuple, OVERLAP: tl.constexpr) -> None:
    for entry in tl.static_range(len(parts) // 2):
        if parts[2 * entry + 1] >= 16:
            prefetch(parts[2 * entry], parts[2 * entry + 1], OVERLAP)
