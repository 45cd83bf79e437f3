"""The order of a device's work: the current device, its streams, and points in them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..support.errors import DeviceError
from . import vendor
from .memory import is_out_of_memory


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make `device` the one that kernels launch on, and report a lack of memory as ours."""
    try:
        with api.device(device) if (api := vendor.queues(device)) else contextlib.nullcontext():
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise DeviceError(f"{device} ran out of memory; lower context or prefill, or use a smaller file") from error


def synchronize(device: torch.device) -> None:
    if api := vendor.queues(device):
        api.current_stream(device).synchronize()


class Moment:
    """When the device gets to this point in its queue."""

    def __init__(self, device: torch.device) -> None:
        self._event, self._seconds = None, time.perf_counter()
        if api := vendor.queues(device):
            self._event = api.Event(enable_timing=True)
            self._event.record(api.current_stream(device))

    def milliseconds_to(self, later: Moment) -> float:
        """On the same device, which must have passed both."""
        if self._event is None:
            return (later._seconds - self._seconds) * 1e3
        return float(self._event.elapsed_time(later._event))


class Stopwatch:
    """Times a stretch of a device's queue, however late the host comes to ask. On the CPU, all work is done at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, vendor.queues(device)
        self.began = self._stopped = 0.0  # by the host's clock
        if self._api:
            self._first, self._last = self._api.Event(enable_timing=True), self._api.Event(enable_timing=True)
            self._stream = self._api.current_stream(device)

    def start(self) -> None:
        """The device is idle at this point, so it takes the stream of the last `stop`: torch is slow to look one up."""
        self.began = time.perf_counter()
        if self._api:
            self._first.record(self._stream)

    def stop(self) -> None:
        self._stopped = time.perf_counter()
        if self._api:
            self._stream = self._api.current_stream(self._device)
            self._last.record(self._stream)

    def wait(self) -> float:
        """Wait until the device has passed the stop, and return the seconds from the start to there."""
        if not self._api:
            return self._stopped - self.began
        if self._last.query():
            self._first.synchronize()  # in case the caller has changed its stream
            return max(float(self._first.elapsed_time(self._last)) / 1e3, self._stopped - self.began)
        self._last.synchronize()
        return time.perf_counter() - self.began


class Fence:
    """A point in a device's current stream. On the CPU there is nothing to wait for.

    A caller that has that stream at hand may pass it, since torch is slow to look it up.
    """

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self._device, self._api = device, vendor.queues(device)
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
    return functools.partial(vendor.api(device).set_stream, vendor.api(device).current_stream(device))


class SideStream:
    """A queue whose work runs beside the main one's, on any device.

    While a graph is captured, that work must allocate nothing: on XPU the graph would not own the memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, vendor.queues(device)
        self._stream = self._api.Stream(device, priority=-1) if self._api else None

    @contextlib.contextmanager
    def current(self, after: Fence | None = None) -> Iterator[None]:
        """Queue the block's work here, with this device current. The fence `after` may be another device's."""
        with using(self._device):
            if self._stream is None:
                if after:
                    after.synchronize()
                yield
                return
            previous = self._api.current_stream(self._device)
            try:
                self._api.set_stream(self._stream)
                if after:
                    after.wait(self._stream)
                yield
            finally:
                self._api.set_stream(previous)

    def fence(self) -> Fence:
        """Mark the end of all that has been queued here."""
        return Fence(self._device, self._stream)

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
