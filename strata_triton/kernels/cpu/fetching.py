"""The cache's slots on the CPU, where they keep the file's layout."""

from __future__ import annotations

import ctypes

import torch

from ..expert_shape import Orders, Part


def _copy(orders: Orders, source_offset: int, target_offset: int, size: int) -> None:
    count = int(orders.number[0])
    for source, target in zip(orders.sources[:count].tolist(), orders.targets[:count].tolist(), strict=True):
        ctypes.memmove(target + target_offset, source + source_offset, size)


def fetch_scratch(part: Part, device: torch.device, from_host: bool, background: bool = False) -> None:
    """A plain copy needs none."""


def fetch(
    orders: Orders, part: Part, from_host: bool, background: bool = False, scratch: torch.Tensor | None = None
) -> None:
    _copy(orders, part.raw_offset, part.slot_offset, part.rows * part.row_bytes)


def copy_experts(orders: Orders, size: int, from_host: bool) -> None:
    _copy(orders, 0, 0, size)


def reads_host_memory(device: torch.device, part: Part) -> bool:
    return True
