"""A device and its host, as the memory that a plan may count on."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace

import torch

from ... import device as devices
from ...kernels.backend import runs_triton
from ...support import host
from ...support.sizes import GIB, MIB

# The driver's own context, with our kernels and graphs. NVIDIA's is an H100's 870; Intel's is a guess.
_DRIVER_BYTES = {"cuda": 896 * MIB, "xpu": 384 * MIB, "cpu": 0}
_STARTED_BYTES = {"cuda": 512 * MIB, "xpu": 256 * MIB, "cpu": 0}  # of that, before any kernel is loaded
# For other programs to grow into. An overfilled Arc hangs the host.
_RESERVE_BYTES = {"cuda": 512 * MIB, "xpu": 3 * GIB // 2, "cpu": 0}


@dataclass(frozen=True)
class Machine:
    """The free memory of one device and of the host, measured before the load or stated by the user."""

    name: str
    kind: str  # the device's type
    vram: int  # what other programs leave to this model; for the CPU, that is RAM
    ram: host.Ram
    repacked: bool = True  # weights are copied into the kernels' layout, and not used in the mapped file
    shares_ram: bool = False  # the device's memory is the host's
    largest_allocation: int = sys.maxsize
    present: bool = True  # `plan` may ask about a card that is not here
    taken: int = sys.maxsize  # of the card's memory, by any program; so much if that is not known

    @classmethod
    def of(cls, device: torch.device) -> Machine:
        vram = devices.free_bytes(device) + _STARTED_BYTES[device.type]  # asking has started the driver
        shares_ram, largest = device.type == "cpu" or devices.is_integrated(device), devices.largest_allocation(device)
        machine = cls(str(device), device.type, vram, host.ram(), runs_triton(device), shares_ram, largest)
        return machine if (taken := devices.used_vram_bytes(device)) is None else replace(machine, taken=taken)

    @classmethod
    def imagined(cls, kind: str, vram: int, ram: int | None) -> Machine:
        """Make up a card with `vram` free. Its host is this one, or one that has `ram` free if that is given."""
        card = cls("a card that is not here", kind, vram + _RESERVE_BYTES[kind], host.ram(), present=False)
        return card if ram is None else replace(card, ram=card.ram._replace(free=sys.maxsize))

    @property
    def on_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def driver_bytes(self) -> int:
        return _DRIVER_BYTES[self.kind]

    @property
    def usual_reserve(self) -> int:
        return _RESERVE_BYTES[self.kind]
