"""The cache's slots on the CPU, where they keep the file's layout."""

from __future__ import annotations

import ctypes

import torch

from ..expert_shape import CopyList, Part


def _copy(copy_list: CopyList, source_offset: int, target_offset: int, size: int) -> None:
    count = int(copy_list.number[0])
    for source, target in zip(copy_list.sources[:count].tolist(), copy_list.targets[:count].tolist(), strict=True):
        ctypes.memmove(target + target_offset, source + source_offset, size)


def fetch_scratch(part: Part, device: torch.device, from_host: bool, background: bool = False) -> None:
    """A plain copy needs no scratch memory."""


def fetch(
    copy_list: CopyList, part: Part, from_host: bool, background: bool = False, scratch: torch.Tensor | None = None
) -> None:
    _copy(copy_list, part.raw_offset, part.slot_offset, part.rows * part.row_bytes)


def write_back(copy_list: CopyList, part: Part, to_host: bool) -> None:
    _copy(copy_list, part.slot_offset, part.raw_offset, part.rows * part.row_bytes)


def copy_experts(copy_list: CopyList, size: int, from_host: bool) -> None:
    _copy(copy_list, 0, 0, size)
