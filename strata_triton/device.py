"""Everything that differs between XPU, CUDA and the CPU. No other module names a vendor's torch API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import mmap
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from . import copying, host, installation, pci
from .errors import ArgumentError, DeviceError, reason_for

_log = logging.getLogger(__name__)

_KINDS = ("xpu", "cuda")
_DISCRETE_NAME = re.compile(r"\b(A\d\d|B[5-9]\d)\d?[EM]?\b|Data Center")  # B370 and B390 are integrated
_ALCHEMIST_ALLOCATION = (4 << 30) - (4 << 20)  # it refuses 4 GiB, and torch rounds a request up
_ASSUMED_FREE = 0.9  # of a card that does not say; a desktop may have the rest


def _api(kind: str) -> Any:
    return {"xpu": torch.xpu, "cuda": torch.cuda}[kind]


def _queues(device: torch.device) -> Any:
    """The API of its streams and events. The CPU has none: it does all work at once."""
    return None if device.type == "cpu" else _api(device.type)


def _count(kind: str) -> int:
    return _api(kind).device_count() if _api(kind).is_available() else 0


def _properties(device: torch.device) -> Any:
    return _api(device.type).get_device_properties(device)


def torch_build() -> str:
    builds = {"XPU": torch.xpu._is_compiled(), "ROCm": torch.version.hip, "CUDA": torch.version.cuda}
    return next((name for name, present in builds.items() if present), "CPU")


def gpus() -> list[torch.device]:
    return [torch.device(kind, index) for kind in _KINDS for index in range(_count(kind))]


def why_no_xpu() -> list[installation.Fault]:
    return installation.why_no_xpu(torch.__version__, torch_build())


def arc_is_unseen() -> bool:
    """Whether the machine has a discrete Intel card that torch cannot use."""
    return not _count("xpu") and any(pci.is_discrete(gpu.device_id) for gpu in pci.intel_gpus())


def resolve(name: str | torch.device) -> torch.device:
    """A device that exists. "auto" prefers a discrete card, and then XPU to CUDA; the CPU comes last."""
    text = str(name).strip().lower()
    if text == "auto" and (present := gpus()):
        return _best(present)
    if text == "auto" and arc_is_unseen():
        _log.warning("running on the CPU, since %s", installation.advice(why_no_xpu()))
    if text in ("auto", "cpu", "cpu:0"):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"(xpu|cuda)(?::([0-9]{1,3}))?", text)):
        raise ArgumentError(f"device must be 'auto', 'cpu', 'xpu:N' or 'cuda:N', not {name!r}")
    kind, count = match[1], _count(match[1])
    if count == 0 and kind == "xpu":
        raise DeviceError(f"there is no xpu device; {installation.advice(why_no_xpu())}; or use device 'cpu'")
    if count == 0:
        raise DeviceError(
            f"torch {torch.__version__} finds no cuda device: "
            "install NVIDIA's driver and a CUDA build of torch, or use device 'cpu'"
        )
    if match[2] is None:
        return _best([torch.device(kind, index) for index in range(count)])
    if int(match[2]) >= count:
        raise DeviceError(f"there is no {text}; choose from {kind}:0 to {kind}:{count - 1}")
    return torch.device(kind, int(match[2]))


def _best(present: list[torch.device]) -> torch.device:
    """Among equals, the one that the program has made current."""
    return min(
        present,
        key=lambda gpu: (is_integrated(gpu), _KINDS.index(gpu.type), gpu.index != _api(gpu.type).current_device()),
    )


def is_integrated(device: torch.device) -> bool:
    """Older releases of torch do not say, and the oldest give no PCI id either."""
    if device.type != "xpu":
        return False
    properties = _properties(device)
    if hasattr(properties, "is_integrated_gpu"):
        return bool(properties.is_integrated_gpu)
    if hasattr(properties, "device_id"):
        return not pci.is_discrete(properties.device_id)
    if unnamed := re.search(r"\[0x([0-9a-fA-F]{4})\]", properties.name):  # a card newer than its driver
        return not pci.is_discrete(int(unnamed[1], 16))
    return not _DISCRETE_NAME.search(properties.name)


def describe(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else f"{device} ({_api(device.type).get_device_name(device)})"


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # torch calls AMD's cards "cuda" too


def overlaps_kernels(device: torch.device) -> bool:
    """Whether a kernel may start before the one ahead of it ends, as on NVIDIA's cards from Hopper on."""
    return is_nvidia(device) and (family(device) == "hopper" or _properties(device).major > 9)


