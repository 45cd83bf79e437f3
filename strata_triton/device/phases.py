"""Where a prompt chunk's time goes, by each device's own clock."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from . import streams

MAIN = "main"
_IDLE = ""


class Phase(NamedTuple):
    lane: str  # the stream that it ran on
    name: str
    start: float  # milliseconds into the chunk
    length: float


class TimedChunk(NamedTuple):
    label: str
    began: float  # seconds, by the host's clock
    phases: list[Phase]


@dataclass
class _Timing:
    lane: tuple[str, torch.device]
    began: float  # by the host's clock
    noted: list[Phase] = field(default_factory=list)
    marks: dict[tuple[str, torch.device], list[tuple[str, streams.Moment]]] = field(default_factory=dict)


_timing: contextvars.ContextVar[_Timing | None] = contextvars.ContextVar("timing", default=None)
_poll: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("poll", default=None)


def begin(name: str, path: str = "") -> None:
    """The work from here to the next call belongs to this phase. Outside `timed` and `polling` it does nothing."""
    _mark(name, path)
    if poll := _poll.get():
        poll()


@contextlib.contextmanager
def polling(poll: Callable[[], None] | None) -> Iterator[None]:
    """Call `poll` whenever a phase begins, which is several times in each block. No graph may be captured meanwhile."""
    token = _poll.set(poll)
    try:
        yield
    finally:
        _poll.reset(token)


def _mark(name: str, path: str = "") -> None:
    if (timing := _timing.get()) is not None:
        mark = f"{name} ({path})" if path else name, streams.Moment(timing.lane[1])
        timing.marks.setdefault(timing.lane, []).append(mark)


def is_timing() -> bool:
    return _timing.get() is not None


def note(lane: str, name: str, start: float, end: float) -> None:
    """Add a phase of another process's, with its ends in seconds of the host's clock."""
    if (timing := _timing.get()) is not None:
        timing.noted.append(Phase(lane, name, 1e3 * (start - timing.began), 1e3 * (end - start)))


@contextlib.contextmanager
def lane(name: str, device: torch.device) -> Iterator[None]:
    """For work on another stream, which must be the current one."""
    if (timing := _timing.get()) is None:
        yield
        return
    previous, timing.lane = timing.lane, (name, device)
    try:
        yield
        _mark(_IDLE)
    finally:
        timing.lane = previous


@contextlib.contextmanager
def timed(
    label: str, device: torch.device, others: Collection[torch.device], report: Callable[[TimedChunk], None]
) -> Iterator[None]:
    """`others` are the devices of further lanes, whose work the main one must wait for."""
    streams.synchronize(device)  # two cards' clocks cannot be compared, so each counts from an idle moment
    began, origins = time.perf_counter(), {card: streams.Moment(card) for card in {device, *others}}
    timing = _Timing((MAIN, device), began)
    token = _timing.set(timing)
    try:
        yield
        _mark(_IDLE)
    finally:
        _timing.reset(token)
    streams.synchronize(device)
    found = []
    for (name, card), marks in timing.marks.items():
        starts = [(phase, origins[card].milliseconds_to(moment)) for phase, moment in marks]
        pairs = itertools.pairwise(starts)
        found += [Phase(name, phase, start, end - start) for (phase, start), (_, end) in pairs if phase != _IDLE]
    report(TimedChunk(label, began, found + timing.noted))


def totals(chunk: TimedChunk) -> dict[str, dict[str, float]]:
    """Milliseconds by lane and phase, summed over the layers."""
    lanes: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for phase in chunk.phases:
        lanes[phase.lane][phase.name] += phase.length
    return lanes
