"""The GPUs that the operating system knows of, whether or not torch sees them."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

_BUS, _NODES = Path("/sys/bus/pci/devices"), Path("/dev/dri")
_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
INTEL, NVIDIA, AMD = 0x8086, 0x10DE, 0x1002
VENDORS = {INTEL: "Intel", NVIDIA: "NVIDIA", AMD: "AMD"}
_CARDS = {
    INTEL: re.compile("56..|4f8.|e2..|0bd."),  # Alchemist twice, Battlemage, Max
    NVIDIA: re.compile("1[ef]..|[2-9]..."),  # from Turing on
    AMD: re.compile("7[3-5].."),  # from RDNA on; the processors' own graphics have lower ids
}


class Gpu(NamedTuple):
    vendor: int
    device_id: int
    render_nodes: tuple[Path, ...] | None = None  # on Linux; empty if no kernel driver has taken the card

    def __str__(self) -> str:
        return f"{self.vendor:04x}:{self.device_id:04x}"

    @property
    def is_card(self) -> bool:
        """Whether the GPU is discrete, and new enough for the kernels."""
        return bool(_CARDS[self.vendor].fullmatch(f"{self.device_id:04x}"))


def gpus(*vendors: int) -> list[Gpu]:
    """List the GPUs of these vendors, with the cards first. Under WSL there are none to see."""
    found = _from_the_registry() if sys.platform == "win32" else _from_sysfs()
    return sorted((gpu for gpu in found if gpu.vendor in vendors), key=lambda gpu: not gpu.is_card)


def _from_sysfs() -> list[Gpu]:
    found = []
    for folder in sorted(_BUS.glob("*")):
        with contextlib.suppress(OSError, ValueError):
            vendor, kind, device_id = (int((folder / name).read_bytes(), 16) for name in ("vendor", "class", "device"))
            if kind >> 16 == 3:
                found.append(Gpu(vendor, device_id, tuple(_NODES / node.name for node in folder.glob("drm/renderD*"))))
    return found


def _from_the_registry() -> list[Gpu]:
    found: list[Gpu] = []
    if sys.platform == "win32":
        import winreg

        for number in range(32):
            name = rf"{_DISPLAY_CLASS}\{number:04}"
            with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
                hardware = str(winreg.QueryValueEx(key, "MatchingDeviceId")[0])
                if match := re.search("ven_([0-9a-f]{4})&dev_([0-9a-f]{4})", hardware.lower()):
                    found.append(Gpu(int(match[1], 16), int(match[2], 16)))
    return found
