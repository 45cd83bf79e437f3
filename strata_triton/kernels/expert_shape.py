"""Where an expert's three matrices lie in its bytes: on the host, in the file's layout, and in a slot of the cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..support.ggml_types import GgmlType
from .formats.layouts import STRIP
from .matrices import Matrices, padded_columns, stored_bytes

_LINE = 128  # bytes that a card reads from the bus at once

ExpertPass = Sequence[Matrices]  # gate, up and down, with some of a layer's experts present


class Part(NamedTuple):
    kind: GgmlType
    rows: int
    columns: int
    raw_offset: int
    slot_offset: int

    @property
    def row_bytes(self) -> int:
        return self.kind.size_of([padded_columns(self.columns)])


@dataclass(frozen=True)
class ExpertShape:
    parts: tuple[Part, ...]  # gate, up, down
    file_bytes: int
    raw_bytes: int
    slot_bytes: int

    @classmethod
    def of(cls, matrices: Sequence[tuple[GgmlType, int, int]], repacked: bool) -> ExpertShape:
        """Lay out matrices of these types, rows and columns.

        If the slots hold strips, the raw form is padded to whole ones too.
        """
        parts, raw, slot = [], 0, 0
        for kind, rows, columns in matrices:
            parts.append(Part(kind, rows, columns, raw, slot))
            raw += (rows + -rows % STRIP * repacked) * parts[-1].row_bytes
            slot = slot + stored_bytes(kind, rows, columns) if repacked else raw
        in_file = sum(kind.size_of([rows, columns]) for kind, rows, columns in matrices)
        return cls(tuple(parts), in_file, raw + -raw % _LINE * repacked, slot + -slot % _LINE * repacked)

    @property
    def largest_bytes(self) -> int:
        return max(self.raw_bytes, self.slot_bytes)

    @functools.cached_property
    def halves(self) -> tuple[tuple[Part, ...], tuple[Part, ...]]:
        """The parts that the first and the second matmul read. Gate and up of one type count as one matrix."""
        gate, up, down = self.parts
        joined = gate._replace(rows=gate.rows + up.rows)
        return (joined,) if gate.kind == up.kind and gate.rows % STRIP == 0 else (gate, up), (down,)

    @property
    def fetched_parts(self) -> tuple[Part, ...]:
        """The parts of both halves, in order."""
        first, second = self.halves
        return first + second

    def tables_for(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        """A row of addresses for each of gate, up and down, from those of the experts' slots."""
        return slots + np.array([[part.slot_offset] for part in self.parts])

    def matrices(self, tables: torch.Tensor, present: torch.Tensor | None = None) -> ExpertPass:
        return [Matrices(*part[:3], table, (), present) for part, table in zip(self.parts, tables, strict=True)]


class Arriving(NamedTuple):
    """A decode step's missing experts, which are crossing the bus on another stream."""

    before_down: Callable[[], None]  # makes later work wait for their down matrices
    before_gate_up: Callable[[], None] | None = None  # likewise; without it, those have arrived
    missed: torch.Tensor | None = None  # with it: the slot table's list of them
    first: int = 0  # the number that the layer's first expert has there


class CopyList(NamedTuple):
    """The experts to fetch. All three tensors are int64, on the device."""

    number: torch.Tensor  # its first element is how many there are
    sources: torch.Tensor  # addresses of their raw forms
    targets: torch.Tensor  # addresses of their slots

    @staticmethod
    def packed(sources: NDArray[np.int64], targets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Pack a copy list as three rows, which stay aligned as the compiled kernels expect."""
        rows = np.full((3, len(sources) + 2 - len(sources) % 2), len(sources))
        rows[1:, : len(sources)] = sources, targets
        return rows


def address_of(tensor: torch.Tensor) -> int:
    """Return a tensor's address as an int64 holds it: XPU sets the top bit."""
    return (tensor.data_ptr() + (1 << 63)) % (1 << 64) - (1 << 63)


def addresses_in(rows: torch.Tensor) -> NDArray[np.int64]:
    """Return the address of each row of a matrix of bytes."""
    return address_of(rows) + np.arange(len(rows), dtype=np.int64) * rows.stride(0)
