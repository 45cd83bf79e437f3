"""A prefill chunk's traffic with the peer: dispatch sends it activations, and combine brings its rows back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .... import device as devices
from ....device import phases
from ....kernels.scaled import CastRows, Results, as_words
from ....kernels.slot_table import Integers
from ....models.batch import Routes
from ....models.layers.base import Backend
from ...counters import Counters
from ...micro_batches import ChunkSplitter
from ...planner.plan import Plan
from ..resident import HeldExperts
from ..transport import Link

Form = tuple[tuple[int, ...], torch.dtype]


def _carve(buffer: torch.Tensor, forms: Sequence[Form]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Cut tensors of these shapes and types from some bytes, each aligned. Also return the bytes that they span."""
    tensors, end = [], 0
    for shape, dtype in forms:
        first = end + -end % 16
        end = first + math.prod(shape) * dtype.itemsize
        tensors.append(buffer[first:end].view(dtype).view(shape))
    return tensors, buffer[:end]


@dataclass
class Dispatch:
    """One micro-batch in one layer. It keeps the buffers that other streams use, until those have finished."""

    layer: int
    first: int  # its first token, in the chunk
    send_buffer: torch.Tensor  # bytes on the main card
    receive_buffer: torch.Tensor
    ready: devices.Fence  # both buffers are, and the ids are on the host
    ids: torch.Tensor  # on the host
    computed: Results | None = None  # on the peer, with a row for every route, until their return is queued
    returned: tuple[torch.Tensor, Results, devices.Fence] | None = None  # the peer's routes, their rows, the arrival


class PeerExchange:
    """A micro-batch owns the part of each buffer that its tokens do, so two can be under way."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        link: Link,
        experts: HeldExperts,
        splitter: ChunkSplitter,
        counters: Counters,
    ) -> None:
        self._backend, self._link, self.experts = backend, link, experts
        self._splitter, self._counters, self._top_k = splitter, counters, plan.needs.config.top_k
        self._out_stride, self._back_stride = plan.needs.exchange_bytes(1)
        sizes = plan.prefill * self._out_stride, plan.prefill * self._back_stride
        self._out_staging, self._back_staging = map(link.staging, sizes)
        self._ids = link.host_buffer((plan.prefill, self._top_k), torch.int32)
        self._routes = link.host_buffer((plan.prefill * self._top_k,), torch.int64)
        self._inbox, self._outbox = (torch.empty(size, dtype=torch.uint8, device=link.device) for size in sizes)
        self.under_way: dict[int, Dispatch] = {}  # by their first token

    def cast(self, layer: int, chunk: int, x: torch.Tensor) -> CastRows:
        """Cast activations to the form in which the peer's kernels read them, which halves what crosses the bus."""
        backend, (gate, up, _) = self._backend, self.experts.matrices[layer]
        return backend.kernels.cast_for(x, gate, up, chunk * self._top_k, backend.exact, backend.rules)

    def dispatch(self, routes: Routes, first: int) -> Dispatch:
        """Send a micro-batch's routes. The peer starts on them without the host, which learns the ids later."""
        phases.begin("send")
        link, (layer, x, ids, _, chunk), offset = self._link, routes, first * self._out_stride
        values, scales, run = self.cast(layer, chunk, x)
        forms = [(tuple(part.shape), part.dtype) for part in (values, scales, ids)]
        packed, send_buffer = _carve(x.new_empty(len(x) * self._out_stride, dtype=torch.uint8), forms)
        for room, part in zip(packed, (values, scales, ids), strict=True):
            room.copy_(part)
        receive_buffer = x.new_empty(len(x) * self._back_stride, dtype=torch.uint8)
        on_host = self._ids[first : first + len(x)].copy_(ids, non_blocking=True)
        earlier = list(self.under_way.values())
        dispatch = Dispatch(layer, first, send_buffer, receive_buffer, devices.Fence(x.device), on_host)
        self.under_way[first] = dispatch

        (values, scales, ids), inbox = _carve(self._inbox[offset:], forms)
        with link.blamed():
            arrived = link.outbound.move([(inbox, send_buffer)], self._out_staging[offset:], dispatch.ready)
        for other in earlier:  # ahead of this one's work in the peer's queue
            self.start_return(other)
        with link.current(after=arrived), phases.lane(link.name, link.device):
            dispatch.computed = self.experts.rows(layer, chunk, CastRows(values, scales, run), ids)
        if dispatch.ready.is_passed():  # otherwise the host queues more work before it waits for the ids
            self.start_return(dispatch)
        return dispatch

    def ids_of(self, dispatch: Dispatch) -> Integers:
        """Wait for the router, and return each route's expert."""
        with self._splitter.counted_as("waiting"):
            dispatch.ready.synchronize()
        return dispatch.ids.numpy().reshape(-1)

    def start_return(self, dispatch: Dispatch) -> None:
        """Queue the return of the peer's rows, once. That needs their number, so the host waits for the router."""
        if dispatch.computed is None:
            return
        link, computed, dispatch.computed = self._link, dispatch.computed, None
        peers = np.flatnonzero(self.experts.held[dispatch.layer].take(self.ids_of(dispatch)))
        if not len(peers):
            return
        self._counters.peer_rows += len(peers)
        on_host, offset = self._routes[dispatch.first * self._top_k :][: len(peers)], dispatch.first * self._back_stride
        on_host.numpy()[:] = peers
        parts = [part for part in (computed.values, computed.scales) if part is not None]
        forms: list[Form] = [*(((len(peers), part.shape[1]), part.dtype) for part in parts), (peers.shape, torch.int64)]
        (*gathered, routes), outbox = _carve(self._outbox[offset:], forms)
        with link.current(), phases.lane(link.name, link.device):
            phases.begin("gather")
            routes.copy_(on_host, non_blocking=True)
            for part, out in zip(parts, gathered, strict=True):
                torch.index_select(as_words(part), 0, routes, out=as_words(out))
        (values, *scales, places), landed = _carve(dispatch.receive_buffer, forms)
        with link.blamed():
            arrival = link.inbound.move([(landed, outbox)], self._back_staging[offset:], link.fence())
        dispatch.returned = places, Results(values, scales[0] if scales else None, computed.span), arrival

    def combine(self, dispatch: Dispatch, rows: Results) -> Results:
        """Wait for the peer's rows of a micro-batch, and put them among the main card's `rows`."""
        phases.begin("wait for the peer")
        self.start_return(dispatch)
        with self._splitter.counted_as("waiting"):
            # With no row to return, the peer may still be reading what it was sent.
            self._link.wait_for(dispatch.returned[2] if dispatch.returned else self._link.fence())
        phases.begin("sum")
        del self.under_way[dispatch.first]
        return rows.with_rows(*dispatch.returned[:2]) if dispatch.returned else rows
