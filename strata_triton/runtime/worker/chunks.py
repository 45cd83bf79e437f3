"""A worker's answers to prefill chunks: a row for each route through a shared buffer, or a sum for each token."""

from __future__ import annotations

import itertools
import time

import numpy as np
import torch

from ... import device as devices
from ...kernels.matrices import DECODE_ROWS, LONGEST_GRAPH
from ...kernels.scaled import CastRows, Results, as_words, halved
from ...kernels.slot_table import Integers
from ..experts import transport
from ..experts.peer.channel import ChannelError
from ..experts.peer.mailbox import Mailbox
from ..experts.peer.protocol import Answer, Question, Terms, Wire
from .share import HeldShare, Share, check_ids, made_up_ids


class ChunkService:
    """Unless the terms ask for sums, activations and rows go through the shared `buffer`."""

    def __init__(self, share: Share, terms: Terms, buffer: devices.SharedBuffer | None) -> None:
        self._share, self._terms, self._buffer = share, terms, buffer
        self._device, self._wire = share.backend.device, Wire(share.needs.config, terms.halved)
        self._out_stride, self._back_stride = share.needs.exchange_bytes(1)
        if buffer and len(buffer.bytes) != terms.prefill * (self._out_stride + self._back_stride):
            raise ChannelError("has been given a buffer of the wrong size")
        self.message_bytes = self._wire.chunk_bytes(terms.prefill)
        self._began = 0.0
        self._moments: list[devices.Moment] | None = None  # while a request is timed

    def dry_run(self, tokens: int) -> None:
        for layer in np.flatnonzero(self._share.held.any(1)).tolist():
            self._run_made_up(layer, tokens, tokens)

    def warm_up(self) -> None:
        """Compile the CPU's kernels. Few tokens of the longest chunk take the same ones as all of them would."""
        prefill = self._terms.prefill
        for layer in self._share.layers_to_compile() if prefill > DECODE_ROWS else ():
            for tokens, chunk in ((DECODE_ROWS + 1,) * 2, (min(LONGEST_GRAPH // 4, prefill), prefill)):
                self._share.before_chunk(layer)
                self._run_made_up(layer, tokens, chunk)

    def _run_made_up(self, layer: int, tokens: int, chunk: int) -> None:
        chosen, width = made_up_ids(self._share, layer, tokens), self._share.needs.config.width
        ids, dtype = torch.from_numpy(chosen).to(self._device), torch.float16 if self._terms.halved else torch.float32
        x = CastRows(ids.new_ones(tokens, width, dtype=dtype), ids.new_ones(tokens, dtype=torch.float32))
        if self._terms.sums:
            self._sums(layer, chunk, x, ids, ids.float(), chosen.reshape(-1))
        else:
            self._rows(layer, chunk, x, ids)

    def _mark(self) -> None:
        if self._moments is not None:
            self._moments.append(devices.Moment(self._device))

    def _begin(self, question: Question) -> None:
        self._share.before_chunk(question.layer)
        self._began, self._moments = time.perf_counter(), [] if question.is_timed else None
        self._mark()

    def _end(self, answer: Answer) -> Answer:
        """Wait for the card, and add the times that the request has taken."""
        self._mark()
        devices.synchronize(self._device)
        lengths = [0, 1e3 * (time.perf_counter() - self._began), 0]
        if self._moments:
            lengths = [earlier.milliseconds_to(later) for earlier, later in itertools.pairwise(self._moments)]
        return answer._replace(microseconds=tuple(round(1e3 * length) for length in lengths))

    def _rows(self, layer: int, chunk: int, x: CastRows, ids: torch.Tensor) -> Results:
        assert isinstance(self._share, HeldShare)
        backend, (gate, up, _) = self._share.backend, self._share.experts.matrices[layer]
        x = backend.kernels.reorder_for(x, gate, up, chunk * ids.shape[1], backend.rules)
        return self._share.experts.rows(layer, chunk, x, ids)

    def _packed_rows(
        self, question: Question, sent: torch.Tensor, ids: torch.Tensor, chosen: np.ndarray
    ) -> tuple[torch.Tensor, Answer]:
        """Compute on the card, and return the bytes of its routes' rows. `chosen` has the same ids on the host."""
        values, scales = self._wire.cast(sent, question.tokens).tensors
        computed = self._rows(question.layer, question.chunk, CastRows(values, scales), ids)
        own = np.flatnonzero(self._share.held[question.layer].take(chosen))
        outbox = sent.new_empty(len(ids) * self._back_stride)
        routes, gathered, packed = self._wire.rows(outbox, len(own), computed.span)
        devices.send(own, self._device, out=routes)
        for part, out in zip(computed[:2], gathered[:2], strict=True):
            if part is not None and out is not None:
                torch.index_select(as_words(part), 0, routes, out=as_words(out))
        return packed, Answer(len(own), computed.span)

    def answer_in(self, mailbox: Mailbox, question: Question) -> Answer:
        assert self._buffer
        self._begin(question)
        _, tokens, _, first, _ = question
        sent = self._buffer.bytes[first * self._out_stride : (first + tokens) * self._out_stride]
        chosen = mailbox.chunk_ids[first : first + tokens]
        sent, ids = (part.to(self._device, non_blocking=True, copy=True) for part in (sent, chosen))
        self._mark()
        packed, answer = self._packed_rows(question, sent, ids, chosen.numpy())
        self._mark()
        back = self._terms.prefill * self._out_stride + first * self._back_stride
        room, landed = self._buffer.bytes[back : back + len(packed)], []
        piece = transport.STAGED_BYTES if room.is_cpu else max(len(packed), 1)
        for start in range(0, len(packed), piece):
            room[start : start + piece].copy_(packed[start : start + piece], non_blocking=True)
            if start + piece < len(packed):
                landed.append((start + piece, devices.Fence(self._device)))
        for size, fence in landed:  # so that the hop to the main card runs beside this one
            fence.synchronize()
            mailbox.note_landed(size)
        return self._end(answer)

    def _sums(
        self, layer: int, chunk: int, x: CastRows, ids: torch.Tensor, weights: torch.Tensor, chosen: Integers
    ) -> torch.Tensor:
        """Sum each token's routes to this worker's experts. `chosen` has the same ids on the host."""
        is_own, share = self._share.held[layer].take(chosen), self._share
        rows = share.chunk_rows(layer, chunk, x.values * x.scales[:, None], ids, chosen[is_own])
        rows.clear_rows(devices.send(np.flatnonzero(~is_own), self._device))
        return share.backend.kernels.combine(rows, ids, weights, share.needs.config.experts)

    def answer(self, question: Question, request: torch.Tensor, reply: torch.Tensor) -> tuple[Answer, torch.Tensor]:
        layer, tokens, chunk, _, _ = question
        (on_host, *_), sent = self._wire.chunk(request, tokens)
        check_ids(self._share, chosen := on_host.numpy().reshape(-1))
        self._begin(question)
        ids, weights, values, scales = self._wire.chunk(sent.to(self._device, non_blocking=True), tokens).tensors
        self._mark()
        sums = self._sums(layer, chunk, CastRows(values, scales), ids, weights, chosen)
        results = halved(sums) if self._terms.halved else (sums, sums.new_ones(tokens))
        self._mark()
        rooms, payload = self._wire.cast(reply, tokens)
        for room, part in zip(rooms, results, strict=True):
            room.copy_(part.view_as(room), non_blocking=True)
        return self._end(Answer(tokens)), payload
