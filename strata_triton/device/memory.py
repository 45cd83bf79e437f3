"""A device's own memory: how much is free, how large a piece may be, and what torch keeps of it."""

from __future__ import annotations

import contextlib
import logging
import sys

import torch

from ..support import host
from ..support.errors import DeviceError
from . import vendor
from .traits import family

_log = logging.getLogger(__name__)

_ALCHEMIST_ALLOCATION = (4 << 30) - (4 << 20)  # it refuses 4 GiB, and torch rounds a request up
_ASSUMED_FREE = 0.9  # of a card that does not say; a desktop may have the rest


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and Intel's runtime raise a plain RuntimeError."""
    signs = ("can't allocate memory", "OUT_OF_DEVICE_MEMORY", "OUT_OF_HOST_MEMORY")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def reported_memory(device: torch.device) -> tuple[int, int] | None:
    """Free and total bytes by the driver, unless it does not say or cannot be right, as happens on Arc."""
    api = vendor.api(device)
    try:
        free, total = map(int, api.mem_get_info(device))
    except RuntimeError:
        return None
    if device.type == "xpu":
        capacity = vendor.properties(device).total_memory  # a few percent under the driver's total
        if not (0 < free < total - api.memory_reserved(device) and 0.8 * capacity <= total <= 1.2 * capacity):
            return None
    return free, total


def free_bytes(device: torch.device) -> int:
    """Memory that could be allocated now."""
    if device.type == "cpu":
        return host.ram(with_swap=True).free
    release_cached(device)
    capacity, held = vendor.properties(device).total_memory, vendor.api(device).memory_reserved(device)
    if memory := reported_memory(device):
        return int(min(memory[0], capacity - held))
    free = max(int(_ASSUMED_FREE * capacity - held), 0)
    _log.warning(
        "the driver gives no believable free memory for %s, so %.1f GiB are assumed; close what else uses the card",
        device,
        free / 2**30,
    )
    return free


def used_vram_bytes(device: torch.device) -> int | None:
    """All that is in use on the card, as its driver counts. Torch keeps what it once needed, so this is a peak."""
    memory = None if device.type == "cpu" else reported_memory(device)
    return None if memory is None else memory[1] - memory[0]


def largest_allocation(device: torch.device) -> int:
    return _ALCHEMIST_ALLOCATION if family(device) == "alchemist" else sys.maxsize


def check_allocation(size: int, device: torch.device, what: str, remedy: str) -> None:
    if size > largest_allocation(device):
        raise DeviceError(
            f"{what} would take {size / 2**30:.1f} GiB, but {device} allows under 4 GiB in one piece; {remedy}"
        )


def release_cached(device: torch.device) -> int:
    """Returns the bytes that went back to the driver."""
    if device.type == "cpu":
        return 0
    api = vendor.api(device)
    before = api.memory_reserved(device)
    api.empty_cache()
    return int(before - api.memory_reserved(device))


def reserve(size: int, device: torch.device) -> None:
    """Leave one block in torch's cache, for the next allocations to be cut from without gaps.

    Alone, each is rounded up to 2 or 20 MiB, which can add 1% to a model. On Arc a large block is the greater risk.
    """
    if device.type == "cuda" or (device.type == "xpu" and size < _ALCHEMIST_ALLOCATION):
        with contextlib.suppress(torch.OutOfMemoryError):  # pieces may still fit
            torch.empty(size, dtype=torch.uint8, device=device)
