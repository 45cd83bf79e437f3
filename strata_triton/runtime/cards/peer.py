"""The routed experts of a model that has a peer: each layer's work is split between the two cards."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from ... import device as devices
from ...kernels.matrices import DECODE_ROWS
from ...kernels.paths import PathRules, whole_chunk
from ...kernels.scaled import Results
from ...kernels.slot_table import Integers
from ...models.layers import Later, RoutedExperts, Target
from ...models.memory import Sequencer
from ...models.tensors import ModelTensors
from ...support.sizes import size_text
from ..experts import Ending, ExpertWork, Traffic
from ..options import LoadOptions
from ..plan import Plan
from .chunks import ChunkExchange, Errand
from .cutting import Cutter
from .holding import HeldExperts
from .link import Link
from .seating import Mask
from .windows import WindowExchange

_log = logging.getLogger(__name__)


@dataclass
class _Layer:
    """The pieces of a chunk that have reached a layer's experts."""

    errands: list[Errand] = field(default_factory=list)
    inputs: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    rows: Results | None = None  # the main card's, of them all


class WithPeer:
    """A placement around the main card's own. Until `open` only the main card's side is rehearsed."""

    def __init__(
        self, target: Target, plan: Plan, tensors: ModelTensors, rules: PathRules, options: LoadOptions,
        own: ExpertWork, held: Mask, cutter: Cutter,
    ) -> None:  # fmt: skip
        assert plan.peer
        self._target, self._plan, self._config, self.own = target, plan, plan.needs.config, own
        self._link = link = Link(
            "peer", torch.device(plan.peer.machine.name), target.device, options.switch("direct_copies")
        )
        self._layer, self._rehearsing, self._busy, self._cutter = _Layer(), True, False, cutter

        def allocate() -> None:
            self._experts = HeldExperts(
                Target(target.backend, link.device, target.exact), plan.needs, tensors, held, rules
            )
            self._chunks = ChunkExchange(target, plan, rules, link, self._experts, cutter) if plan.exchanges else None

        link.run(allocate)
        self._windows = WindowExchange(target, self._config, link, self._experts)

    def open(self, prepare: Callable[[], None], show: bool) -> None:
        plan, link, config = self._plan, self._link, self._config

        def both() -> None:
            """The peer comes first, since a path that it sets aside changes what it is sent."""
            sizes = plan.prefill if self._chunks else 1, config.experts, config.top_k
            link.run(lambda: self._target.backend.prepare(self._rehearse, *sizes, link.device, show))
            prepare()
            link.run(lambda: self._experts.load(f"Loading {link.name}", show))

        self.own.open(both, show)
        link.run(lambda: self._windows.capture(plan.spec))
        self._rehearsing = False
        assert plan.peer
        _log.info(
            "%s computes %d experts (%s) for %s, with exchange buffers of %s and %s",
            *(link.name, sum(plan.peer.experts), size_text(plan.peer.expert_bytes)),
            *("prompts and decode" if self._chunks else "decode only", size_text(plan.peer.exchange_bytes)),
            "direct copies" if link.is_direct else "copies through the host",
        )

    def _rehearse(self, tokens: int) -> None:
        """The peer's launches."""
        self._experts.rehearse_load()
        x = torch.empty(tokens, self._config.width, dtype=torch.float32, device=self._link.device)
        ids = x.new_zeros(tokens, self._config.top_k, dtype=torch.int32)
        for layer in range(self._config.blocks):
            rows = self._chunks.cast(layer, tokens, x) if self._chunks and tokens > DECODE_ROWS else x
            self._experts.rows(layer, tokens, rows, ids)

    def routed(self, layer: int) -> RoutedExperts:
        return functools.partial(self._run, layer)

    def _run(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, sequencer: Sequencer
    ) -> torch.Tensor | Later:
        chunk, takes_part = whole_chunk() or len(x), self._chunks or sequencer.decodes
        if len(x) <= DECODE_ROWS:
            if takes_part and not self._rehearsing and self._experts.held[layer].any():
                ending = self._windows.send(layer, x, ids, routing_weights, sequencer)
            else:
                ending = Ending.alone(self._target, ids, routing_weights, self._config.experts)
            return self.own.window(layer, x, ids, routing_weights, sequencer, ending)
        if whole_chunk():
            return self._start(layer, chunk, x, ids, routing_weights)
        return sequencer.apply(
            lambda x, _, *own: self._start(layer, chunk, x, *own)(), x, x.shape[1], ids, routing_weights
        )

    def _start(
        self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor
    ) -> Later:
        """The main card's experts wait for all the pieces, so that those that are streamed cross the bus once."""
        exchange, combine, experts = self._chunks, self._target.backend.combine, self._config.experts
        if exchange is None or self._rehearsing:
            if exchange:
                exchange.cast(layer, chunk, x)
            rows = self.own.rows(layer, chunk, x, ids)
            return lambda: combine(rows, ids, routing_weights, experts)
        own, first = self._layer, sum(len(rows) for rows, _ in self._layer.inputs)
        own.errands.append(errand := exchange.send(layer, chunk, first, x, ids))
        own.inputs.append((x, ids))

        def routes() -> Integers:
            for errand in own.errands:  # the host is about to be busy with the main card's misses
                exchange.recall(errand)
            every = np.concatenate([exchange.routes_of(errand) for errand in own.errands])
            return every[~self._experts.held[layer][every]]

        def total() -> torch.Tensor:
            if own.rows is None:
                whole = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*own.inputs, strict=True))
                with self._cutter.counted_as("streaming"):  # which a cut does not double
                    own.rows, self._layer = self.own.rows(layer, chunk, next(whole), next(whole), routes), _Layer()
                own.inputs, own.errands = [], []
            rows = own.rows.part(first * ids.shape[1], first * ids.shape[1] + ids.numel())
            return combine(exchange.complete(errand, rows), ids, routing_weights, experts)

        return total

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        if self._busy:  # work has failed, and its buffers may stand where the cache's slots must go again
            self._link.drain()
            self._layer = _Layer()
            if self._chunks:
                self._chunks.abandon()
        self._busy = True
        with self.own.working():
            yield
        self._busy = False

    def make_room(self, tokens: int, all_logits: bool) -> None:
        self.own.make_room(tokens, all_logits)
        if self._chunks and tokens > DECODE_ROWS:  # one block, or those of each new length would pile up
            size = self._plan.needs.peer_work_bytes(self._plan.prefill, True, True)
            self._link.run(lambda: devices.reserve(size, self._link.device))

    def traffic(self) -> Traffic:
        return self.own.traffic()._replace(peer_rows=self._windows.rows + (self._chunks.rows if self._chunks else 0))

    def pauses_in(self, tokens: int) -> bool:
        return True

    def fill(self, ranking: Integers, show: bool) -> None:
        self.own.fill(ranking, show)

    def waits_for_host(self, tokens: int) -> bool:
        return self.own.waits_for_host(tokens)

    def catch_up(self) -> None:
        self.own.catch_up()

    def send_off(self) -> None:
        self.own.send_off()

    def forget(self) -> None:
        self.own.forget()

    def close(self) -> None:
        try:
            self._link.drain()
        finally:
            self.own.close()
