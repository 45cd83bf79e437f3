"""Attention metadata: where a batch's tokens stand in their sequences, and where those keep their pages and state.

A *page* holds all layers' keys and values for a range of positions, and a sequence's recurrent *state* is one block
too. Kernels find both through a table of 64-bit addresses, and add the offset of their layer's `Region`.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .expert_shape import address_of
from .matrices import DECODE_ROWS

PAGE = 256  # positions; a power of two
POSITION, COUNT, STATE, PAGES = range(4)  # the columns of `Sequences.table`; the pages' addresses come last
_ALIGNMENT = 64  # bytes


@dataclass(frozen=True)
class Region:
    """A tensor that lies at the same offset in every page, or in every sequence's state."""

    offset: int  # in bytes
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The offset at which the next region may start."""
        return self.offset + self.size + -self.size % _ALIGNMENT

    def at(self, address: int) -> torch.Tensor:
        """Return this region of a block in host memory."""
        memory = (ctypes.c_byte * self.size).from_address(address + self.offset)
        return torch.frombuffer(memory, dtype=self.dtype).view(self.shape)


def regions_of(tensors: Iterable[tuple[tuple[int, ...], torch.dtype]], offset: int = 0) -> list[Region]:
    """Lay out tensors of these shapes and types one after the other."""
    regions = []
    for shape, dtype in tensors:
        regions.append(Region(offset, shape, dtype))
        offset = regions[-1].end
    return regions


class Run(NamedTuple):
    """Consecutive tokens of one sequence whose memory is on the host, for the CPU's kernels and the references."""

    rows: slice  # of the batch
    start: int  # the first one's position
    entry: NDArray[np.int64]  # the sequence's row of the table
    page: int

    @property
    def end(self) -> int:
        return int(self.start + self.rows.stop - self.rows.start)

    def state(self, region: Region) -> torch.Tensor:
        return region.at(int(self.entry[STATE]))

    def _pieces(self, region: Region, first: int, end: int, ratio: int) -> Iterator[torch.Tensor]:
        """Yield rows of a region of [heads, rows, size], page by page. A row lies where its last position does."""
        while first < end:
            index = ((first + 1) * ratio - 1) // self.page
            base, stop = index * self.page // ratio, min((index + 1) * self.page // ratio, end)
            yield region.at(int(self.entry[PAGES + index]))[:, first - base : stop - base]
            first = stop

    def read(self, region: Region, end: int, ratio: int = 1, first: int = 0) -> torch.Tensor:
        """Return the sequence's rows from `first` to before `end`, each of which stands for `ratio` positions."""
        none = torch.empty(region.shape[0], 0, region.shape[2], dtype=region.dtype)
        return torch.cat([none, *self._pieces(region, first, end, ratio)], 1)

    def write(self, region: Region, first: int, rows: torch.Tensor, ratio: int = 1) -> None:
        for piece in self._pieces(region, first, first + rows.shape[1], ratio):
            piece.copy_(rows[:, : piece.shape[1]])
            rows = rows[:, piece.shape[1] :]

    def tokens(self) -> list[Run]:
        """Return a run for each token."""
        rows = enumerate(range(self.rows.start, self.rows.stop), self.start)
        return [Run(slice(row, row + 1), position, self.entry, self.page) for position, row in rows]


@dataclass(frozen=True, eq=False)
class Sequences:
    """The table has one entry for a prefill chunk, whose tokens are one sequence's, or one for each row of a step.

    A step's rows come in runs: a sequence's last token, and then its drafts. COUNT is the run's length in its first
    entry, and 0 in the others. Kernels read all this on the device, so one graph serves any sequences.
    """

    table: torch.Tensor  # int64 [entries, PAGES + the most pages]
    page: int  # positions in one
    is_step: bool = False
    skipped: int = 0  # tokens of the chunk that come before these

    @property
    def operands(self) -> tuple[torch.Tensor, int, int]:
        """The three arguments by which a kernel is told all this. The table's stride is 0 for a chunk."""
        return self.table, self.table.stride(0) if self.is_step else 0, self.skipped

    def after(self, tokens: int) -> Sequences:
        """Return the metadata of what follows so many tokens of a chunk."""
        return replace(self, skipped=self.skipped + tokens) if tokens else self

    def with_state_at(self, memory: torch.Tensor, offset: int) -> Sequences:
        """Return a chunk's metadata with another address in place of its state's. It lists no pages."""
        table = self.table[:, :PAGES].clone()
        table[:, STATE].fill_(address_of(memory) + offset)
        return Sequences(table, self.page, skipped=self.skipped)

    def is_decode(self, tokens: int) -> bool:
        """Return whether a batch of so many tokens takes the decode form of attention and of the recurrences."""
        return self.is_step or tokens <= DECODE_ROWS

    def longest_run(self, tokens: int) -> int:
        return min(tokens, DECODE_ROWS) if self.is_step else tokens

    def runs(self, tokens: int) -> list[Run]:
        """List the runs in a batch of so many tokens. The table must be on the host."""
        table = self.table.numpy()
        if not self.is_step:
            return [Run(slice(0, tokens), int(table[0, POSITION]) + self.skipped, table[0], self.page)]
        entries = enumerate(table[:, :STATE].tolist())
        return [Run(slice(row, row + count), start, table[row], self.page) for row, (start, count) in entries if count]
