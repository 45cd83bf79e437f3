"""Where a prompt chunk's time goes, by the device's own clock."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator

import torch

from . import device as devices

_Marks = list[tuple[str, devices.Moment]]
_timing: contextvars.ContextVar[tuple[torch.device, _Marks] | None] = contextvars.ContextVar("timing", default=None)


def begin(name: str, path: str = "") -> None:
    """The work from here to the next call belongs to this phase. Outside `timed` it does nothing."""
    if (timing := _timing.get()) is not None:
        device, marks = timing
        marks.append((f"{name} ({path})" if path else name, devices.Moment(device)))


@contextlib.contextmanager
def timed(label: str, device: torch.device, enabled: bool) -> Iterator[None]:
    """Print one line on stderr, with each phase summed over the layers."""
    if not enabled:
        yield
        return
    marks: _Marks = []
    token = _timing.set((device, marks))
    try:
        yield
        begin("end")
    finally:
        _timing.reset(token)
    devices.synchronize(device)
    totals: dict[str, float] = defaultdict(float)
    for (name, start), (_, stop) in itertools.pairwise(marks):
        totals[name] += start.milliseconds_to(stop)
    parts = ", ".join(f"{name} {milliseconds:.2f}" for name, milliseconds in totals.items())
    print(f"{label}: {sum(totals.values()):.2f} ms: {parts}", file=sys.stderr, flush=True)
