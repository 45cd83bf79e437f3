"""Two cards made of ordinary memory. Work runs at once, but each access is checked as if it had been queued.

Every stream has a vector clock, so an access that no wait has ordered is found however the timing falls.
"""

import contextlib
import functools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from strata_triton import device as devices
from strata_triton.device import vendor
from strata_triton.kernels import cpu
from strata_triton.runtime.planner import cards as planner_cards

HOST = "host"
_COPIES = ("copy_", "to", "_foreach_copy_")


class Stream:
    def __init__(self, cards, index):
        self._cards, self.index, self.clock = cards, index, Counter()

    def synchronize(self):
        self._cards.host |= self.clock


class Event:
    def __init__(self, cards):
        self._cards, self._clock, self._asked = cards, Counter(), False

    def record(self, stream):
        self._clock, self._asked = stream.clock.copy(), False

    def wait(self, stream):
        if (stream := stream or self._cards.current_stream()) is not self._cards.heedless:
            stream.clock |= self._clock

    def synchronize(self):
        self._cards.host |= self._clock

    def elapsed_time(self, later):
        return 0.0

    def query(self):
        """The card is behind at the first look."""
        passed, self._asked = self._asked, True
        if passed:
            self.synchronize()
        return passed


class Access(NamedTuple):
    stream: Stream
    tick: int
    first: int
    end: int
    writes: bool


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


class TwoCards(TorchFunctionMode):
    """It stands in for a vendor's API too. A `heedless` stream ignores what it is told to wait for."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.faults, self.host, self.heedless, self.launches = set(), Counter(), None, Counter()
        self._current, self._streams = 0, [Stream(self, 0), Stream(self, 1)]
        self._owners, self._kept, self._pending = {}, [], []
        find_card, host_buffer = planner_cards._find_card, devices.host_buffer

        def second(*arguments):
            found = find_card(*arguments)
            return found._replace(machine=replace(found.machine, name="cpu:1"))

        monkeypatch.setattr(planner_cards, "_find_card", second)
        monkeypatch.setattr(vendor, "queues", lambda device: self)
        monkeypatch.setattr(devices, "host_buffer", lambda *given: self._own(host_buffer(*given), HOST))
        for name in ("expert_rows", "combine", "linear", "fetch", "add_norm", "choose_experts"):
            monkeypatch.setattr(cpu, name, functools.partial(self._launch, name, getattr(cpu, name)))

    def Stream(self, device, priority):
        return Stream(self, device.index or 0)

    def Event(self, enable_timing=False):
        return Event(self)

    def current_stream(self, device=None):
        return self._streams[self._current if device is None else device.index or 0]

    def set_stream(self, stream):
        self._streams[stream.index], self._current = stream, stream.index  # as in torch, the device follows

    @contextlib.contextmanager
    def device(self, device):
        previous, self._current = self._current, device.index or 0
        try:
            yield
        finally:
            self._current = previous

    def _own(self, tensor, owner):
        self._kept.append(tensor)  # so that no address is used twice
        self._owners[_storage(tensor)] = owner
        return tensor

    def _cards_of(self, tensors):
        return {self._owners.get(_storage(tensor), HOST) for tensor in tensors if tensor.numel()} - {HOST}

    def _access(self, name, stream, reads, writes):
        """By the host if there is no stream."""
        if stream:
            stream.clock |= self.host
            stream.clock[stream] += 1
        clock = stream.clock if stream else self.host
        self._pending = [earlier for earlier in self._pending if earlier.tick > self.host[earlier.stream]]
        unordered = [earlier for earlier in self._pending if earlier.tick > clock[earlier.stream]]
        for (first, end), writing in [*((extent, False) for extent in reads), *((extent, True) for extent in writes)]:
            if any((writing or other.writes) and first < other.end and other.first < end for other in unordered):
                self.faults.add(f"{name} does not wait")
            if stream:
                self._pending.append(Access(stream, clock[stream], first, end, writing))

    def _launch(self, name, kernel, *arguments):
        """Kernels run on the current device, wherever their tensors are."""
        given, card = _tensors(arguments), self._current
        if self._cards_of(given) - {card}:
            self.faults.add(f"{name} runs on the wrong device")
        self.launches[name, card] += 1
        result = kernel(*arguments)
        reads = [_extent(tensor) for tensor in given]
        if name == "fetch":
            copy_list, part = arguments[:2]
            starts = [source + part.raw_offset for source in copy_list.sources[: int(copy_list.number[0])].tolist()]
            reads += [(start, start + part.rows * part.row_bytes) for start in starts]
        self._access(
            name, self.current_stream(), reads, [_extent(self._own(value, card)) for value in _tensors(result)]
        )
        return result

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        if name == "to" and isinstance(arguments[1], torch.device):
            keywords = keywords | {"copy": True}
        result, given = function(*arguments, **keywords), _tensors([arguments, keywords])
        cards, known = self._cards_of(given), {_storage(tensor) for tensor in given}
        if name in ("numpy", "cpu"):
            for card in cards:
                self._streams[card].synchronize()
            self._access(name, None, [], [_extent(given[0])] * (not cards))
            return result
        new = [tensor for tensor in _tensors(result) if _storage(tensor) not in known]
        written = _tensors(arguments[0] if name.endswith("_") and not name.endswith("__") else keywords.get("out"))
        asked = next((value for value in (*arguments, *keywords.values()) if isinstance(value, torch.device)), None)
        for tensor in new:  # a tensor's own `device` has lost its number
            if asked is not None and (asked.index or name == "to"):
                self._own(tensor, asked.index or 0)
            elif cards or asked is not None:
                self._own(tensor, min(cards, default=self._current))
        if (written := written + new * ("empty" not in name)) and (cards := cards | self._cards_of(new)):
            self._queue(name, cards, given, written, keywords)
        return result

    def _queue(self, name, cards, given, written, keywords):
        """Torch uses each tensor's own device. It orders a copy between two with the current stream of both."""
        if len(cards) > 1 and name not in _COPIES:
            self.faults.add(f"{name} mixes two devices")
        streams = [self._streams[card] for card in cards]
        streams[0].clock |= streams[-1].clock
        self._access(name, streams[0], map(_extent, given), map(_extent, written))
        streams[-1].clock |= streams[0].clock
        if name in _COPIES and not keywords.get("non_blocking") and not all(self._cards_of([value]) for value in given):
            streams[0].synchronize()
