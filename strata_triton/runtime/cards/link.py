"""The way to a further card and back. The main card never waits for it: the host does, and not for ever."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence

import torch

from ... import device as devices
from ...device import phases
from ...support.errors import DeviceError, reason_for
from ...support.sizes import MIB

_log = logging.getLogger(__name__)

PATIENCE = 60.0  # seconds, for work that takes milliseconds
_SPINNING = 2e-3  # seconds before the host sleeps between two looks
_STAGED_BYTES = 16 * MIB  # at a time, so that the second hop runs beside the first
_TESTED = ((0, 1), (3, 4093), (4096, 1 << 16), (1 << 17, 8 * MIB + 5))  # offsets and sizes

Copy = tuple[torch.Tensor, torch.Tensor]  # a target and its source, both flat bytes


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0], non_blocking=True)
    else:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=True)


def _in_rounds(copies: Sequence[Copy]) -> Iterator[list[Copy]]:
    own, size = list[Copy](), 0
    for target, source in copies:
        for part in zip(target.split(_STAGED_BYTES), source.split(_STAGED_BYTES), strict=True):
            if size >= _STAGED_BYTES:
                yield own
                own, size = [], 0
            own.append(part)
            size += len(part[0])
    yield own


class Lane:
    """One direction, with a stream at each end."""

    def __init__(self, name: str, source: torch.device, target: torch.device) -> None:
        self._name, self.ends, self.is_direct = name, (source, target), False
        self.streams = devices.SideStream(source), devices.SideStream(target)

    def _hop(self, end: int, name: str, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        with phases.lane(f"{self._name}, {name}", self.ends[end]):
            phases.begin("copy")
            _copy(targets, sources)

    def move(self, copies: Sequence[Copy], staging: torch.Tensor, after: devices.Fence) -> devices.Fence:
        """Returns the arrival. Until then the caller keeps the tensors, and leaves the pinned `staging` alone."""
        leaving, arriving = self.streams
        if self.is_direct:  # torch orders a copy between cards with the current stream of each
            direct = functools.partial(self._hop, 0, "direct", *zip(*copies, strict=True))
            return arriving.run(lambda: leaving.run(direct, after).wait())
        for own in _in_rounds(copies):
            targets, sources = zip(*own, strict=True)
            sizes = [len(part) for part in sources]
            *held, staging = staging.split([*sizes, len(staging) - sum(sizes)])
            left = leaving.run(functools.partial(self._hop, 0, "to the host", held, sources), after)
            arrived = arriving.run(functools.partial(self._hop, 1, "from the host", targets, held), left)
        return arrived


class Link:
    def __init__(self, role: str, device: torch.device, main: torch.device, may_be_direct: bool) -> None:
        self.device, self.name, self._main = device, f"{role} {device}", main
        self.outward, self.homeward = Lane(f"to {self.name}", main, device), Lane(f"from {self.name}", device, main)
        self.stream = devices.SideStream(device)  # for the card's own work
        if may_be_direct and devices.reaches(main, device):
            self._try_direct_copies()

    def _try_direct_copies(self) -> None:
        self.outward.is_direct = self.homeward.is_direct = True
        try:
            fault = "" if self._copies_faithfully() else "they change the bytes"
        except RuntimeError as error:
            fault = reason_for(error)
        if fault:
            self.outward.is_direct = self.homeward.is_direct = False
            _log.warning("direct copies with %s fail their test (%s), so they go through the host", self.name, fault)

    def _copies_faithfully(self) -> bool:
        generator = torch.Generator().manual_seed(0)
        for lane in (self.outward, self.homeward):
            sent = torch.randint(256, (sum(_TESTED[-1]) + 1,), dtype=torch.uint8, generator=generator, device="cpu")
            expected, (there, here) = ~sent, lane.ends
            source, target = sent.to(there, copy=True), expected.to(here, copy=True)
            parts = [slice(first, first + size) for first, size in _TESTED]
            for own in (parts[:-1], parts[-1:]):  # torch has a way for several, and one for a single copy
                copies = [(target[part], source[part]) for part in own]
                self.wait_for(lane.move(copies, sent[:0], devices.Fence(there)))
            for part in parts:
                expected[part] = sent[part]
            if not torch.equal(target.cpu(), expected):
                return False
        return True

    @property
    def is_direct(self) -> bool:
        return self.outward.is_direct

    def staging(self, size: int) -> torch.Tensor:
        """For a lane's `move`."""
        return self.host_buffer((0 if self.is_direct else size,), torch.uint8)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return devices.host_buffer(shape, dtype, self._main if self.device.type == "cpu" else self.device)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Around whatever the card's driver may refuse."""
        try:
            yield
        except RuntimeError as error:
            raise self._failure(f"has failed ({reason_for(error)})") from error

    def _failure(self, what: str) -> DeviceError:
        return DeviceError(f"{self.name} {what}; check it with strata-triton doctor, or load the model without it")

    def run(self, work: devices.Work, after: devices.Fence | None = None) -> devices.Fence:
        """On the card."""
        with self.blamed():
            return self.stream.run(work, after)

    def wait_for(self, fence: devices.Fence) -> None:
        began = time.perf_counter()
        with self.blamed():
            while not fence.is_passed():
                if (waited := time.perf_counter() - began) > PATIENCE:
                    raise self._failure(f"has not answered for {PATIENCE:g} seconds")
                if waited > _SPINNING:
                    time.sleep(1e-5)

    def drain(self) -> None:
        """Before buffers are freed that work which was abandoned may still use."""
        with self.blamed():
            ends = [own.run(lambda: None) for own in (*self.outward.streams, self.stream, *self.homeward.streams)]
        for end in ends:
            self.wait_for(end)
