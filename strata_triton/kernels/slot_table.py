"""The expert cache's slot table, which the device keeps by itself while it decodes, and its eviction policy.

An expert's *heat* stands for the sum of its uses, each halved for every 16 tokens of its age. It is kept as the time at
which one use would weigh as much, so it needs no update while the expert is idle. The coldest expert leaves first.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .expert_shape import CopyList
from .matrices import STEP_ROWS

Integers = NDArray[np.int64]

TICKS = 64  # of the clock, in a token
HALF_LIFE = 16 * TICKS
FIRST_TICK = 1 << 24  # heats below it rank experts that no decode step has used
SLOT_BITS = 20
ABSENT = -1
# Host pointers that are no address: the expert is only in the file, on a helper card, or in RAM that no kernel reads.
# The last says that its slot holds the only copy outside the file, which is then not evicted.
IN_FILE, LENT, PAGEABLE, ONLY_COPY = range(4)
# The places of `SlotTable.counters`. They count ticks, the routes that have missed, and the cold misses.
# Then come what is left over of each part of the CPU's `Split`, and that split itself.
CLOCK, MISSED, COLD, OWED, SAVED, SHARE, ALLOWANCE, ROUNDS, COUNTERS = range(9)
BUSY = 1 << 62  # the key of a slot that must not be taken
WHOLE = 1 << 10  # one expert, where fractions of them are counted
MOST_SAVED = 8  # of an allowance, in experts; so no layer keeps more slots than this busy


def warmed(heat: Any, now: Any, half_life: int = HALF_LIFE) -> Any:
    """Return the heat after one more use.

    The quartic is within 0.03 of log2(1 + 2**-x), and integers come out alike on any device.
    """
    reach = 8 * half_life
    return np.maximum(heat, now) + np.maximum(reach - np.abs(heat - now), 0) ** 4 // (reach**4 // half_life)


def is_address(host_pointers: Integers) -> NDArray[np.bool_]:
    """Return which of these a kernel can fetch from. An address may be negative, since XPU sets the top bit."""
    return np.asarray(host_pointers >> 2 != 0)


def copy_list_length(experts: int, top_k: int, rows: int = STEP_ROWS) -> int:
    """Return the length of each part of a decode step's copy list. It is even, to keep the parts aligned."""
    most = min(max(rows, STEP_ROWS) * top_k, experts)
    return 2 + most + most % 2


def slot_keys(heats: Integers, slots: Integers, host_pointers: Integers) -> Integers:
    """Return the slots' eviction keys: distinct, and least for the next victim. An empty slot's heat is ABSENT."""
    return np.where(host_pointers == ONLY_COPY, BUSY, (heats + 1) << SLOT_BITS | slots)


@dataclass(frozen=True)
class SlotTable:
    """The cache's state, all in int64. Experts are numbered through the layers, and slots through the pools."""

    tables: torch.Tensor  # [layers, 3, experts or one more]: what the matmuls read; see `admit`
    host_pointers: torch.Tensor  # the address of each expert's raw bytes, or why it has none
    slots: torch.Tensor  # each expert's slot, or ABSENT
    heats: torch.Tensor
    addresses: torch.Tensor  # each slot's address
    owners: torch.Tensor  # each slot's expert, or ABSENT
    keys: torch.Tensor
    spares: torch.Tensor  # addresses for a decode step's experts that find every slot taken by the others
    counters: torch.Tensor
    missed: torch.Tensor  # of the last look-up: how many have an address, how many there are, and which, in that order
    sources: torch.Tensor  # their host pointers
    targets: torch.Tensor  # and where they must be put
    later: torch.Tensor  # [layers, 3, ...]: the same three, of the experts that the CPU computed but that get a slot

    @property
    def copy_list(self) -> CopyList:
        return CopyList(self.missed, self.sources, self.targets)


class LayerSlots(NamedTuple):
    """A layer's place in the slot table."""

    layer: int
    first_slot: int  # of its pool
    end_slot: int
    up_offset: int  # in a slot
    down_offset: int
    is_last: bool  # it advances the clock: the last layer that is not looped


class Serving(enum.IntEnum):
    """Who serves a decode step's misses. A *cold* miss is one that no kernel can fetch."""

    KERNELS = 0  # nobody waits for the host; a cold miss is left out and counted, and the step must then be repeated
    HOST = 1  # the host copies the cold misses, in a graph break
    SHARED = 2  # and the CPU computes a share of those in RAM, which takes another


class Split(NamedTuple):
    """How a layer's misses are split between the card and the CPU, in parts of WHOLE.

    The hottest are fetched, and the next ones follow in the background. If the share is the one at which both sides
    end together, a layer with m misses ends soonest when the CPU takes share * (m + 1) of them, rounded down.
    """

    share: int = 0  # the fraction that the CPU computes
    allowance: int = 0  # experts that may follow, for each layer that has gone by
    rounds: bool = False  # each layer takes that number, and leaves no remainder to the next
