"""A peer's part of a decode step. Graphs hold the copies to and from it, so those always go through pinned memory."""

from __future__ import annotations

import functools

import numpy as np
import torch

from .... import device as devices
from ....models.batch import ForwardBatch, Mode, Routes
from ...counters import Counters
from ...planner.plan import Plan
from ..resident import HeldExperts
from ..transport import Link


def _compute(
    experts: HeldExperts, layer: int, x: torch.Tensor, ids: torch.Tensor, out: torch.Tensor, breaks: devices.GraphBreaks
) -> None:
    """Compute on the peer, from and to the host's buffers. The routes that are not the peer's get zeros."""
    backend = experts.backend
    x, ids = (part.to(backend.device, non_blocking=True, copy=True) for part in (x, ids))
    rows = backend.kernels.expert_rows(x, [experts.matrices[layer]], ids, backend.exact, backend.rules, 1)
    out.copy_(rows.values, non_blocking=True)


class PeerDecode:
    """The peer replays a graph of its own for each layer and length."""

    def __init__(self, device: torch.device, plan: Plan, link: Link, experts: HeldExperts, counters: Counters) -> None:
        config, rows = plan.needs.config, plan.decode_rows
        self._device, self._plan, self._link, self._experts, self._counters = device, plan, link, experts, counters
        self._x = link.host_buffer((rows, config.width), torch.float32).zero_()
        self._ids = link.host_buffer((rows, config.top_k), torch.int32).zero_()
        self._rows = link.host_buffer((rows * config.top_k, config.width), torch.float32).zero_()
        self.held, self._sent, self._done = experts.held, devices.Fence(device), link.fence()
        self.graphs: dict[tuple[int, int], devices.PiecewiseGraph] = {}  # empty until `open`, as in a dry run

    def open(self) -> None:
        """Get ready, once the peer's experts are loaded. A short prefill of a size that no step has runs eagerly."""
        link, top_k = self._link, self._ids.shape[1]
        for layer in np.flatnonzero(self.held.any(1)).tolist():
            for tokens in range(len(self._x), 0, -1):
                buffers = self._x[:tokens], self._ids[:tokens], self._rows[: tokens * top_k]
                work = functools.partial(_compute, self._experts, layer, *buffers)
                self.graphs[layer, tokens] = devices.PiecewiseGraph(work, link.device, "the peer's decoding")
        self._x.copy_(torch.linspace(-1, 1, self._x.numel(), device="cpu").view_as(self._x))
        first = None
        with link.current():
            for (layer, tokens), graph in self.graphs.items():
                if tokens in self._plan.step_sizes:
                    self._ids.fill_(int(self.held[layer].argmax()))
                    if not graph.capture(self._trial, memory_of=first):
                        break
                    first = first or graph
        link.wait_for(link.fence())

    def _trial(self, run: devices.Work) -> bytes:
        self._link.wait_for(self._link.fence())
        self._rows.zero_()
        run()
        self._link.wait_for(self._link.fence())
        return self._rows.numpy().tobytes()

    def submit(self, routes: Routes, batch: ForwardBatch) -> PeerDecode | None:
        """Start the peer on a layer, and return this object to wait for. Return None if the peer sits out."""
        layer, tokens = routes.layer, len(routes.x)
        if (layer, tokens) not in self.graphs or not (batch.mode is Mode.DECODE or self._plan.peer_prefills):
            return None
        self._x[:tokens].copy_(routes.x, non_blocking=True)
        self._ids[:tokens].copy_(routes.ids, non_blocking=True)
        batch.breaks.on_host(self._start)(layer, tokens)
        return self

    def _start(self, layer: int, tokens: int) -> None:
        self._sent.renew()
        with self._link.current(after=self._sent):
            self.graphs[layer, tokens].run()
        self._done = self._link.fence()

    def wait(self, layer: int, tokens: int) -> None:
        self._link.wait_for(self._done)
        self._counters.peer_rows += int(np.count_nonzero(self.held[layer][self._ids.numpy()[:tokens]]))

    def add_to(self, values: torch.Tensor) -> None:
        values.add_(self._rows[: len(values)].to(self._device, non_blocking=True))  # one of each pair of rows is zeros
