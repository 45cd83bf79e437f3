"""How fast a device and a disk are, by trials that need no kernel of ours, and so can come before the plan."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import device as devices
from ...modelfile.reading import LONGEST_READ, OpenFile
from ...support.sizes import GIB
from ...support.threads import ThreadPool
from .machine import Machine

# A desktop with a mid-range card on PCIe 3.0 x16 or 4.0 x8, two channels of DDR4, and an NVMe disk.
ASSUMED = {"vram": 400e9, "bus": 12e9, "ram": 40e9, "disk": 2.5e9, "cores": 8}
_WEIGHTS_PER_BYTE = 25  # that a card multiplies in a prompt while its memory moves one byte, as an H100 does
_DISK_THREADS, _DISK_TRIALS = 8, 3


class Network(NamedTuple):
    """The way to a worker."""

    round_trip: float  # seconds
    rate: float  # bytes in a second

    def __str__(self) -> str:
        return f"a round trip takes {round(1e3 * self.round_trip, 2):g} ms, at {round(8e-9 * self.rate, 2):g} Gbit/s"


class Speeds(NamedTuple):
    """A device's rates for each second. The defaults are a mid-range card's."""

    memory: float = ASSUMED["vram"]  # bytes
    bus: float = ASSUMED["bus"]  # bytes from RAM
    matmul: float = _WEIGHTS_PER_BYTE * ASSUMED["vram"]  # weights, in a prompt
    cores: float = 0  # if it is the CPU

    @classmethod
    def of(cls, machine: Machine) -> Speeds:
        if not machine.on_gpu:
            from ...kernels.cpu import workers  # late, since it loads numba

            return cls(ram := devices.ram_rate(), ram, devices.matmul_rate(), workers.physical_cores())
        if not machine.present or machine.vram < GIB:  # the trials need room
            return cls()
        memory = devices.vram_rate(device := torch.device(machine.name))
        return cls(memory, devices.bus_rate(device), _WEIGHTS_PER_BYTE * memory)


def disk_rate(shards: Sequence[OpenFile]) -> float | None:
    """Time reads from all over a file. Without direct reads there is no figure, since the page cache would answer."""
    file, count = max(shards, key=lambda shard: shard.size), _DISK_TRIALS * _DISK_THREADS
    if not file.has_direct_reads or file.size < count * LONGEST_READ:
        return None
    rooms, stride, rates = [memoryview(bytearray(LONGEST_READ)) for _ in range(_DISK_THREADS)], file.size // count, []
    with ThreadPool(_DISK_THREADS, "disk") as threads:
        for trial in range(_DISK_TRIALS):
            offsets, began = range(trial * stride, count * stride, _DISK_TRIALS * stride), time.perf_counter()
            list(threads.map(lambda offset, room: file.read_into(offset, [room], direct=True), offsets, rooms))
            rates.append(_DISK_THREADS * LONGEST_READ / (time.perf_counter() - began))
    return statistics.median(rates)