def has_warp_products(device: torch.device) -> bool:
    """Whether one warp can multiply 16 x 16 float16 by itself, as on NVIDIA's cards from Ampere on."""
    return is_nvidia(device) and (family(device) == "hopper" or _properties(device).major >= 8)


def is_intel(device: torch.device) -> bool:
    return family(device) in ("alchemist", "battlemage")


@functools.cache
def family(device: torch.device) -> str:
    """Devices of one family share default kernels. On the CPU, only Triton's interpreter asks."""
    if device.type == "cpu":
        return "interpreter"
    properties = _properties(device)
    if device.type == "xpu":  # Triton uses the matrix unit only where no sub-group is narrower than 16
        has_matrix_unit = properties.has_subgroup_matrix_multiply_accumulate and min(properties.sub_group_sizes) >= 16
        return "battlemage" if has_matrix_unit else "alchemist"
    return "hopper" if is_nvidia(device) and properties.major == 9 else "cuda"


@functools.cache
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def name_and_driver(device: torch.device) -> tuple[str, str]:
    if device.type == "cpu":
        return "interpreter", "none"
    properties = _properties(device)
    if device.type == "xpu":
        return properties.name, properties.driver_version
    if not is_nvidia(device):
        return properties.name, f"HIP {torch.version.hip}"
    version = ctypes.c_int()  # torch does not tell
    _cuda_driver().cuDriverGetVersion(ctypes.byref(version))
    return properties.name, f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def capabilities(device: torch.device) -> dict[str, Any]:
    """What a bug report should say of a GPU."""
    properties, (name, driver) = _properties(device), name_and_driver(device)
    memory = _reported_memory(device)
    facts = {
        "device": str(device), "name": name, "driver": driver, "family": family(device),
        "integrated": is_integrated(device), "vram_mib": properties.total_memory >> 20,
        "free_mib": memory and memory[0] >> 20, "graphs": _graph_type(device) is not None,
    }  # fmt: skip
    if device.type != "xpu":
        return facts | {"compute_capability": f"{properties.major}.{properties.minor}"}
    return facts | {
        "matrix_unit": properties.has_subgroup_matrix_multiply_accumulate,
        "block_loads": properties.has_subgroup_2d_block_io,
        "float64": properties.has_fp64,
        "sub_group_sizes": list(properties.sub_group_sizes),
    }


