"""The expert cache's books, which the device keeps by itself while it decodes, and the policy that they follow.

An expert's *heat* stands for the sum of its uses, each halved for every 16 tokens of its age. It is kept as the time at
which one use would weigh as much, so it needs no update while the expert is idle. The coldest expert leaves first.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .expert_shape import Orders

Integers = NDArray[np.int64]

TICKS = 64  # of the clock, in a token
HALF_LIFE = 16 * TICKS
FIRST_TICK = 1 << 24  # heats below it rank experts that no decode step has used
SLOT_BITS = 20
ABSENT = -1


def warmed(heat: Any, now: Any, half_life: int = HALF_LIFE) -> Any:
    """After one more use. The quartic is within 0.03 of log2(1 + 2**-x), and integers come out alike on any device."""
    reach = 8 * half_life
    return np.maximum(heat, now) + np.maximum(reach - np.abs(heat - now), 0) ** 4 // (reach**4 // half_life)


def slot_keys(heats: Integers, slots: Integers) -> Integers:
    """Distinct, and least for the slot to take next. An empty slot's heat is ABSENT."""
    return (heats + 1) << SLOT_BITS | slots


@dataclass(frozen=True)
class Directory:
    """All int64. Experts are numbered through the layers, and slots through the pools."""

    tables: torch.Tensor  # [layers, 3, experts or one more]: what the products read; stale for an absent expert
    homes: torch.Tensor  # each expert's raw bytes, if the device can read them
    slots: torch.Tensor  # each expert's, or ABSENT
    heats: torch.Tensor
    addresses: torch.Tensor  # each slot's
    owners: torch.Tensor  # its expert, or ABSENT
    keys: torch.Tensor
    spares: torch.Tensor  # addresses for a window's experts that find every slot taken by the others
    counters: torch.Tensor  # the clock, and the routes that have missed
    missed: torch.Tensor  # of the last window: how many experts, a gap, and which
    sources: torch.Tensor  # their homes
    targets: torch.Tensor  # and where they must be put

    @property
    def orders(self) -> Orders:
        return Orders(self.missed, self.sources, self.targets)


class Place(NamedTuple):
    """A layer in the directory."""

    layer: int
    first_slot: int  # of its pool
    end_slot: int
    up_offset: int  # in a slot
    down_offset: int
    is_last: bool  # it winds the clock
