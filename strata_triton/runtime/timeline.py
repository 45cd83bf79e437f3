"""Report the phases of timed prefill chunks, as lines on stderr and as a trace that Perfetto opens."""

from __future__ import annotations

import json
import os
import sys
from collections import deque
from pathlib import Path
from typing import Any

from ..device.phases import MAIN, TimedChunk, totals
from ..support.errors import ArgumentError
from ..support.files import replacing, user_path

_KEPT_CHUNKS = 8  # the file is written anew after each
_START = '{"traceEvents"'


def summary(chunk: TimedChunk) -> str:
    """Describe a chunk in a line for the main card, and one for each further device stream."""
    lanes, lines = totals(chunk), []
    for name, times in lanes.items():
        busy, parts = sum(times.values()), ", ".join(f"{phase} {length:.2f}" for phase, length in times.items())
        idle = max(sum(lanes[MAIN].values()) - busy, 0)
        lines.append(
            f"{chunk.label}: {busy:.2f} ms: {parts}" if name == MAIN else f"  {name}: {parts}, idle {idle:.2f}"
        )
    return "\n".join(lines)


def trace_events(chunks: list[TimedChunk]) -> list[dict[str, Any]]:
    """Convert chunks to Chrome's trace format, with a thread for each device stream."""
    lanes = dict.fromkeys(phase.lane for chunk in chunks for phase in chunk.phases)
    threads = {lane: number for number, lane in enumerate(lanes, 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": lane}}
        for lane, number in threads.items()
    ]
    for chunk in chunks:
        for lane, name, start, length in chunk.phases:
            first, end = (round(1e6 * (chunk.began - chunks[0].began) + 1e3 * at) for at in (start, start + length))
            place = {"pid": 1, "tid": threads[lane], "ts": first, "dur": end - first}
            events.append({"ph": "X", "name": name, "cat": chunk.label} | place)
    return events


class Timeline:
    """Keeps the last timed chunks, and reports each one as it is added."""

    def __init__(self, name: str | os.PathLike[str] | None) -> None:
        """Check that the trace, if it has a `name`, can be written and would replace nothing but an earlier one."""
        self._path, self.chunks = user_path(name) if name else None, deque[TimedChunk](maxlen=_KEPT_CHUNKS)
        if self._path is None:
            return
        try:
            if self._path.exists():
                if not self._path.is_file():  # a pipe would never answer, and a device would be replaced
                    raise ArgumentError(f"cannot write {self._path}, which is not a file; name a file for the trace")
                with self._path.open("rb") as file:
                    if file.read(len(_START)) not in (b"", _START.encode()):
                        raise ArgumentError(f"prefill_trace {self._path} exists and is not a trace; name another file")
            elif not os.access(self._path.parent, os.W_OK):
                raise ArgumentError(f"cannot write {self._path}; name a file in a folder that you may write to")
            self._path = Path(os.path.realpath(self._path))  # a link stays one, and the working folder may change
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> ArgumentError:
        return ArgumentError(f"cannot write {self._path}: {error.strerror}; give prefill_trace another file")

    def add(self, chunk: TimedChunk) -> None:
        print(summary(chunk), file=sys.stderr, flush=True)
        self.chunks.append(chunk)
        if self._path:
            try:
                with replacing(self._path) as partial:
                    partial.write_text(json.dumps({"traceEvents": trace_events(list(self.chunks))}), encoding="utf-8")
            except OSError as error:
                raise self._unwritable(error) from error