class Moment:
    """When the device gets to this point in its queue."""

    def __init__(self, device: torch.device) -> None:
        self._event, self._seconds = None, time.perf_counter()
        if api := _queues(device):
            self._event = api.Event(enable_timing=True)
            self._event.record(api.current_stream(device))

    def milliseconds_to(self, later: Moment) -> float:
        """On the same device, which must have passed both."""
        if self._event is None:
            return (later._seconds - self._seconds) * 1e3
        return float(self._event.elapsed_time(later._event))


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and Intel's runtime raise a plain RuntimeError."""
    signs = ("can't allocate memory", "OUT_OF_DEVICE_MEMORY", "OUT_OF_HOST_MEMORY")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make `device` the one that kernels launch on, and report a lack of memory as ours."""
    try:
        with api.device(device) if (api := _queues(device)) else contextlib.nullcontext():
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceError(f"{device} ran out of memory; lower context or prefill, or use a smaller file") from error


def synchronize(device: torch.device) -> None:
    if api := _queues(device):
        api.current_stream(device).synchronize()


def reaches(first: torch.device, second: torch.device) -> bool:
    """Whether each can copy straight into the other's memory. An older torch cannot say for Intel's cards."""
    if first.type != second.type:
        return False
    if first == second or first.type == "cpu":
        return True
    ask = getattr(_api(first.type), "can_device_access_peer", None)
    return bool(ask and ask(first.index, second.index) and ask(second.index, first.index))


def _reported_memory(device: torch.device) -> tuple[int, int] | None:
    """Free and total bytes by the driver, unless it does not say or cannot be right, as happens on Arc."""
    api = _api(device.type)
    try:
        free, total = map(int, api.mem_get_info(device))
    except RuntimeError:
        return None
    if device.type == "xpu":
        capacity = _properties(device).total_memory  # a few percent under the driver's total
        if not (0 < free < total - api.memory_reserved(device) and 0.8 * capacity <= total <= 1.2 * capacity):
            return None
    return free, total


def free_bytes(device: torch.device) -> int:
    """Memory that could be allocated now."""
    if device.type == "cpu":
        return host.ram(with_swap=True).free
    release_cached(device)
    capacity, held = _properties(device).total_memory, _api(device.type).memory_reserved(device)
    if memory := _reported_memory(device):
        return int(min(memory[0], capacity - held))
    free = max(int(_ASSUMED_FREE * capacity - held), 0)
    _log.warning(
        "the driver gives no believable free memory for %s, so %.1f GiB are assumed; close what else uses the card",
        device,
        free / 2**30,
    )
    return free


def used_vram_bytes(device: torch.device) -> int | None:
    """All that is in use on the card, as its driver counts. Torch keeps what it once needed, so this is a peak."""
    memory = None if device.type == "cpu" else _reported_memory(device)
    return None if memory is None else memory[1] - memory[0]


def largest_allocation(device: torch.device) -> int:
    return _ALCHEMIST_ALLOCATION if family(device) == "alchemist" else sys.maxsize


def check_allocation(size: int, device: torch.device, what: str, remedy: str) -> None:
    if size > largest_allocation(device):
        raise DeviceError(
            f"{what} would take {size / 2**30:.1f} GiB, but {device} allows under 4 GiB in one piece; {remedy}"
        )


def release_cached(device: torch.device) -> int:
    """Returns the bytes that went back to the driver."""
    if device.type == "cpu":
        return 0
    api = _api(device.type)
    before = api.memory_reserved(device)
    api.empty_cache()
    return int(before - api.memory_reserved(device))


def reserve(size: int, device: torch.device) -> None:
    """Leave one block in torch's cache, for the next allocations to be cut from without gaps.

    Alone, each is rounded up to 2 or 20 MiB, which can add 1% to a model. On Arc a large block is the greater risk.
    """
    if device.type == "cuda" or (device.type == "xpu" and size < _ALCHEMIST_ALLOCATION):
        with contextlib.suppress(torch.OutOfMemoryError):  # pieces may still fit
            torch.empty(size, dtype=torch.uint8, device=device)


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy to and from without waiting, unless the system will pin no more."""
    try:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    except RuntimeError:
        pageable = torch.empty(shape, dtype=dtype, device="cpu")
        _warn_of_pageable_buffers()
        return pageable


@functools.cache
def _warn_of_pageable_buffers() -> None:
    _log.warning("no more memory can be pinned, so some copies are slower; lower ram to leave room for buffers")


def _pins_in_place(device: torch.device) -> bool:
    """Whether memory that is pinned afterwards has the same address on the card. Under Windows it may not."""
    answer, attribute = ctypes.c_int(), 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    if device.type == "cuda" and is_nvidia(device):
        _cuda_driver().cuDeviceGetAttribute(ctypes.byref(answer), attribute, device.index)
    return bool(answer.value)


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
            with using(self._device):
                if error := int(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), len(self.bytes), 3)):
                    with contextlib.suppress(RuntimeError):
                        torch.zeros(1, device=self._device)  # the next launch would report the error again
                    raise RuntimeError(f"CUDA error {error}")
            weakref.finalize(self, _unlock, self.bytes).atexit = False
        return self.bytes


def _unlock(pages: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())


def release_pinned(device: torch.device) -> None:
    """Hand back the pinned memory that torch keeps for reuse, where torch has a way."""
    empty = getattr(torch.accelerator, "empty_host_cache", None) or getattr(torch._C, "_host_emptyCache", None)
    if device.type != "cpu" and empty:
        empty()


