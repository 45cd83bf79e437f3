"""Everything that differs between XPU, CUDA and the CPU. No other module names a vendor's torch API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from .errors import ArgumentError, DeviceError

_log = logging.getLogger(__name__)

_REMEDIES = {
    "xpu": "install Intel's GPU driver and the XPU build of torch "
    "(pip install torch --index-url https://download.pytorch.org/whl/xpu)",
    "cuda": "install NVIDIA's driver and a CUDA build of torch",
}


def _api(kind: str) -> Any:
    return {"xpu": torch.xpu, "cuda": torch.cuda}[kind]


def _count(kind: str) -> int:
    return _api(kind).device_count() if _api(kind).is_available() else 0


def resolve(name: str | torch.device) -> torch.device:
    """A device that exists. "auto" prefers XPU, then CUDA, then the CPU."""
    text = str(name).strip().lower()
    if text == "auto":
        text = next((kind for kind in _REMEDIES if _count(kind)), "cpu")
    if text in ("cpu", "cpu:0"):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"(xpu|cuda)(?::([0-9]{1,3}))?", text)):
        raise ArgumentError(f"device must be 'auto', 'cpu', 'xpu:N' or 'cuda:N', not {name!r}")
    kind, count = match[1], _count(match[1])
    if count == 0:
        raise DeviceError(f"torch {torch.__version__} finds no {kind} device: {_REMEDIES[kind]}, or use device 'cpu'")
    index = _api(kind).current_device() if match[2] is None else int(match[2])
    if index >= count:
        raise DeviceError(f"there is no {text}; choose from {kind}:0 to {kind}:{count - 1}")
    return torch.device(kind, index)


def describe(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({_api(device.type).get_device_name(device)})"


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # torch calls AMD's cards "cuda" too


@functools.cache
def family(device: torch.device) -> str:
    """Devices of one family share default kernels. On the CPU, only Triton's interpreter asks."""
    if device.type == "cpu":
        return "interpreter"
    properties = _api(device.type).get_device_properties(device)
    if device.type == "xpu":  # Triton uses the matrix unit only where no sub-group is narrower than 16
        has_matrix_unit = properties.has_subgroup_matrix_multiply_accumulate and min(properties.sub_group_sizes) >= 16
        return "battlemage" if has_matrix_unit else "alchemist"
    return "hopper" if is_nvidia(device) and properties.major == 9 else "cuda"


def name_and_driver(device: torch.device) -> tuple[str, str]:
    if device.type == "cpu":
        return "interpreter", "none"
    properties = _api(device.type).get_device_properties(device)
    if device.type == "xpu":
        return properties.name, properties.driver_version
    if not is_nvidia(device):
        return properties.name, f"HIP {torch.version.hip}"
    version = ctypes.c_int()  # torch does not tell
    ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return properties.name, f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


class Moment:
    """When the device gets to this point in its queue."""

    def __init__(self, device: torch.device) -> None:
        self._event, self._seconds = None, time.perf_counter()
        if device.type != "cpu":
            self._event = _api(device.type).Event(enable_timing=True)
            self._event.record()

    def milliseconds_to(self, later: Moment) -> float:
        """The device must have passed both."""
        if self._event is None:
            return (later._seconds - self._seconds) * 1e3
        return float(self._event.elapsed_time(later._event))


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make `device` the one that kernels launch on, and report a lack of memory as ours."""
    try:
        with contextlib.nullcontext() if device.type == "cpu" else _api(device.type).device(device):
            yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise DeviceError(f"{device} ran out of memory; lower context or prefill, or use a smaller file") from error


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        _api(device.type).current_stream(device).synchronize()


def free_bytes(device: torch.device) -> int | None:
    """Memory that could be allocated now, or None if the driver does not say."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available + psutil.swap_memory().free)
    release_cached(device)
    try:
        return int(_api(device.type).mem_get_info(device)[0])
    except RuntimeError:  # some Arc drivers lack the query
        return None


def used_vram_bytes(device: torch.device) -> int | None:
    """All that is in use on the card, as its driver counts. Torch keeps what it once needed, so this is a peak."""
    if device.type == "cpu":
        return None
    try:
        free, total = _api(device.type).mem_get_info(device)
    except RuntimeError:
        return None
    return int(total - free)


def release_cached(device: torch.device) -> None:
    if device.type != "cpu":
        _api(device.type).empty_cache()


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy to and from without waiting."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


def upload(array: NDArray[np.uint8], device: torch.device) -> torch.Tensor:
    """A contiguous copy on the device. `array` may be a strided view of a read-only mapping."""
    staging = host_buffer(array.shape, torch.uint8, device)
    np.copyto(staging.numpy(), array)
    return staging.to(device)


@functools.cache
def _warn_of_no_graphs() -> None:
    _log.warning("torch %s has no XPU graphs, so decoding is slower; upgrade to 2.11 or later", torch.__version__)


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`step` as a graph to replay. It runs once first, so that its kernels are compiled."""
    if device.type == "cpu":
        return step
    api = _api(device.type)
    graph_type = getattr(api, "XPUGraph" if device.type == "xpu" else "CUDAGraph", None)
    if graph_type is None:
        _warn_of_no_graphs()
        return step
    step()
    synchronize(device)
    graph = graph_type()
    # By default, CUDA fails a capture if another thread uses the card meanwhile.
    options = {"capture_error_mode": "thread_local"} if device.type == "cuda" else {}
    with api.graph(graph, stream=api.Stream(device), **options):
        step()
    replay: Callable[[], None] = graph.replay
    return replay
