"""The decode step."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..models.decoder import Decoder
from ..models.lookup import Ids, Lookup
from ..models.memory import Sequencer, Span
from .segments import Pauses, replay

_log = logging.getLogger(__name__)

Logits = NDArray[np.float32]


class _Stepped(Pauses):
    def __init__(self, span: Span, cut: Callable[[], None]) -> None:
        super().__init__(cut)
        self.apply = span.apply


class DecodeStep:
    """One token through the model. On a GPU it is a graph, which reads its position and its rows from a buffer.

    If the model `pauses` for the host, it is a series of graphs.
    """

    def __init__(
        self, model: Decoder, lookup: Lookup, vocabulary: int, context: int, device: torch.device, pauses: bool
    ) -> None:
        self._device, self._lookup = device, lookup
        self._request = devices.host_buffer((lookup.packet_bytes(1),), torch.uint8, device).zero_()
        self._packet = lookup.view(self._request, 1)
        self._answer = devices.host_buffer((vocabulary + 1,), torch.float32, device)
        self._inputs = self._request.to(device, copy=True)
        self._logits = logits = torch.empty(vocabulary + 1, dtype=torch.float32, device=device)
        packet = lookup.view(self._inputs, 1)
        span = Span(packet.start, 0, context)

        def step(sequencer: Sequencer = span) -> None:
            logits[:-1] = model.logits(model.hidden(packet, sequencer))[0]
            torch.sum(logits[:-1], 0, out=logits[-1])

        def matches_eager(graphs: devices.Work) -> bool:
            """On other inputs than those captured. The replay goes first, so it must fill the cache by itself."""
            ids = lookup.sample_ids(min(context, 2))
            replayed, eager = ([self._feed(run, ids, at).tobytes() for at in range(len(ids))] for run in (graphs, step))
            return replayed == eager

        if pauses and devices.has_graphs(device):
            self._run, fault = _capture_segments(step, span, device, matches_eager)
        else:
            self._run, fault = devices.capture(step, device, matches_eager)
        if fault:
            _log.warning("decoding on %s runs eagerly, which is slower: %s", device, fault)

    def __call__(self, ids: Ids, position: int) -> tuple[Logits, Logits]:
        """The logits after ids[position], and their sum, which spares the host a search for NaN.

        The memory must hold the tokens before it.
        """
        answer = self._feed(self._run, ids, position)
        return answer[:-1], answer[-1:]

    def _feed(self, run: devices.Work, ids: Ids, position: int) -> Logits:
        for rows in self._lookup.fill(self._packet, ids, position):
            rows.result()
        self._inputs.copy_(self._request, non_blocking=True)
        run()
        self._answer.copy_(self._logits, non_blocking=True)
        devices.synchronize(self._device)
        return self._answer.numpy()


def _capture_segments(
    step: Callable[..., None], span: Span, device: torch.device, is_faithful: Callable[[devices.Work], bool]
) -> devices.Captured:
    step()  # so that its tables and kernels are in place
    recorder = devices.SegmentRecorder(device)
    stepped = _Stepped(span, recorder.cut)
    graphs, fault = recorder.record(lambda: step(stepped))
    series = functools.partial(replay, graphs, list(stepped.gaps), span)
    if not fault and is_faithful(series):
        return devices.Captured(series)
    return devices.Captured(step, fault or "replayed graphs differ from an eager run")
