"""Short chunks of a prompt as graphs. Launched one by one, their kernels take the host longer than the card."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import device as devices
from ..kernels.matrices import WINDOW
from ..models.decoder import Decoder
from ..models.lookup import Lookup
from ..models.memory import Operation, Span

_log = logging.getLogger(__name__)

LENGTHS = (32, 64, 128, 256, 384, 512)


class _Gap(NamedTuple):
    """What runs between two graphs."""

    operation: Operation
    inputs: torch.Tensor
    results: torch.Tensor


class _Recording:
    """Stands in for a span: each operation on the sequence ends a graph, and is noted for later."""

    def __init__(self, tokens: int, room: Callable[[str, int], torch.Tensor], cut: Callable[[], None]) -> None:
        self._tokens, self._room, self._cut = tokens, room, cut
        self.gaps: list[_Gap] = []

    def apply(self, operation: Operation, x: torch.Tensor, columns: int) -> torch.Tensor:
        inputs, results = self._room("inputs", x.shape[1]), self._room("results", columns)
        self.gaps.append(_Gap(operation, inputs[: self._tokens].copy_(x), results[: self._tokens]))
        self._cut()
        return self.gaps[-1].results


class SegmentedChunks:
    """All that treats each token by itself is replayed, on a chunk padded to one of a few lengths.

    What looks at other tokens runs between those graphs on the real ones, so the padding never reaches the memory.
    """

    def __init__(self, model: Decoder, lookup: Lookup, lengths: Sequence[int], device: torch.device) -> None:
        self._model, self._lookup, self._device = model, lookup, device
        self._longest, self._replays = max(lengths, default=0), dict[int, tuple[list[devices.Work], list[_Gap]]]()
        if not (lengths and devices.has_graphs(device)):
            return
        self.buffer = torch.zeros(lookup.packet_bytes(self._longest), dtype=torch.uint8, device=device)
        self._rooms: dict[tuple[str, int], torch.Tensor] = {}
        if fault := self._capture(sorted(lengths, reverse=True)):
            self._replays.clear()
            self._rooms.clear()
            _log.warning("short prompts on %s are read eagerly, which is slower: %s", device, fault)

    def _room(self, role: str, columns: int) -> torch.Tensor:
        """The same for every layer and length."""
        if (role, columns) not in self._rooms:
            self._rooms[role, columns] = torch.empty(self._longest, columns, dtype=torch.float32, device=self._device)
        return self._rooms[role, columns]

    def _capture(self, lengths: list[int]) -> str:
        """The longest comes first, so that the others fit into its memory."""
        recorder = devices.SegmentRecorder(self._device)
        for tokens in lengths:
            recording = _Recording(tokens, self._room, recorder.cut)

            def work(tokens: int = tokens, recording: _Recording = recording) -> None:
                hidden = self._model.hidden(self._lookup.view(self.buffer, tokens), recording)
                self._room("hidden", hidden.shape[1])[:tokens] = hidden

            graphs, fault = recorder.record(work)
            if fault:
                return fault
            self._replays[tokens] = graphs, list(recording.gaps)
        return "" if self._matches_eager(lengths[-1]) else "replayed graphs differ from an eager run"

    def _matches_eager(self, tokens: int) -> bool:
        host = devices.host_buffer(self.buffer.shape, torch.uint8, self._device).zero_()
        for rows in self._lookup.fill(self._lookup.view(host, tokens), self._lookup.sample_ids(tokens), 0):
            rows.result()
        packet = self._lookup.view(self.buffer.copy_(host), tokens)
        span = Span(packet.start, 0, tokens)
        replayed = self.hidden(span).view(torch.int32).clone()
        return torch.equal(replayed, self._model.hidden(packet, span).view(torch.int32))

    def padded(self, tokens: int) -> int | None:
        """The length whose graphs would read so many tokens."""
        return min((length for length in self._replays if WINDOW < tokens <= length), default=None)

    def hidden(self, span: Span) -> torch.Tensor:
        """As the model's, for the padded packet in `buffer`. The result is overwritten by the next call."""
        tokens = span.end - span.first
        graphs, gaps = self._replays[self.padded(tokens) or 0]
        for (role, _), room in self._rooms.items():
            if role == "results":  # equal rows share their experts, so the padding costs little
                room.zero_()
            elif role == "hidden":
                hidden = room[:tokens]
        for graph, gap in zip(graphs, gaps, strict=False):
            graph()
            gap.results[:tokens] = gap.operation(gap.inputs[:tokens], span)
        graphs[-1]()
        return hidden
