"""A made-up machine in a folder: its PCI bus, render nodes, programs, headers and installed packages."""

from importlib import metadata

from strata_triton.support import installation, pci


class Machine:
    """It starts as a sound XPU installation, with no card."""

    def __init__(self, folder, monkeypatch):
        self.packages = {"torch": "2.13.0+xpu", "triton-xpu": "3.7.2"}
        self.programs, self.libraries = {"g++", "ocloc"}, {"ze_loader", "igc", "igdfcl"}
        self.header = folder / "include/level_zero/ze_api.h"
        self.header.parent.mkdir(parents=True)
        self.header.touch()
        (folder / "include/Python.h").touch()
        self._folder = folder
        for name in ("CXX", "ZE_PATH", "LEVEL_ZERO_V1_SDK_PATH", "CPATH", "CPLUS_INCLUDE_PATH", "INCLUDE"):
            monkeypatch.delenv(name, raising=False)
        for name in installation.DEVICE_FILTERS:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(pci, "_BUS", folder / "bus")
        monkeypatch.setattr(pci, "_NODES", folder / "dri")
        monkeypatch.setattr(pci, "_from_the_registry", pci._from_sysfs)
        monkeypatch.setattr(installation, "_SYSTEM_HEADERS", [folder / "include"])
        monkeypatch.setattr(installation, "_triton_folder", lambda: folder if "triton-xpu" in self.packages else None)
        monkeypatch.setattr(installation.sysconfig, "get_path", lambda name: folder / "include")
        monkeypatch.setattr(installation.shutil, "which", lambda name: name if name in self.programs else None)
        monkeypatch.setattr(
            installation.ctypes.util, "find_library", lambda name: name if name in self.libraries else None
        )
        monkeypatch.setattr(metadata, "version", self._version)

    def _version(self, name):
        if name not in self.packages:
            raise metadata.PackageNotFoundError(name)
        return self.packages[name]

    def plug_in(self, device_id, vendor=0x8086, kind=0x030000, driver=True):
        """Returns its render node."""
        number = len(list(self._folder.glob("bus/*")))
        slot, node = self._folder / f"bus/{number}", self._folder / f"dri/renderD{128 + number}"
        slot.mkdir(parents=True)
        for name, value in [("vendor", vendor), ("class", kind), ("device", device_id)]:
            (slot / name).write_text(f"{value:#06x}\n")
        if driver:
            (slot / "drm" / node.name).mkdir(parents=True)
            node.parent.mkdir(exist_ok=True)
            node.touch()
        return node
