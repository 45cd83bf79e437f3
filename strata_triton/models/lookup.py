"""Tokens as rows of the embedding and the n-gram table. Both stay in the mapped file, and only those rows are read."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..kernels.matrices import DECODE_ROWS, Bytes
from ..support import copying
from .config import Config, NgramHashing
from .finder import FileTensor
from .tensors import ModelTensors

Ids = NDArray[np.int32]
_TASK_ROWS = 1024
_ALIGNMENT = 16  # of each part, so that all packets suit the same compiled kernels


class Packet(NamedTuple):
    """All that the model needs to know of some tokens. It is one buffer, to cross the bus in one copy."""

    start: torch.Tensor  # int32 [1]: the first one's position
    embeddings: torch.Tensor  # uint8 [tokens, row bytes], in the file's layout
    ngrams: torch.Tensor  # uint8 [tokens * heads, row bytes]; there may be no heads
    head_embeddings: torch.Tensor  # the draft head's own, or else the same


class NgramHasher:
    def __init__(self, hashing: NgramHashing) -> None:
        self._end, self._multipliers = hashing.end_token, np.array(hashing.multipliers, np.uint64)
        self._sizes, self._offsets = (
            np.array(values, np.uint64).reshape(len(self._multipliers) - 1, -1)
            for values in (hashing.sizes, hashing.offsets)
        )

    def rows(self, ids: Ids, first: int, end: int) -> NDArray[np.int64]:
        """Each head's row for the tokens ids[first:end], token by token."""
        positions = np.arange(first, end)[:, None] - np.arange(len(self._multipliers))
        grams = np.where(positions < 0, self._end, ids.take(positions, mode="clip"))
        grams[:, 1:][np.logical_or.accumulate(grams[:, 1:] == self._end, 1)] = self._end
        hashes = np.bitwise_xor.accumulate(grams.astype(np.uint64) * self._multipliers, 1)[:, 1:, None]
        return (hashes % self._sizes + self._offsets).astype(np.int64).reshape(-1)


def _gather_frugally(target: Bytes, table: FileTensor, rows: NDArray[np.integer[Any]]) -> list[Future[Any]]:
    """As `copying.gather`, but no page stays mapped: each row would add 64 KiB to the process's memory."""
    if (offset := table.offset) is None:
        return copying.gather(target, table.data[0], rows)
    size = target.shape[1]
    if len(rows) <= _TASK_ROWS // 8:
        for row, own in zip(rows.tolist(), target, strict=True):
            table.mapped.file.read_into(offset + row * size, [own.data])
        return []

    def take(places: NDArray[np.intp]) -> None:
        own = rows[places]
        target[places] = table.data[0].take(own, 0)
        table.mapped.release_pages(table.data[0, own.min() : own.max() + 1])

    order = np.argsort((rows * (65535 / table.data.shape[1])).astype(np.uint16), kind="stable")  # a radix sort
    return [copying.start(take, order[first : first + _TASK_ROWS]) for first in range(0, len(rows), _TASK_ROWS)]


class Lookup:
    def __init__(self, config: Config, tensors: ModelTensors, frugal: bool) -> None:
        """`frugal` is for a host whose memory the experts need."""
        self._table, self._ngrams, self._frugal = tensors.embedding, tensors.ngrams, frugal
        self._config, self._tensors, self._embedding = config, tensors, tensors.embedding.data[0]
        self._head_table = head.embedding if (head := tensors.head) and head.embedding is not self._table else None
        self._head_bytes = self._head_table.data.shape[2] if self._head_table else 0
        self._hasher = NgramHasher(config.ngrams) if config.ngrams else None
        self._heads = len(config.ngrams.sizes) if config.ngrams else 0
        self._row_bytes = tensors.ngrams.table.data.shape[2] if tensors.ngrams else 0
        if tensors.ngrams:
            tensors.ngrams.table.mapped.expect_scattered_reads()

    def of_table(self, embedding: FileTensor) -> Lookup:
        """One that looks up nothing else."""
        alone = replace(self._tensors, embedding=embedding, ngrams=None, head=None)
        return Lookup(replace(self._config, ngrams=None), alone, self._frugal)

    def packet_bytes(self, tokens: int) -> int:
        return 3 * _ALIGNMENT + tokens * (self._embedding.shape[1] + self._heads * self._row_bytes + self._head_bytes)

    def view(self, buffer: torch.Tensor, tokens: int) -> Packet:
        parts, end = [], _ALIGNMENT
        shapes = (tokens, self._embedding.shape[1]), (tokens * self._heads, self._row_bytes), (tokens, self._head_bytes)
        for rows, size in shapes:
            first = end + -end % _ALIGNMENT
            parts.append(buffer[first : (end := first + rows * size)].view(rows, size))
        return Packet(buffer[:4].view(torch.int32), parts[0], parts[1], parts[2 if self._head_table else 0])

    def blank(self, tokens: int, device: torch.device) -> Packet:
        """For a rehearsal."""
        return self.view(torch.empty(self.packet_bytes(tokens), dtype=torch.uint8, device=device), tokens)

    def sample_ids(self, tokens: int) -> Ids:
        """Spread over the vocabulary."""
        return (np.arange(1, tokens + 1) * len(self._embedding) // (tokens + 1)).astype(np.int32)

    def _gather(self, target: Bytes, table: FileTensor, rows: NDArray[np.integer[Any]]) -> list[Future[Any]]:
        return _gather_frugally(target, table, rows) if self._frugal else copying.gather(target, table.data[0], rows)

    def fill(self, packet: Packet, ids: Ids, first: int) -> list[Future[Any]]:
        """Start filling a packet on the host with ids[first:], and return what must be waited for. Spare rows stay."""
        end = min(first + packet.embeddings.shape[0], len(ids))
        packet.start.numpy()[0] = first
        waiting = self._gather(packet.embeddings.numpy()[: end - first], self._table, ids[first:end])
        if self._head_table:
            waiting += self._gather(packet.head_embeddings.numpy()[: end - first], self._head_table, ids[first:end])
        if not (self._hasher and self._ngrams):
            return waiting
        rows = self._hasher.rows(ids, first, end)
        if end - first <= DECODE_ROWS:  # too few for threads, yet each may be a read from the disk
            self._ngrams.table.mapped.prefetch(rows.tolist())
        return waiting + self._gather(packet.ngrams.numpy()[: len(rows)], self._ngrams.table, rows)
