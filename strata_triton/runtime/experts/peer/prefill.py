"""Prefill beside peers, where each layer's routes are divided among them and the main card."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from .... import device as devices
from ....device import phases
from ....kernels.scaled import Results
from ....kernels.slot_table import Integers
from ....models.batch import ForwardBatch, Pending, Routes, concatenated
from ....models.layers.base import Backend
from ....support.waiting import spin_until
from ...counters import Counters
from ...micro_batches import ChunkSplitter
from ...planner.plan import Plan
from ..prefill import CachedPrefill
from ..resident import ResidentExperts
from .exchange import Dispatch, Exchange, Flight
from .protocol import Question
from .stand_in import StandIn

# The host waits so long for the router, so that the peers can start before it launches the main card's part.
_ROUTER_SECONDS = 500e-6


@dataclass
class _LayerWork:
    """The micro-batches that have reached one layer's experts."""

    exchanges: Sequence[Exchange] = ()  # that take part in it
    submitted: list[tuple[Routes, Dispatch]] = field(default_factory=list)
    rows: Results | None = None  # the main card's, for all of them


class PeerPrefill:
    """The executor of prefill chunks.

    The main card computes its part of all micro-batches at the first `wait`, so its missing experts cross the bus once.
    """

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        main: ResidentExperts | CachedPrefill,
        exchanges: Sequence[Exchange],
        stand_in: StandIn,
        splitter: ChunkSplitter,
        counters: Counters,
    ) -> None:
        self.backend, self.main, self.exchanges, self.splitter = backend, main, exchanges, splitter
        self._stand_in, self._counters, config = stand_in, counters, plan.needs.config
        self.experts = config.experts
        self._ids = devices.host_buffer((plan.prefill, config.top_k), torch.int32, backend.device)
        self.is_open, self.work = False, _LayerWork()
        self._flights: list[Flight] = []  # that are under way, the oldest first

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        backend, (layer, x, ids, weights, chunk) = self.backend, routes
        phases.begin("send")
        cast = backend.kernels.cast_for_peers(x, backend.exact)
        if not self.is_open:  # this is a dry run of the main card's side
            return self.main.submit(routes, batch)
        if cast.values.shape[1] > x.shape[1]:
            cast = cast._replace(values=cast.values[:, : x.shape[1]].contiguous())
        if not self.work.submitted:  # an expert cache's own tiers serve a peer's routes once it is known to be lost
            has_tiers = isinstance(self.main, CachedPrefill)
            self.work.exchanges = [exchange for exchange in self.exchanges if exchange.client.ready or not has_tiers]
        first = sum(len(earlier.x) for earlier, _ in self.work.submitted)
        on_host = self._ids[first : first + len(x)].copy_(ids, non_blocking=True).numpy()
        question = Question(layer, len(x), chunk, first, phases.is_timing())
        dispatch = Dispatch(question, cast, weights, on_host)
        self.work.submitted.append((routes, dispatch))
        flights = {exchange: exchange.dispatch(dispatch) for exchange in self.work.exchanges}
        self._flights += flights.values()
        return _PendingAll(self, self.work, routes, dispatch, flights)

    def advance(self) -> None:
        for flight in self._flights:
            flight.advance()

    def start_peers(self, seconds: float) -> None:
        """Wait so long for the router, and advance the flights."""
        with self.splitter.counted_as("waiting"):
            spin_until(lambda: all(flight.sent.is_passed() for flight in self._flights), seconds, self.advance)
        self.advance()

    def forget_work(self) -> None:
        """Wait for what a chunk that has failed left under way, and drop its buffers."""
        for exchange in self.exchanges:
            exchange.drain()
        self.work, self._flights = _LayerWork(), []

    def main_ids(self, exchanges: Sequence[Exchange], dispatches: Sequence[Dispatch]) -> Integers:
        """Wait for the router, and return the experts of the routes that are no peer's."""
        self.start_peers(math.inf)
        if not exchanges:
            devices.synchronize(self.backend.device)
        ids = np.concatenate([dispatch.ids.reshape(-1) for dispatch in dispatches])
        for exchange in exchanges:
            ids = ids[~exchange.held[dispatches[0].question.layer][ids]]
        return ids

    def combine(self, routes: Routes, dispatch: Dispatch, flights: Mapping[Exchange, Flight], rows: Results) -> Results:
        """Wait for the peers' rows of a micro-batch, and put them among the main card's `rows`."""
        self.advance()
        for exchange, flight in flights.items():
            phases.begin("wait for the peer")
            with self.splitter.counted_as("waiting"):
                returned = flight.wait(self.advance)
            self._flights.remove(flight)
            if returned is None:
                rows = self._in_its_stead(exchange, routes, dispatch, rows)
                continue
            if returned.arrival:
                returned.arrival.wait()
            phases.begin("sum")
            rows = returned.insert(rows)
            self._counters.peer_rows += returned.routes
            self.splitter.peer_seconds[exchange] += returned.seconds
            if dispatch.question.is_timed and returned.answer:
                _note_phases(exchange.client.name, returned.answer.microseconds, returned.answered)
        return rows

    def _in_its_stead(self, exchange: Exchange, routes: Routes, dispatch: Dispatch, rows: Results) -> Results:
        phases.begin("expert copies")
        layer, x, ids, _, chunk = routes
        if not len(mine := np.flatnonzero(exchange.held[layer].take(dispatch.ids))):
            return rows
        with self.splitter.counted_as("copying experts"):
            computed = self._stand_in.rows(layer, chunk, x, ids, dispatch.ids.flat[mine])
        places = devices.send(mine, self.backend.device)
        scales = None if computed.scales is None else computed.scales[places]
        return rows.with_rows(places, Results(computed.values[places], scales, computed.span))


def _note_phases(name: str, microseconds: Sequence[int], answered: float) -> None:
    """Place what a worker has timed just before its answer arrived."""
    lanes = (f"to peer {name}", "copy"), (f"peer {name}", "experts"), (f"from peer {name}", "copy")
    start = answered - 1e-6 * sum(microseconds)
    for (lane, phase), length in zip(lanes, microseconds, strict=True):
        phases.note(lane, phase, start, start := start + 1e-6 * length)


@dataclass
class _PendingAll:
    """A layer's experts while the main card and the peers compute them. `wait` combines their rows."""

    executor: PeerPrefill
    work: _LayerWork
    routes: Routes
    dispatch: Dispatch
    flights: Mapping[Exchange, Flight]

    def wait(self) -> torch.Tensor:
        executor, work, (layer, _, ids, weights, chunk) = self.executor, self.work, self.routes
        if work.rows is None:
            submitted, dispatches = zip(*work.submitted, strict=True)
            inputs = concatenated([part.x for part in submitted]), concatenated([part.ids for part in submitted])
            executor.start_peers(_ROUTER_SECONDS)
            with executor.splitter.counted_as("copying experts"):  # which a split does not double
                work.rows = executor.main.rows(
                    layer, chunk, *inputs, functools.partial(executor.main_ids, work.exchanges, dispatches)
                )
            work.submitted = []
            executor.work = _LayerWork()  # for the next layer
        first = self.dispatch.question.first * ids.shape[1]
        rows = executor.combine(self.routes, self.dispatch, self.flights, work.rows.part(first, first + ids.numel()))
        return executor.backend.kernels.combine(rows, ids, weights, executor.experts)
