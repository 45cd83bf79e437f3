"""The machine that `plan` plans for: this one, or one that the user describes, with its memory and its rates."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .. import device as devices
from ..modelfile import ModelFile, hub
from ..modelfile.reading import OpenFile
from ..options import LoadOptions
from ..runtime.planner.machine import Machine
from ..runtime.planner.speeds import ASSUMED, disk_rate
from ..support import host
from ..support.errors import DeviceError
from ..support.sizes import MIB

_TRIAL_FILE_BYTES = 128 * MIB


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
            return disk_rate(file.shards)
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


def _rate_of_a_trial_file(folder: Path) -> float | None:
    """Time the disk that a download would go to."""
    if not hasattr(os, "O_DIRECT"):
        return None
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:  # it has no name, so a killed process leaves nothing
            trial.write(os.urandom(_TRIAL_FILE_BYTES))  # some file systems would compress zeros
            trial.flush()
            os.fsync(trial.fileno())
            return disk_rate([OpenFile(Path(f"/proc/self/fd/{trial.fileno()}"))])
    except OSError:  # the folder is read-only, or its disk is full
        return None
