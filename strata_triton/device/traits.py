"""What kind of card a device is, and what it can do."""

from __future__ import annotations

import ctypes
import functools
import re

import torch

from ..support import pci
from . import vendor

_DISCRETE_NAME = re.compile(r"\b(A\d\d|B[5-9]\d)\d?[EM]?\b|Data Center")  # B370 and B390 are integrated
_WITHOUT_MATRIX_UNIT = (0x0BD4,)  # the Max 1550VG; Intel's other GPUs with sub-groups from 16 lanes up all have one
_OLDEST_NVIDIA = 7, 5


def pci_id(device: torch.device) -> int | None:
    """Of an Intel GPU. The oldest releases of torch have it only in the name of a card newer than its driver."""
    properties = vendor.properties(device)
    if hasattr(properties, "device_id"):
        return int(properties.device_id)
    unnamed = re.search(r"\[0x([0-9a-fA-F]{4})\]", properties.name)
    return int(unnamed[1], 16) if unnamed else None


def is_integrated(device: torch.device) -> bool:
    """Older releases of torch do not say."""
    if device.type != "xpu":
        return False
    properties = vendor.properties(device)
    if hasattr(properties, "is_integrated_gpu"):
        return bool(properties.is_integrated_gpu)
    if (device_id := pci_id(device)) is not None:
        return not pci.Gpu(pci.INTEL, device_id).is_card
    return not _DISCRETE_NAME.search(properties.name)


def describe(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({vendor.api(device).get_device_name(device)})"


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # torch calls AMD's cards "cuda" too


def is_too_old(device: torch.device) -> bool:
    return is_nvidia(device) and _capability(device) < _OLDEST_NVIDIA


def _capability(device: torch.device) -> tuple[int, int]:
    properties = vendor.properties(device)
    return properties.major, properties.minor


def overlaps_kernels(device: torch.device) -> bool:
    """Whether a kernel may start before the one ahead of it ends, as on NVIDIA's cards from Hopper on."""
    return is_nvidia(device) and _capability(device) >= (9, 0)


def has_warp_products(device: torch.device) -> bool:
    """Whether one warp can multiply 16 x 16 float16 by itself, as on NVIDIA's cards from Ampere on."""
    return is_nvidia(device) and _capability(device) >= (8, 0)


def is_intel(device: torch.device) -> bool:
    return family(device) in ("alchemist", "battlemage")


@functools.cache
def family(device: torch.device) -> str:
    """Devices of one family share default kernels. On the CPU, only Triton's interpreter asks."""
    if device.type == "cpu":
        return "interpreter"
    return _intel_family(device) if device.type == "xpu" else _cuda_family(device)


def _intel_family(device: torch.device) -> str:
    """Triton uses a matrix unit only where no sub-group is narrower than 16 lanes.

    Torch's own flag for that unit is of no use here: it is False wherever `ocloc` is not installed.
    """
    is_wide = min(vendor.properties(device).sub_group_sizes) >= 16
    return "battlemage" if is_wide and pci_id(device) not in _WITHOUT_MATRIX_UNIT else "alchemist"


def _cuda_family(device: torch.device) -> str:
    if not is_nvidia(device):
        return "rocm"
    major, _ = _capability(device)
    return "turing" if major < 8 else "hopper" if major == 9 else "cuda"


def name_and_driver(device: torch.device) -> tuple[str, str]:
    if device.type == "cpu":
        return "interpreter", "none"
    properties = vendor.properties(device)
    if device.type == "xpu":
        return properties.name, properties.driver_version
    if not is_nvidia(device):
        return properties.name, f"HIP {torch.version.hip}"
    version = ctypes.c_int()  # torch does not tell
    vendor.cuda_driver().cuDriverGetVersion(ctypes.byref(version))
    return properties.name, f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def reaches(first: torch.device, second: torch.device) -> bool:
    """Whether each can copy straight into the other's memory. An older torch cannot say for Intel's cards."""
    if first.type != second.type:
        return False
    if first == second or first.type == "cpu":
        return True
    ask = getattr(vendor.api(first), "can_device_access_peer", None)
    return bool(ask and ask(first.index, second.index) and ask(second.index, first.index))
