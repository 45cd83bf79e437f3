"""A decode step: a window through the model, or one token through the draft head."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..models.lookup import Ids, Lookup, Packet
from ..models.memory import Sequencer, Span
from .experts import Placement
from .segments import Pauses, replay

_log = logging.getLogger(__name__)

Logits = NDArray[np.float32]
Compute = Callable[[Packet, Sequencer, torch.Tensor], None]  # it fills the last


class _Stepped(Pauses):
    decodes = True

    def __init__(self, span: Span, cut: Callable[[], None]) -> None:
        super().__init__(cut)
        self.apply = span.apply


class DecodeStep:
    """On a GPU it is a graph, which reads its position and its rows from a buffer.

    Where the experts need the host, it is a series of graphs.
    """

    def __init__(
        self, compute: Compute, shape: tuple[int, int], lookup: Lookup, experts: Placement, context: int,
        device: torch.device,
    ) -> None:  # fmt: skip
        """`shape` is that of the answer, which has a row for each token."""
        self._device, self._lookup, self._experts, tokens = device, lookup, experts, shape[0]
        self._request = devices.host_buffer((lookup.packet_bytes(tokens),), torch.uint8, device).zero_()
        self._packet = lookup.view(self._request, tokens)
        self._answer = devices.host_buffer(shape, torch.float32, device)
        self._inputs = self._request.to(device, copy=True)
        self._out = out = torch.empty(shape, dtype=torch.float32, device=device)
        packet = lookup.view(self._inputs, tokens)
        span = Span(packet.start, 0, context, decodes=True)

        def step(sequencer: Sequencer = span) -> None:
            compute(packet, sequencer, out)

        def trial(run: devices.Work) -> list[bytes]:
            experts.forget()  # so both must fill the cache by themselves, and leave the CPU the same experts
            ids = lookup.sample_ids(min(context, tokens + 1))
            return [self._feed(run, ids, at).tobytes() for at in range(len(ids) - tokens + 1)]

        def matches_eager(graphs: devices.Work) -> bool:
            """On other inputs than those captured."""
            return trial(graphs) == trial(step)

        experts.catch_up()
        if experts.pauses_in(tokens) and devices.has_graphs(device):
            self._run, fault = _capture_segments(step, span, experts, device, matches_eager)
        else:
            self._run, fault = devices.capture(step, device, matches_eager)
        if fault:
            _log.warning("decoding on %s runs eagerly, which is slower: %s", device, fault)

    def __call__(self, ids: Ids, position: int) -> Logits:
        """For the tokens from ids[position] on, until the next call. The memory must hold those before them."""
        return self._feed(self._run, ids, position)

    def _feed(self, run: devices.Work, ids: Ids, position: int) -> Logits:
        for rows in self._lookup.fill(self._packet, ids, position):
            rows.result()
        self._inputs.copy_(self._request, non_blocking=True)
        self._experts.catch_up()
        run()
        self._answer.copy_(self._out, non_blocking=True)
        self._experts.send_off()
        devices.synchronize(self._device)
        return self._answer.numpy()


def _capture_segments(
    step: Callable[..., None], span: Span, experts: Placement, device: torch.device,
    is_faithful: Callable[[devices.Work], bool],
) -> devices.Captured:  # fmt: skip
    step()  # so that its tables and kernels are in place
    experts.catch_up()  # a thread may still be queuing its copies, on a side stream that the capture joins
    recorder = devices.SegmentRecorder(device)
    stepped = _Stepped(span, recorder.cut)
    graphs, fault = recorder.record(lambda: step(stepped))
    series = functools.partial(replay, graphs, list(stepped.gaps), span)
    if not fault and is_faithful(series):
        return devices.Captured(series)
    return devices.Captured(step, fault or "replayed graphs differ from an eager run")
