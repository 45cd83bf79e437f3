"""Prefill beside a peer, where each layer's routes are divided between the two cards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ....kernels.scaled import Results
from ....kernels.slot_table import Integers
from ....models.batch import ForwardBatch, Pending, Routes, concatenated
from ....models.layers.base import Backend
from ...micro_batches import ChunkSplitter
from ..prefill import CachedPrefill
from ..resident import ResidentExperts
from .exchange import Dispatch, PeerExchange


@dataclass
class _LayerWork:
    """The micro-batches that have reached one layer's experts."""

    submitted: list[tuple[Routes, Dispatch]] = field(default_factory=list)
    rows: Results | None = None  # the main card's, for all of them


class PeerPrefill:
    """The executor of prefill chunks.

    The main card computes its part of all micro-batches at the first `wait`, so its missing experts cross the bus once.
    """

    def __init__(
        self, backend: Backend, main: ResidentExperts | CachedPrefill, exchange: PeerExchange, splitter: ChunkSplitter
    ) -> None:
        self.kernels, self.main, self.exchange, self.splitter = backend.kernels, main, exchange, splitter
        self.is_open, self.work = False, _LayerWork()

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        if not self.is_open:  # this is a dry run of the main card's side
            self.exchange.cast(routes.layer, routes.chunk, routes.x)
            return self.main.submit(routes, batch)
        dispatch = self.exchange.dispatch(routes, first=sum(len(earlier.x) for earlier, _ in self.work.submitted))
        self.work.submitted.append((routes, dispatch))
        return _PendingBoth(self, self.work, routes, dispatch)

    def forget_work(self) -> None:
        """Drop the buffers of a chunk that has failed. The link must be drained first."""
        self.work = _LayerWork()
        self.exchange.under_way.clear()

    def main_ids(self, dispatches: Sequence[Dispatch]) -> Integers:
        """Return the experts of the routes that are not the peer's."""
        for dispatch in dispatches:  # the host is about to be busy with the main card's misses
            self.exchange.start_return(dispatch)
        ids = np.concatenate([self.exchange.ids_of(dispatch) for dispatch in dispatches])
        return ids[~self.exchange.experts.held[dispatches[0].layer][ids]]


@dataclass
class _PendingBoth:
    """A layer's experts while both cards compute them. `wait` combines their rows."""

    executor: PeerPrefill
    work: _LayerWork
    routes: Routes
    dispatch: Dispatch

    def wait(self) -> torch.Tensor:
        executor, work, (layer, _, ids, weights, chunk) = self.executor, self.work, self.routes
        if work.rows is None:
            submitted, dispatches = zip(*work.submitted, strict=True)
            inputs = concatenated([part.x for part in submitted]), concatenated([part.ids for part in submitted])
            with executor.splitter.counted_as("copying experts"):  # which a split does not double
                work.rows = executor.main.rows(layer, chunk, *inputs, functools.partial(executor.main_ids, dispatches))
            work.submitted = []
            executor.work = _LayerWork()  # for the next layer
        first = self.dispatch.first * ids.shape[1]
        rows = executor.exchange.combine(self.dispatch, work.rows.part(first, first + ids.numel()))
        return executor.kernels.combine(rows, ids, weights, executor.exchange.experts.held.shape[1])
