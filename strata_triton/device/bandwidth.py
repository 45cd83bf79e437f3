"""The rates of a card's memory, of its bus and of the host's RAM, by copies that need no kernel of ours."""

from __future__ import annotations

import time

import torch

from ..support.sizes import MIB
from .memory import release_cached
from .pinning import host_buffer, release_pinned
from .streams import Moment, synchronize, using

_TIMED_BYTES, _TIMED_COPIES = 128 * MIB, 8  # more than any card's cache holds
_RAM_BYTES, _RAM_READS = 384 * MIB, 4  # and than most processors' caches
_MATMUL_SIDE, _MATMULS = 768, 6


def vram_rate(device: torch.device) -> float:
    """Return the bytes that a copy within the card reads and writes in a second."""
    with using(device):
        # The bytes are random, since Arc compresses zeros.
        rate = 2 * _copy_rate(torch.empty(_TIMED_BYTES, dtype=torch.uint8, device=device).random_(), device)
        release_cached(device)
    return rate


def bus_rate(device: torch.device) -> float:
    """Return the bytes that reach the card from pinned memory in a second."""
    with using(device):
        rate = _copy_rate(host_buffer((_TIMED_BYTES,), torch.uint8, device).fill_(1), device)
        release_cached(device)
        release_pinned(device)
    return rate


def _copy_rate(source: torch.Tensor, device: torch.device) -> float:
    target, moments = torch.empty(len(source), dtype=torch.uint8, device=device), []
    for _ in range(_TIMED_COPIES):
        target.copy_(source, non_blocking=True)
        moments.append(Moment(device))
    synchronize(device)
    return 1e3 * len(source) / min(map(Moment.milliseconds_to, moments, moments[1:]))


def matmul_rate() -> float:
    """Return the weights that all the cores multiply in a second, in float32."""
    square, seconds = torch.ones(_MATMUL_SIDE, _MATMUL_SIDE, device="cpu"), []
    for _ in range(_MATMULS):
        began = time.perf_counter()
        torch.mm(square, square)
        seconds.append(time.perf_counter() - began)
    return _MATMUL_SIDE**3 / min(seconds)


def ram_rate() -> float:
    """Return the bytes that all the cores read from RAM in a second."""
    with using(torch.device("cpu")):
        numbers, seconds = torch.ones(_RAM_BYTES // 4, device="cpu"), []
    for _ in range(_RAM_READS):
        began = time.perf_counter()
        numbers.sum()
        seconds.append(time.perf_counter() - began)
    return _RAM_BYTES / min(seconds)
