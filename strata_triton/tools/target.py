"""The machine that `plan` plans for: this one, or one that the user describes, with its memory and its rates."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .. import device as devices
from ..modelfile import ModelFile, hub
from ..modelfile.reading import LONGEST_READ, OpenFile
from ..options import LoadOptions
from ..runtime.planner.machine import Machine
from ..support import host
from ..support.errors import DeviceError
from ..support.sizes import MIB
from ..support.threads import ThreadPool

# A desktop with a mid-range card on PCIe 3.0 x16 or 4.0 x8, two channels of DDR4, and an NVMe disk.
ASSUMED = {"vram": 400e9, "bus": 12e9, "ram": 40e9, "disk": 2.5e9, "cores": 8}
_TRIAL_FILE_BYTES, _DISK_THREADS, _DISK_TRIALS = 128 * MIB, 8, 3


@dataclass(frozen=True)
class Found:
    value: float
    source: str  # "stated", "measured" or "assumed"


class Target:
    """A rate is measured only when an estimate first needs it."""

    def __init__(
        self, options: LoadOptions, machine_ram: int | None = None, stated: Mapping[str, float] | None = None
    ) -> None:
        """With `machine_ram`, the host is another one, so nothing of this one's is measured."""
        self.machine, self._is_other_host = _machine(options), machine_ram is not None
        if machine_ram is not None:
            ram = host.ram_of_a_desktop(machine_ram)
            self.machine = replace(self.machine, ram=ram, vram=self.machine.vram if self.machine.on_gpu else ram.free)
        self._stated = dict(stated or {}) | ({"cores": options.threads} if options.threads else {})
        self.has_avx512 = not self._is_other_host and torch.backends.cpu.get_cpu_capability() == "AVX512"
        self.rates: dict[str, Found] = {}  # those that have been used

    def rate(self, file: ModelFile, name: str) -> float:
        """Return a rate for running this file. It is the `Rate` of an estimate."""
        if name not in self.rates:
            if name in self._stated:
                self.rates[name] = Found(self._stated[name], "stated")
            elif measured := self._measure(file, name):
                self.rates[name] = Found(measured, "measured")
            else:
                self.rates[name] = Found(ASSUMED[name], "assumed")
        return self.rates[name].value

    def _measure(self, file: ModelFile, name: str) -> float | None:
        if name in ("vram", "bus"):
            measure = devices.vram_rate if name == "vram" else devices.bus_rate
            return measure(torch.device(self.machine.name)) if self.machine.present else None
        if self._is_other_host:
            return None
        if name == "cores":
            from ..kernels.cpu import workers  # late, since it loads numba

            return workers.physical_cores()
        if name == "ram":
            return devices.ram_rate()
        if file.is_downloaded:
            return _read_rate(max(file.shards, key=lambda shard: shard.size))
        return _rate_of_a_trial_file(hub.cache_disk())


def _machine(options: LoadOptions) -> Machine:
    """Return this machine, unless `vram` is given for a card that it lacks."""
    asked = str(options.device).strip().lower()
    try:
        device = devices.resolve(options.device)
    except DeviceError as error:
        if options.vram is None:
            raise DeviceError(f"{error}; or give --vram to plan for a card that is not here") from error
        return Machine.imagined(asked.partition(":")[0], options.vram, options.ram)
    if options.vram is None or asked.startswith("cpu"):
        return Machine.of(device)
    if device.type == "cpu":
        return Machine.imagined("cuda", options.vram, options.ram)  # whose driver takes more
    if options.vram > 1.1 * devices.capabilities(device)["vram_mib"] * 2**20:  # a card has a little under its name
        return Machine.imagined(device.type, options.vram, options.ram)
    return Machine.of(device)


def _read_rate(file: OpenFile) -> float | None:
    """Time reads from all over a file. Without direct reads there is no figure, since the page cache would answer."""
    count = _DISK_TRIALS * _DISK_THREADS
    if not file.has_direct_reads or file.size < count * LONGEST_READ:
        return None
    rooms, stride, rates = [memoryview(bytearray(LONGEST_READ)) for _ in range(_DISK_THREADS)], file.size // count, []
    with ThreadPool(_DISK_THREADS, "disk") as threads:
        for trial in range(_DISK_TRIALS):
            offsets, began = range(trial * stride, count * stride, _DISK_TRIALS * stride), time.perf_counter()
            list(threads.map(lambda offset, room: file.read_into(offset, [room], direct=True), offsets, rooms))
            rates.append(_DISK_THREADS * LONGEST_READ / (time.perf_counter() - began))
    return statistics.median(rates)


def _rate_of_a_trial_file(folder: Path) -> float | None:
    """Time the disk that a download would go to."""
    if not hasattr(os, "O_DIRECT"):
        return None
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:  # it has no name, so a killed process leaves nothing
            trial.write(os.urandom(_TRIAL_FILE_BYTES))  # some file systems would compress zeros
            trial.flush()
            os.fsync(trial.fileno())
            return _read_rate(OpenFile(Path(f"/proc/self/fd/{trial.fileno()}")))
    except OSError:  # the folder is read-only, or its disk is full
        return None
