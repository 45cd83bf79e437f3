"""A window's exchange with the peer. Graphs hold its copies, so they always go through pinned memory."""

from __future__ import annotations

import functools
import itertools
import logging

import numpy as np
import torch

from ... import device as devices
from ...kernels.matrices import DECODE_ROWS
from ...kernels.scaled import Results
from ...models.config import Config
from ...models.layers import Target
from ...models.memory import Sequencer
from ..experts import Ending
from .holding import HeldExperts
from .link import Link

_log = logging.getLogger(__name__)


class WindowExchange:
    def __init__(self, target: Target, config: Config, link: Link, experts: HeldExperts) -> None:
        self._target, self._config, self._link, self._experts = target, config, link, experts
        self._x = link.host_buffer((DECODE_ROWS, config.width), torch.float32).zero_()
        self._ids = link.host_buffer((DECODE_ROWS, config.top_k), torch.int32).zero_()
        self._rows = link.host_buffer((DECODE_ROWS * config.top_k, config.width), torch.float32).zero_()
        self._routed, self._done, self.rows = devices.Fence(target.device), link.run(lambda: None), 0
        self._graphs: dict[tuple[int, int], devices.Work] = {}

    def compute(self, layer: int, tokens: int) -> None:
        """The peer's part. The routes that are not its own get zeros."""
        x, ids = (part[:tokens].to(self._link.device, non_blocking=True, copy=True) for part in (self._x, self._ids))
        self._rows[: ids.numel()].copy_(self._experts.rows(layer, tokens, x, ids).values, non_blocking=True)

    def capture(self, longest: int) -> None:
        """On the peer's stream."""
        if devices.has_graphs(self._link.device) and (fault := self._record(longest)):
            self._graphs.clear()
            _log.warning("%s decodes eagerly, which is slower: %s", self._link.name, fault)

    def _record(self, longest: int) -> str:
        held, recorder = self._experts.held, devices.SegmentRecorder(self._link.device)
        for layer, tokens in itertools.product(np.flatnonzero(held.any(1)).tolist(), range(longest, 0, -1)):
            work = functools.partial(self.compute, layer, tokens)
            work()  # so that its kernels and tables are in place
            graphs, fault = recorder.record(work)
            if fault:
                return fault
            self._graphs[layer, tokens] = graphs[0]
        self._x.copy_(torch.linspace(-1, 1, self._x.numel(), device="cpu").view_as(self._x))
        self._ids.fill_(int(held[layer].argmax()))
        return "" if self._answer(graphs[0]) == self._answer(work) else "its graphs compute wrongly"

    def _answer(self, work: devices.Work) -> bytes:
        self._rows.zero_()
        work()
        self._link.wait_for(devices.Fence(self._link.device))
        return self._rows.numpy().tobytes()

    def send(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, sequencer: Sequencer
    ) -> Ending:
        tokens = len(x)
        self._x[:tokens].copy_(x, non_blocking=True)
        self._ids[:tokens].copy_(ids, non_blocking=True)
        sequencer.pause(lambda _: self._start(layer, tokens))

        def total(own: Results) -> torch.Tensor:
            own.values.add_(self._rows[: ids.numel()].to(x.device, non_blocking=True))  # one of each pair is 0
            return self._target.backend.combine(own, ids, routing_weights, self._config.experts)

        return Ending(total, functools.partial(self._wait, layer, tokens))

    def _start(self, layer: int, tokens: int) -> None:
        self._routed.renew()
        work = self._graphs.get((layer, tokens)) or functools.partial(self.compute, layer, tokens)
        self._done = self._link.run(work, after=self._routed)

    def _wait(self, layer: int, tokens: int) -> None:
        self._link.wait_for(self._done)
        self.rows += int(np.count_nonzero(self._experts.held[layer][self._ids.numpy()[:tokens]]))
