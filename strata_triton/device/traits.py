"""What kind of card a device is, and what it can do."""

from __future__ import annotations

import ctypes
import functools
import re

import torch

from .. import pci
from . import vendor

_DISCRETE_NAME = re.compile(r"\b(A\d\d|B[5-9]\d)\d?[EM]?\b|Data Center")  # B370 and B390 are integrated


def is_integrated(device: torch.device) -> bool:
    """Older releases of torch do not say, and the oldest give no PCI id either."""
    if device.type != "xpu":
        return False
    properties = vendor.properties(device)
    if hasattr(properties, "is_integrated_gpu"):
        return bool(properties.is_integrated_gpu)
    if hasattr(properties, "device_id"):
        return not pci.is_discrete(properties.device_id)
    if unnamed := re.search(r"\[0x([0-9a-fA-F]{4})\]", properties.name):  # a card newer than its driver
        return not pci.is_discrete(int(unnamed[1], 16))
    return not _DISCRETE_NAME.search(properties.name)


def describe(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({vendor.api(device).get_device_name(device)})"


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # torch calls AMD's cards "cuda" too


def overlaps_kernels(device: torch.device) -> bool:
    """Whether a kernel may start before the one ahead of it ends, as on NVIDIA's cards from Hopper on."""
    return is_nvidia(device) and (family(device) == "hopper" or vendor.properties(device).major > 9)


def has_warp_products(device: torch.device) -> bool:
    """Whether one warp can multiply 16 x 16 float16 by itself, as on NVIDIA's cards from Ampere on."""
    return is_nvidia(device) and (family(device) == "hopper" or vendor.properties(device).major >= 8)


def is_intel(device: torch.device) -> bool:
    return family(device) in ("alchemist", "battlemage")


@functools.cache
def family(device: torch.device) -> str:
    """Devices of one family share default kernels. On the CPU, only Triton's interpreter asks."""
    if device.type == "cpu":
        return "interpreter"
    properties = vendor.properties(device)
    if device.type == "xpu":  # Triton uses the matrix unit only where no sub-group is narrower than 16
        has_matrix_unit = properties.has_subgroup_matrix_multiply_accumulate and min(properties.sub_group_sizes) >= 16
        return "battlemage" if has_matrix_unit else "alchemist"
    return "hopper" if is_nvidia(device) and properties.major == 9 else "cuda"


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
