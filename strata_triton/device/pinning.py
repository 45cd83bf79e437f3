"""Host memory that a card can reach, and copies that go through it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import mmap
import sys
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from ..support import copying
from . import vendor
from .streams import using
from .traits import is_nvidia

_log = logging.getLogger(__name__)


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy to and from without waiting, unless the system will pin no more."""
    try:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    except RuntimeError:
        pageable = torch.empty(shape, dtype=dtype, device="cpu")
        warn_of_pageable_buffers()
        return pageable


@functools.cache
def warn_of_pageable_buffers() -> None:
    _log.warning("no more memory can be pinned, so some copies are slower; lower ram to leave room for buffers")


def _pins_in_place(device: torch.device) -> bool:
    """Whether memory that is pinned afterwards has the same address on the card. Under Windows it may not."""
    answer, attribute = ctypes.c_int(), 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    if device.type == "cuda" and is_nvidia(device):
        vendor.cuda_driver().cuDeviceGetAttribute(ctypes.byref(answer), attribute, device.index)
    return bool(answer.value)


def pinned_size(size: int, device: torch.device) -> int:
    """Return the host memory that `HostPages` of this size take."""
    return size if device.type == "cpu" or _pins_in_place(device) else 1 << (size - 1).bit_length()


class HostPages:
    """Host memory to fill and then pin. Where it can, it avoids torch's, which is rounded up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._in_place = device, _pins_in_place(device)
        if device.type != "cpu" and not self._in_place:
            self.bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            return
        pages = mmap.mmap(-1, size, **({} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}))
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # they are faulted in, and pinned, several times faster
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)

    def lock(self) -> torch.Tensor:
        """The bytes, which stay pinned while this object lives. Raises RuntimeError if the driver refuses."""
        if self._in_place:
            _lock(self, self.bytes, self._device)
        return self.bytes


def pin_in_place(owner: object, pages: torch.Tensor, device: torch.device) -> bool:
    """Pin mapped memory for as long as `owner` lives, and return whether that has worked. Only NVIDIA's driver can."""
    if not _pins_in_place(device):
        return False
    try:
        _lock(owner, pages, device)
    except RuntimeError:
        warn_of_pageable_buffers()
        return False
    return True


def _lock(owner: object, pages: torch.Tensor, device: torch.device) -> None:
    with using(device):
        if error := int(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), len(pages), 3)):
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=device)  # the next launch would report the error again
            raise RuntimeError(f"CUDA error {error}")
    weakref.finalize(owner, _unlock, pages).atexit = False


def _unlock(pages: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())


def release_pinned(device: torch.device) -> None:
    """Hand back the pinned memory that torch keeps for reuse, where torch has a way."""
    empty = getattr(torch.accelerator, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None)
    if device.type != "cpu" and empty:
        empty()


def upload(array: NDArray[np.uint8], device: torch.device) -> torch.Tensor:
    """A contiguous copy on the device of [matrices, rows, row bytes], which may be strided and read-only."""
    staging = host_buffer(array.shape, torch.uint8, device)
    copying.copy(staging.numpy(), array)
    return staging.to(device)


def send(numbers: NDArray[np.int64], device: torch.device, out: torch.Tensor | None = None) -> torch.Tensor:
    """A copy on the device, which the host does not wait for."""
    held = host_buffer(numbers.shape, torch.int64, device)
    np.copyto(held.numpy(), numbers)
    return held.to(device, non_blocking=True) if out is None else out.copy_(held, non_blocking=True)
