"""The order of a device's work: the current device, its streams, and points in them."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..support.errors import DeviceError
from . import vendor
from .memory import is_out_of_memory

_before_wait: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("before_wait", default=None)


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


@contextlib.contextmanager
def before_waits(callback: Callable[[], None]) -> Iterator[None]:
    """Have this thread's `synchronize` call `callback` first, while the device still has work."""
    token = _before_wait.set(callback)
    try:
        yield
    finally:
        _before_wait.reset(token)


def synchronize(device: torch.device) -> None:
    if callback := _before_wait.get():
        callback()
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
