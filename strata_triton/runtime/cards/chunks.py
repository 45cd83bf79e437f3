"""A prompt chunk's exchange with the peer: activations go out, and the rows of its experts come back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ... import device as devices
from ...device import phases
from ...kernels.paths import PathRules
from ...kernels.scaled import CastRows, Results, as_words
from ...kernels.slot_table import Integers
from ...models.layers import Target
from ..plan import Plan
from .cutting import Cutter
from .holding import HeldExperts
from .link import Link

Form = tuple[tuple[int, ...], torch.dtype]


def _carve(buffer: torch.Tensor, forms: Sequence[Form]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Tensors of these shapes and types in some bytes, each aligned for the kernels; and the bytes that they span."""
    tensors, end = [], 0
    for shape, dtype in forms:
        first = end + -end % 16
        end = first + math.prod(shape) * dtype.itemsize
        tensors.append(buffer[first:end].view(dtype).view(shape))
    return tensors, buffer[:end]


@dataclass
class Errand:
    """A piece of a chunk in one layer. It keeps what the other streams use, until the host has seen them finish."""

    layer: int
    first: int  # token, in the chunk
    parcel: torch.Tensor  # bytes on the main card: what goes out
    landing: torch.Tensor  # and room for what comes back
    sent: devices.Fence  # both are ready, and the ids are on the host
    ids: torch.Tensor  # those
    computed: Results | None = None  # on the peer, with a row for every route, until it is recalled
    returned: tuple[torch.Tensor, Results, devices.Fence] | None = None  # the peer's routes, and their rows


class ChunkExchange:
    """A piece owns the part of each buffer that its tokens do, so two can be under way."""

    def __init__(
        self, target: Target, plan: Plan, rules: PathRules, link: Link, experts: HeldExperts, cutter: Cutter
    ) -> None:
        self._target, self._rules, self._link, self._experts, self._cutter = target, rules, link, experts, cutter
        self._used, self.rows = plan.needs.config.top_k, 0
        self._out_stride, self._back_stride = plan.needs.exchange_bytes(1, plan.machine.repacked)
        sizes = plan.prefill * self._out_stride, plan.prefill * self._back_stride
        self._out_staging, self._back_staging = map(link.staging, sizes)
        self._ids = link.host_buffer((plan.prefill, self._used), torch.int32)
        self._routes = link.host_buffer((plan.prefill * self._used,), torch.int64)
        self._inbox, self._outbox = (torch.empty(size, dtype=torch.uint8, device=link.device) for size in sizes)
        self._errands: dict[int, Errand] = {}  # by their first token

    def cast(self, layer: int, chunk: int, x: torch.Tensor) -> CastRows:
        gate, up, _ = self._experts.layers[layer]
        return self._target.backend.cast_for(x, gate, up, chunk * self._used, self._target.exact, self._rules)

    def send(self, layer: int, chunk: int, first: int, x: torch.Tensor, ids: torch.Tensor) -> Errand:
        """The peer starts without the host, which learns the routes later."""
        phases.begin("send")
        link, tokens, offset = self._link, len(x), first * self._out_stride
        values, scales, run = self.cast(layer, chunk, x)
        forms = [(tuple(part.shape), part.dtype) for part in (values, scales, ids)]
        packed, parcel = _carve(x.new_empty(tokens * self._out_stride, dtype=torch.uint8), forms)
        for own, part in zip(packed, (values, scales, ids), strict=True):
            own.copy_(part)
        landing = x.new_empty(tokens * self._back_stride, dtype=torch.uint8)
        on_host = self._ids[first : first + tokens].copy_(ids, non_blocking=True)
        earlier = list(self._errands.values())
        errand = self._errands[first] = Errand(layer, first, parcel, landing, devices.Fence(x.device), on_host)

        (values, scales, ids), inbox = _carve(self._inbox[offset:], forms)
        with link.blamed():
            arrived = link.outward.move([(inbox, parcel)], self._out_staging[offset:], errand.sent)
        for other in earlier:  # ahead of this one's work in the peer's queue
            self.recall(other)

        def compute() -> None:
            with phases.lane(link.name, link.device):
                errand.computed = self._experts.rows(layer, chunk, CastRows(values, scales, run), ids)

        link.run(compute, after=arrived)
        if errand.sent.is_passed():  # otherwise the host queues more work before it waits for the routes
            self.recall(errand)
        return errand

    def routes_of(self, errand: Errand) -> Integers:
        """Each route's expert."""
        with self._cutter.counted_as("waiting"):
            errand.sent.synchronize()
        return errand.ids.numpy().reshape(-1)

    def recall(self, errand: Errand) -> None:
        """Queue the return of the rows. That needs their number, so the host waits for the piece's router."""
        if errand.computed is None:
            return
        link, computed, errand.computed = self._link, errand.computed, None
        own = np.flatnonzero(self._experts.held[errand.layer].take(self.routes_of(errand)))
        if not len(own):
            return
        self.rows += len(own)
        on_host, offset = self._routes[errand.first * self._used :][: len(own)], errand.first * self._back_stride
        on_host.numpy()[:] = own
        parts = [part for part in (computed.values, computed.scales) if part is not None]
        forms: list[Form] = [*(((len(own), part.shape[1]), part.dtype) for part in parts), (own.shape, torch.int64)]
        (*gathered, routes), outbox = _carve(self._outbox[offset:], forms)

        def gather() -> None:
            with phases.lane(link.name, link.device):
                phases.begin("gather")
                routes.copy_(on_host, non_blocking=True)
                for part, out in zip(parts, gathered, strict=True):
                    torch.index_select(as_words(part), 0, routes, out=as_words(out))

        ready = link.run(gather)
        (values, *scales, places), landing = _carve(errand.landing, forms)
        with link.blamed():
            arrival = link.homeward.move([(landing, outbox)], self._back_staging[offset:], ready)
        errand.returned = places, Results(values, scales[0] if scales else None, computed.span), arrival

    def complete(self, errand: Errand, rows: Results) -> Results:
        """The main card's `rows` of the piece, with the peer's among them."""
        phases.begin("wait for the peer")
        self.recall(errand)
        with self._cutter.counted_as("waiting"):
            # With no row to return, the peer may still be reading what it was sent.
            self._link.wait_for(errand.returned[2] if errand.returned else self._link.run(lambda: None))
        phases.begin("sum")
        del self._errands[errand.first]
        return rows.with_rows(*errand.returned[:2]) if errand.returned else rows

    def abandon(self) -> None:
        """Once the link is drained."""
        self._errands.clear()
