"""The way to each vendor's API, for the rest of this package."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import torch


def _api(kind: str) -> Any:
    return {"xpu": torch.xpu, "cuda": torch.cuda}[kind]


def api(device: torch.device) -> Any:
    return _api(device.type)


def queues(device: torch.device) -> Any:
    """The API of its streams and events. The CPU has none: it does all work at once."""
    return None if device.type == "cpu" else api(device)


def count(kind: str) -> int:
    return _api(kind).device_count() if _api(kind).is_available() else 0


def properties(device: torch.device) -> Any:
    return api(device).get_device_properties(device)


@functools.cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def torch_build() -> str:
    builds = {"XPU": torch.xpu._is_compiled(), "ROCm": torch.version.hip, "CUDA": torch.version.cuda}
    return next((name for name, present in builds.items() if present), "CPU")
