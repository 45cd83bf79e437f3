"""What two processes on one machine need to work together: a card each, and memory that both can reach."""

from __future__ import annotations

import ctypes
import mmap
import os
import secrets
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from . import vendor
from .pinning import pin_in_place
from .streams import using
from .traits import is_nvidia, reaches

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS


def seeing_only(device: torch.device, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a process whose only card of this kind is `device`."""
    if device.type == "cpu":
        return dict(environment)
    variable = "ZE_AFFINITY_MASK" if device.type == "xpu" else "CUDA_VISIBLE_DEVICES"
    if device.type == "cuda" and not is_nvidia(device) and "HIP_VISIBLE_DEVICES" in environment:
        variable = "HIP_VISIBLE_DEVICES"
    # Our own numbers count within the list that this process was given.
    visible = environment[variable].split(",")[device.index] if environment.get(variable) else str(device.index)
    others = {name: value for name, value in environment.items() if name != "ONEAPI_DEVICE_SELECTOR"}
    return others | {variable: visible.strip()}


def identity(device: torch.device) -> str:
    """Name a card alike in every process. An older torch knows only the model of an Intel card."""
    if device.type == "cpu":
        return "cpu"
    properties = vendor.properties(device)
    return str(getattr(properties, "uuid", properties.name))


def may_share_directly(main: torch.device, other: torch.device) -> bool:
    """Whether a process on the `other` device may be able to open a buffer on the main one."""
    return (main.type == "cpu" or is_nvidia(main)) and reaches(main, other)


class _CardHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def _call_driver(name: str, *arguments: Any) -> None:
    if error := getattr(vendor.cuda_driver(), name)(*arguments):
        raise RuntimeError(f"{name} gives CUDA error {error}")


class SharedBuffer:
    """Bytes on the host or on NVIDIA's cards, which another process opens by their `handle`, a dict of plain values.

    They have no name in any folder, so nothing is left behind, and a small /dev/shm is no limit. Torch's own sharing
    has both faults, and never frees a card's memory whose reader was killed.
    """

    bytes: torch.Tensor
    handle: dict[str, Any]
    is_pinned = False  # it is on the host, and a graph may copy to and from it

    @classmethod
    def on_host(cls, size: int, device: torch.device) -> SharedBuffer:
        """Make a buffer that `device` copies to and from."""
        buffer = cls()
        if sys.platform == "win32":
            name = f"strata_triton-{secrets.token_hex(16)}"
        else:
            descriptor = ctypes.CDLL(None).memfd_create(b"strata_triton", _CLOSE_ON_EXEC)  # some Pythons lack os's
            weakref.finalize(buffer, os.close, descriptor)
            os.ftruncate(descriptor, size)
            name = f"/proc/{os.getpid()}/fd/{descriptor}"
        buffer._map({"name": name, "size": size}, device)
        return buffer

    @classmethod
    def on_card(cls, size: int, device: torch.device) -> SharedBuffer:
        """Make a buffer in the device's own memory. Raises RuntimeError if the driver will not share it."""
        if device.type == "cpu":
            return cls.on_host(size, device)
        buffer, handle, base = cls(), _CardHandle(), ctypes.c_uint64()
        with using(device):
            buffer.bytes = torch.zeros(size, dtype=torch.uint8, device=device)
            address = buffer.bytes.data_ptr()
            _call_driver("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(address))
            _call_driver("cuIpcGetMemHandle", ctypes.byref(handle), base)
        buffer.handle = {"card": bytes(handle).hex(), "offset": address - base.value, "size": size}
        return buffer

    @classmethod
    def opened(cls, handle: dict[str, Any], device: torch.device) -> SharedBuffer:
        """Open another process's buffer. One on a card counts as this device's, and only copies may touch it."""
        buffer = cls()
        if "card" not in handle:
            buffer._map(handle, device)
            return buffer
        base, theirs = ctypes.c_uint64(), _CardHandle.from_buffer_copy(bytes.fromhex(handle["card"]))
        with using(device):
            empty = torch.zeros(1, dtype=torch.uint8, device=device)  # which gives this thread the driver's context
            _call_driver("cuIpcOpenMemHandle_v2", ctypes.byref(base), theirs, _LAZY_PEER_ACCESS)
        storage = torch._C._construct_storage_from_data_pointer(base.value + handle["offset"], device, handle["size"])
        buffer.bytes, buffer.handle = empty.set_(storage), handle
        weakref.finalize(buffer, vendor.cuda_driver().cuIpcCloseMemHandle, base).atexit = False
        return buffer

    def _map(self, handle: dict[str, Any], device: torch.device) -> None:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, handle["size"], tagname=handle["name"])
        else:
            with open(handle["name"], "r+b") as file:  # noqa: PTH123
                pages = mmap.mmap(file.fileno(), handle["size"])
        self.bytes, self.handle = torch.frombuffer(pages, dtype=torch.uint8), handle
        self.is_pinned = device.type == "cpu" or pin_in_place(self, self.bytes, device)
