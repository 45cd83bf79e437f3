"""The cache's slots on the CPU, where they keep the file's layout."""

from __future__ import annotations

import ctypes

import torch

from ..expert_shape import Orders, Part


def fetch(orders: Orders, part: Part, from_host: bool) -> None:
    count = int(orders.number[0])
    for source, target in zip(orders.sources[:count].tolist(), orders.targets[:count].tolist(), strict=True):
        ctypes.memmove(target + part.slot_offset, source + part.raw_offset, part.rows * part.row_bytes)


def reads_host_memory(device: torch.device, part: Part) -> bool:
    return True
