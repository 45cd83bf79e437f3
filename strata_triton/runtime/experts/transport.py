"""Copies from a helper card. The main card never waits for it: the host does, and with a time limit."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

import torch

from ... import device as devices
from ...device import phases
from ...support.errors import DeviceError, reason_for
from ...support.sizes import MIB
from ...support.waiting import spin_until

_log = logging.getLogger(__name__)

PATIENCE = 60.0  # seconds, for a helper's or a peer's work, which takes milliseconds on a card
STAGED_BYTES = 16 * MIB  # at a time, so that the second hop runs beside the first
_TESTED = ((0, 1), (3, 4093), (4096, 1 << 16), (1 << 17, 8 * MIB + 5))  # offsets and sizes

Copy = tuple[torch.Tensor, torch.Tensor]  # a target and its source, both flat bytes


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0], non_blocking=True)
    else:
        torch._foreach_copy_(list(targets), list(sources), non_blocking=True)


def _in_rounds(copies: Sequence[Copy]) -> Iterator[list[Copy]]:
    """Cut and group copies into rounds of about STAGED_BYTES."""
    group, size = list[Copy](), 0
    for target, source in copies:
        for part in zip(target.split(STAGED_BYTES), source.split(STAGED_BYTES), strict=True):
            if size >= STAGED_BYTES:
                yield group
                group, size = [], 0
            group.append(part)
            size += len(part[0])
    yield group


class Lane:
    """One direction of a link, with a stream at each end. Its copies are direct, or go through pinned memory."""

    def __init__(self, name: str, source: torch.device, target: torch.device) -> None:
        self._name, self.ends, self.is_direct = name, (source, target), False
        self.streams = devices.SideStream(source), devices.SideStream(target)

    def _hop(self, end: int, name: str, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        with phases.lane(f"{self._name}, {name}", self.ends[end]):
            phases.begin("copy")
            _copy(targets, sources)

    def move(self, copies: Sequence[Copy], staging: torch.Tensor, after: devices.Fence) -> devices.Fence:
        """Queue copies, and return their arrival. Until then the caller must keep the tensors and `staging`."""
        leaving, arriving = self.streams
        if self.is_direct:  # torch orders a copy between cards with the current stream of each
            with arriving.current():
                with leaving.current(after):
                    self._hop(0, "direct", *zip(*copies, strict=True))
                leaving.fence().wait()
            return arriving.fence()
        for group in _in_rounds(copies):
            targets, sources = zip(*group, strict=True)
            sizes = [len(part) for part in sources]
            *held, staging = staging.split([*sizes, len(staging) - sum(sizes)])
            with leaving.current(after):
                self._hop(0, "to the host", held, sources)
            with arriving.current(leaving.fence()):
                self._hop(1, "from the host", targets, held)
        return arriving.fence()


class Link:
    """The main card's connection to a helper. A failure there becomes an error that names that card."""

    def __init__(self, device: torch.device, main: torch.device, may_be_direct: bool) -> None:
        self.device, self.name, self._main = device, f"helper {device}", main
        self.inbound = Lane(f"from {self.name}", device, main)
        self.stream = devices.SideStream(device)  # for the card's own work
        if may_be_direct and devices.reaches(main, device):
            self._try_direct_copies()

    def _try_direct_copies(self) -> None:
        self.inbound.is_direct = True
        try:
            fault = "" if self._copies_faithfully() else "they change the bytes"
        except RuntimeError as error:
            fault = reason_for(error)
        if fault:
            self.inbound.is_direct = False
            _log.warning("direct copies with %s fail their test (%s), so they go through the host", self.name, fault)

    def _copies_faithfully(self) -> bool:
        generator, (there, here) = torch.Generator().manual_seed(0), self.inbound.ends
        sent = torch.randint(256, (sum(_TESTED[-1]) + 1,), dtype=torch.uint8, generator=generator, device="cpu")
        expected, parts = ~sent, [slice(first, first + size) for first, size in _TESTED]
        source, target = sent.to(there, copy=True), expected.to(here, copy=True)
        for group in (parts[:-1], parts[-1:]):  # torch has a way for several, and one for a single copy
            copies = [(target[part], source[part]) for part in group]
            self.wait_for(self.inbound.move(copies, sent[:0], devices.Fence(there)))
        for part in parts:
            expected[part] = sent[part]
        return torch.equal(target.cpu(), expected)

    @property
    def is_direct(self) -> bool:
        return self.inbound.is_direct

    def staging(self, size: int) -> torch.Tensor:
        """Allocate the pinned memory that a lane's `move` needs for so many bytes."""
        return self.host_buffer((0 if self.is_direct else size,), torch.uint8)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return devices.host_buffer(shape, dtype, self._main if self.device.type == "cpu" else self.device)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a failure of the driver inside the block as this card's."""
        try:
            yield
        except RuntimeError as error:
            raise self._failure(f"has failed ({reason_for(error)})") from error

    def _failure(self, what: str) -> DeviceError:
        return DeviceError(f"{self.name} {what}; check it with strata-triton doctor, or load the model without it")

    @contextlib.contextmanager
    def current(self, after: devices.Fence | None = None) -> Iterator[None]:
        """Queue the block's work on the card."""
        with self.blamed(), self.stream.current(after):
            yield

    def fence(self) -> devices.Fence:
        with self.blamed():
            return self.stream.fence()

    def wait_for(self, fence: devices.Fence) -> None:
        with self.blamed():
            if not spin_until(fence.is_passed, PATIENCE):
                raise self._failure(f"has not answered for {PATIENCE:g} seconds")

    def drain(self) -> None:
        """Wait for all the link's streams, so that the buffers of abandoned work can be freed."""
        with self.blamed():
            ends = [stream.fence() for stream in (self.stream, *self.inbound.streams)]
        for end in ends:
            self.wait_for(end)
