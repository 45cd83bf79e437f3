"""Short chunks of a prompt as graphs. Launched one by one, their kernels take the host longer than the card."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import torch

from .. import device as devices
from ..kernels.matrices import DECODE_ROWS
from ..models.decoder import Decoder
from ..models.lookup import Lookup
from ..models.memory import Operation, Span
from .needs import LONGEST_GRAPH

_log = logging.getLogger(__name__)

LENGTHS = (32, 64, 128, 256, 384, LONGEST_GRAPH)

_Room = Callable[[str, int, torch.dtype], torch.Tensor]


Gap = Callable[[Span, Iterator[devices.Work]], None]  # it may start the next graph itself


class Pauses:
    """Stands in for a span while graphs are recorded: each pause ends one, and its work is noted for later."""

    decodes = False

    def __init__(self, cut: Callable[[], None]) -> None:
        self._cut, self.gaps = cut, list[Gap]()

    def pause(self, work: Callable[[Span], None]) -> None:
        self.gaps.append(lambda span, graphs: work(span))
        self._cut()

    def beside(self, queued: devices.Work, host: Callable[[devices.Work], None]) -> None:
        self.gaps.append(lambda span, graphs: host(next(graphs)))
        self._cut()
        queued()
        self._cut()


def replay(graphs: Sequence[devices.Work], gaps: Sequence[Gap], span: Span) -> None:
    left = iter(graphs)
    for gap in gaps:
        next(left)()
        gap(span, left)
    next(left)()


class _Recording(Pauses):
    """Each operation is a pause too."""

    def __init__(self, tokens: int, room: _Room, cut: Callable[[], None]) -> None:
        super().__init__(cut)
        self._tokens, self._room = tokens, room

    def apply(self, operation: Operation, x: torch.Tensor, columns: int, *more: torch.Tensor) -> torch.Tensor:
        results = self._room("results", columns, torch.float32)[: self._tokens]
        inputs = [
            self._room(f"input {index}", rows.shape[1], rows.dtype)[: self._tokens].copy_(rows)
            for index, rows in enumerate((x, *more))
        ]

        def work(span: Span) -> None:
            first, *others = (rows[: span.end - span.first] for rows in inputs)
            results[: len(first)] = operation(first, span, *others)

        self.pause(work)
        return results


class SegmentedChunks:
    """All that treats each token by itself is replayed, on a chunk padded to one of a few lengths.

    What looks at other tokens runs between those graphs on the real ones, so the padding never reaches the memory.
    """

    def __init__(self, model: Decoder, lookup: Lookup, lengths: Sequence[int], device: torch.device) -> None:
        self._model, self._lookup, self._device = model, lookup, device
        self._longest, self._replays = max(lengths, default=0), dict[int, Callable[[Span], None]]()
        if not (lengths and devices.has_graphs(device)):
            return
        self.buffer = torch.zeros(lookup.packet_bytes(self._longest), dtype=torch.uint8, device=device)
        self._rooms: dict[tuple[str, int, torch.dtype], torch.Tensor] = {}
        if fault := self._capture(sorted(lengths, reverse=True)):
            self._give_up(fault)

    def _give_up(self, fault: str) -> None:
        self._replays.clear()
        self._rooms.clear()
        _log.warning("short prompts on %s are read eagerly, which is slower: %s", self._device, fault)

    def _room(self, role: str, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """The same for every layer and length."""
        if (key := (role, columns, dtype)) not in self._rooms:
            self._rooms[key] = torch.empty(self._longest, columns, dtype=dtype, device=self._device)
        return self._rooms[key]

    def _capture(self, lengths: list[int]) -> str:
        """The longest comes first, so that the others fit into its memory."""
        recorder = devices.SegmentRecorder(self._device)
        for tokens in lengths:
            recording = _Recording(tokens, self._room, recorder.cut)

            def work(tokens: int = tokens, recording: _Recording = recording) -> None:
                hidden = self._model.hidden(self._lookup.view(self.buffer, tokens), recording)
                self._room("hidden", hidden.shape[1], hidden.dtype)[:tokens] = hidden

            graphs, fault = recorder.record(work)
            if fault:
                return fault
            self._replays[tokens] = functools.partial(replay, graphs, list(recording.gaps))
        return ""

    def verify(self) -> None:
        """Give the graphs up unless the shortest series matches an eager run."""
        tokens = min(self._replays)
        host = devices.host_buffer(self.buffer.shape, torch.uint8, self._device).zero_()
        for rows in self._lookup.fill(self._lookup.view(host, tokens), self._lookup.sample_ids(tokens), 0):
            rows.result()
        packet = self._lookup.view(self.buffer.copy_(host), tokens)
        span = Span(packet.start, 0, tokens)
        replayed = self.hidden(span).view(torch.int32).clone()
        if not torch.equal(replayed, self._model.hidden(packet, span).view(torch.int32)):
            self._give_up("replayed graphs differ from an eager run")

    def padded(self, tokens: int) -> int | None:
        """The length whose graphs would read so many tokens."""
        return min((length for length in self._replays if DECODE_ROWS < tokens <= length), default=None)

    def hidden(self, span: Span) -> torch.Tensor:
        """As the model's, for the padded packet in `buffer`. The result is overwritten by the next call."""
        tokens = span.end - span.first
        for (role, _, _), room in self._rooms.items():
            if role == "results":  # equal rows share their experts, so the padding costs little
                room.zero_()
            elif role == "hidden":
                hidden = room[:tokens]
        self._replays[self.padded(tokens) or 0](span)
        return hidden