class Fence:
    """A point in a device's current stream. On the CPU there is nothing to wait for.

    A caller that has that stream at hand may pass it, since torch is slow to look it up.
    """

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self._device, self._api = device, _queues(device)
        self._event = self._api.Event() if self._api else None
        self.renew(stream)

    def renew(self, stream: Any = None) -> None:
        """Move it to the stream's present end."""
        if self._event is not None:
            self._event.record(self._api.current_stream(self._device) if stream is None else stream)

    def is_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self, stream: Any = None) -> None:
        """Make the current stream wait, but not the host."""
        if self._event is not None:
            self._event.wait(stream)

    def synchronize(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def stream_adopter(device: torch.device) -> Callable[[], None]:
    """For another thread to call, after which it queues its work on this thread's device and stream."""
    if device.type == "cpu":
        return lambda: None
    return functools.partial(_api(device.type).set_stream, _api(device.type).current_stream(device))


class SideStream:
    """A queue whose work runs beside the main one's, on any device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, _queues(device)
        self._stream = self._api.Stream(device, priority=-1) if self._api else None

    def run(self, work: Callable[[], object], after: Fence | None = None) -> Fence:
        """Queue `work` here, with this device current, and return its end. `after` may be another device's."""
        with using(self._device):
            if self._stream is None:
                if after:
                    after.synchronize()
                work()
                return Fence(self._device)
            previous = self._api.current_stream(self._device)
            try:
                self._api.set_stream(self._stream)
                if after:
                    after.wait(self._stream)
                work()
                return Fence(self._device, self._stream)
            finally:
                self._api.set_stream(previous)

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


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


Work = Callable[[], None]


class Captured(NamedTuple):
    run: Work  # a graph's replay, or else the work itself
    fault: str = ""  # why a GPU has no graph of it


def _graph_type(device: torch.device) -> Any:
    return getattr(_api(device.type), "XPUGraph" if device.type == "xpu" else "CUDAGraph", None)


def _capture_options(device: torch.device) -> dict[str, str]:
    """By default, CUDA fails a capture if another thread uses the card meanwhile."""
    return {"capture_error_mode": "thread_local"} if device.type == "cuda" else {}


def capture(work: Work, device: torch.device, is_faithful: Callable[[Work], bool]) -> Captured:
    """`work` as a graph, if `is_faithful` accepts its replay: on XPU, Triton's launches may escape the recording."""
    if device.type == "cpu":
        return Captured(work)
    if (graph_type := _graph_type(device)) is None:
        return Captured(work, f"torch {torch.__version__} has no XPU graphs, which came with 2.11")
    work()  # so that its kernels are compiled
    synchronize(device)
    api = _api(device.type)
    previous = api.current_stream(device)
    try:
        graph = graph_type()
        with api.graph(graph, stream=api.Stream(device), **_capture_options(device)):
            work()
        faithful = is_faithful(graph.replay)
    except Exception as error:
        api.set_stream(previous)  # torch leaves its own one current when a capture fails
        if is_out_of_memory(error):
            raise
        return Captured(work, f"a graph cannot be captured ({reason_for(error)})")
    return Captured(graph.replay) if faithful else Captured(work, "a replayed graph differs from an eager run")


def has_graphs(device: torch.device) -> bool:
    return device.type != "cpu" and _graph_type(device) is not None


class SegmentRecorder:
    """Captures work as a series of graphs. All share their memory, so no two series may be replayed at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, _api(device.type)
        self._pool, self._stream = self._api.graph_pool_handle(), self._api.Stream(device)
        self._graphs: list[Any] = []

    def _begin(self) -> None:
        self._graphs.append(_graph_type(self._device)())
        self._graphs[-1].capture_begin(pool=self._pool, **_capture_options(self._device))

    def cut(self) -> None:
        """For the work to call, where one graph is to end and the next to begin."""
        self._graphs[-1].capture_end()
        self._begin()

    def record(self, work: Work) -> tuple[list[Work], str]:
        """The graphs' replays, or else why there are none. The work's kernels must be compiled."""
        synchronize(self._device)
        previous, self._graphs = self._api.current_stream(self._device), []
        try:
            self._api.set_stream(self._stream)
            self._begin()
            try:
                work()
            finally:
                self._graphs[-1].capture_end()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return [], f"a graph cannot be captured ({reason_for(error)})"
        finally:
            self._api.set_stream(previous)
        return [graph.replay for graph in self._graphs], ""
