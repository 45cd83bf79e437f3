"""The Intel GPUs that the operating system knows of, whether or not torch sees them."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

_BUS, _NODES = Path("/sys/bus/pci/devices"), Path("/dev/dri")
_DISPLAY_CLASS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
_DISCRETE = re.compile("56..|4f8.|e2..|0bd.")  # Alchemist twice, Battlemage, Max


class IntelGpu(NamedTuple):
    device_id: int
    render_nodes: tuple[Path, ...] | None = None  # on Linux; empty if no kernel driver has taken the card

    def __str__(self) -> str:
        return f"8086:{self.device_id:04x}"


def is_discrete(device_id: int) -> bool:
    return bool(_DISCRETE.fullmatch(f"{device_id:04x}"))


def intel_gpus() -> list[IntelGpu]:
    """Discrete ones first. Under WSL there are none to see."""
    found = _from_the_registry() if sys.platform == "win32" else _from_sysfs()
    return sorted(found, key=lambda gpu: not is_discrete(gpu.device_id))


def _from_sysfs() -> list[IntelGpu]:
    found = []
    for folder in sorted(_BUS.glob("*")):
        with contextlib.suppress(OSError, ValueError):
            vendor, kind, device_id = (int((folder / name).read_bytes(), 16) for name in ("vendor", "class", "device"))
            if vendor == 0x8086 and kind >> 16 == 3:
                found.append(IntelGpu(device_id, tuple(_NODES / node.name for node in folder.glob("drm/renderD*"))))
    return found


def _from_the_registry() -> list[IntelGpu]:
    found: list[IntelGpu] = []
    if sys.platform == "win32":
        import winreg

        for number in range(32):
            name = rf"{_DISPLAY_CLASS}\{number:04}"
            with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
                hardware = str(winreg.QueryValueEx(key, "MatchingDeviceId")[0])
                if match := re.search("ven_8086&dev_([0-9a-f]{4})", hardware.lower()):
                    found.append(IntelGpu(int(match[1], 16)))
    return found
