"""Turn token ids into a model's inputs: rows of its embedding tables, which are read from the mapped file."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..kernels.matrices import DECODE_ROWS, Bytes
from ..kernels.sequences import COUNT, PAGES, POSITION, STATE, Sequences
from ..support import copying
from .batch import Inputs
from .finder import FileTensor
from .layers.base import Ids, Layer

_TASK_ROWS = 1024
# Asking the system for a row ahead takes about 1.5 microseconds, for which the device waits. So that is done only for
# some batches after one whose rows were slow to read.
_SLOW_ROW_SECONDS, _PREFETCHED_BATCHES = 15e-6, 256
_ALIGNMENT = 16  # of each part of the buffer, so that all batches suit the same compiled kernels


class Tokens(NamedTuple):
    """The tokens ids[start:end] of one sequence. The KV cache holds all those before them, and has room for these."""

    ids: Ids
    start: int
    end: int
    addresses: NDArray[np.int64]  # of the sequence's state, and then of its pages


class HostInputs(NamedTuple):
    """A batch's `Inputs` in a host buffer, as arrays. A decode step keeps them, since torch is slow to make one."""

    entries: list[NDArray[np.int64]]  # the rows of the attention metadata
    rows: list[Bytes]  # for each embedding table
    tokens: int
    is_step: bool


class InputReader:
    """Lays a batch's inputs out in one buffer of bytes, and fills such a buffer on the host."""

    def __init__(self, model: Layer, frugal: bool, page: int, context: int) -> None:
        """If `frugal`, no page of a table stays mapped. That is for a host whose memory the experts need."""
        self.tables, self._frugal = [layer.table for layer in model.walk() if layer.table], frugal
        self._page, self._entry = page, PAGES + -(-context // page)  # positions in one, and words in one
        self._prefetches = 0  # batches that are still to be prefetched
        for table in self.tables:
            if table.hashed_rows:
                table.tensor.mapped.expect_scattered_reads()

    def buffer_bytes(self, tokens: int, is_step: bool = False) -> int:
        rows = sum(table.rows_per_token * table.tensor.data.shape[2] for table in self.tables)
        return 8 * self._entry * (tokens if is_step else 1) + _ALIGNMENT * len(self.tables) + tokens * rows

    def view(self, buffer: torch.Tensor, tokens: int, is_step: bool = False) -> Inputs:
        """Return the inputs that a buffer of at least `buffer_bytes` holds."""
        rows, end = {}, 8 * self._entry * (tokens if is_step else 1)
        sequences = Sequences(buffer[:end].view(torch.int64).view(-1, self._entry), self._page, is_step)
        for tensor, rows_per_token, _ in self.tables:
            count, size = tokens * rows_per_token, tensor.data.shape[2]
            first = end + -end % _ALIGNMENT
            end = first + count * size
            rows[tensor] = buffer[first:end].view(count, size)
        return Inputs(sequences, rows, tokens)

    def host_view(self, buffer: torch.Tensor, tokens: int, is_step: bool = False) -> HostInputs:
        sequences, rows, _ = self.view(buffer, tokens, is_step)
        return HostInputs(list(sequences.table.numpy()), [part.numpy() for part in rows.values()], tokens, is_step)

    def sample_ids(self, tokens: int) -> Ids:
        """Return token ids for a trial run, spread over the vocabulary."""
        vocabulary = next(table.tensor.data.shape[1] for table in self.tables if not table.hashed_rows)
        return (np.arange(1, tokens + 1) * vocabulary // (tokens + 1)).astype(np.int32)

    def fill(self, inputs: HostInputs, runs: Sequence[Tokens]) -> None:
        """Fill the inputs. Rows beyond the runs' tokens are left as they are."""
        self.place(inputs, runs)
        copying.wait_for(self.read_rows(inputs, runs))

    def place(self, inputs: HostInputs, runs: Sequence[Tokens]) -> None:
        """Fill the attention metadata."""
        entries = iter(inputs.entries)
        for _, start, end, addresses in runs:
            for position in range(start, end if inputs.is_step else start + 1):
                entry = next(entries)
                entry[POSITION], entry[COUNT] = position, end - start if position == start else 0
                entry[STATE : STATE + len(addresses)] = addresses

    def read_rows(self, inputs: HostInputs, runs: Sequence[Tokens]) -> list[Future[Any]]:
        """Start reading the tokens' rows of the embedding tables, and return the reads."""
        reads: list[Future[Any]] = []
        for (tensor, _, hashed_rows), room in zip(self.tables, inputs.rows, strict=True):
            found = [hashed_rows(ids, start, end) if hashed_rows else ids[start:end] for ids, start, end, _ in runs]
            rows = np.concatenate(found) if len(found) > 1 else found[0]
            out = room[: len(rows)]
            if hashed_rows and (inputs.is_step or inputs.tokens <= DECODE_ROWS):
                self._read_scattered(out, tensor, rows)
            elif self._frugal:
                reads += _gather_frugally(out, tensor, rows)
            else:
                reads += copying.gather(out, tensor.data[0], rows)
        return reads

    def _read_scattered(self, out: Bytes, table: FileTensor, rows: NDArray[np.integer[Any]]) -> None:
        """Read rows that are too few for threads, though each may be a read from the disk."""
        if self._prefetches:
            self._prefetches -= 1
            table.mapped.prefetch(rows.tolist())
        began = time.perf_counter()
        if self._frugal:
            copying.wait_for(_gather_frugally(out, table, rows))
        else:
            table.data[0].take(rows, 0, out, "clip")
        if time.perf_counter() - began > _SLOW_ROW_SECONDS * len(rows):
            self._prefetches = _PREFETCHED_BATCHES


def split_inputs(inputs: Inputs, points: Sequence[int]) -> list[Inputs]:
    """Cut inputs on the device at these tokens. Later parts are copied, to be as aligned as the kernels expect."""
    parts = []
    for first, end in itertools.pairwise([0, *points, inputs.tokens]):
        rows = {
            tensor: rows.unflatten(0, (inputs.tokens, -1))[first:end].flatten(0, 1)
            for tensor, rows in inputs.rows.items()
        }
        if first:
            rows = {tensor: part.clone() for tensor, part in rows.items()}
        sequences = inputs.sequences
        own = (
            replace(sequences, table=sequences.table[first:end].clone())
            if sequences.is_step
            else sequences.after(first)
        )
        parts.append(Inputs(own, rows, end - first))
    return parts


def _gather_frugally(out: Bytes, table: FileTensor, rows: NDArray[np.integer[Any]]) -> list[Future[Any]]:
    """As `copying.gather`, but no page stays mapped: each row would add 64 KiB to the process's memory."""
    if (offset := table.offset) is None:
        return copying.gather(out, table.data[0], rows)
    if len(rows) <= _TASK_ROWS // 8:
        for row, buffer in zip(rows.tolist(), out, strict=True):
            table.mapped.file.read_into(offset + row * out.shape[1], [buffer.data])
        return []

    def take(places: NDArray[np.intp]) -> None:
        wanted = rows[places]
        out[places] = table.data[0].take(wanted, 0)
        table.mapped.release_pages(table.data[0, wanted.min() : wanted.max() + 1])

    order = np.argsort((rows * (65535 / table.data.shape[1])).astype(np.uint16), kind="stable")  # a radix sort
    return [copying.start(take, order[first : first + _TASK_ROWS]) for first in range(0, len(rows), _TASK_ROWS)]
