"""The peers' part of a decode step. It is small, so it travels in the messages, to this machine's cards too."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from .... import device as devices
from ....kernels.slot_table import Integers
from ....models.batch import ForwardBatch, Mode, Routes
from ...counters import Counters
from ...planner.placement import Mask
from ...planner.plan import Plan
from .client import Reply, WorkerClient
from .protocol import Question, Wire, lead_routes
from .stand_in import StandIn


class StepExchange:
    """One peer's messages in a decode step. It gets only the tokens that need it."""

    def __init__(self, client: WorkerClient, held: Mask, sums: bool, wire: Wire, rows: int) -> None:
        self.client, self.held, self.sums, width = client, held, sums, wire.config.width
        request, self._room = torch.zeros(2, wire.step_bytes(rows), dtype=torch.uint8, device="cpu")
        carved = (wire.step(request, tokens) for tokens in range(rows + 1))
        self._requests = [([part.numpy() for part in parts], payload) for parts, payload in carved]
        self._returned = (
            self._room[: len(self._room) // (4 * width) * 4 * width].view(torch.float32).view(-1, width).numpy()
        )
        self.routes: Integers = np.zeros(0, np.int64)  # that are this peer's, in the layer under way
        self._places = self.routes  # the routes whose rows it returns
        self._reply: Reply | None = None

    def ask(self, layer: int, ids: np.ndarray, weights: np.ndarray, x: np.ndarray) -> None:
        mine = self.held[layer].take(ids)
        self.routes = self._places = mine.ravel().nonzero()[0]
        if not len(self.routes):
            return
        tokens = mine.any(1).nonzero()[0] if len(ids) > 1 else self.routes[:1] * 0
        (sent_ids, sent_weights, sent_x), payload = self._requests[len(tokens)]
        ids.take(tokens, 0, sent_ids, "clip")
        x.take(tokens, 0, sent_x, "clip")
        if self.sums:
            leads, sent_weights[:] = lead_routes(mine[tokens], weights[tokens])
            self._places = tokens * ids.shape[1] + leads
        self._reply = self.client.ask(Question(layer, len(tokens)), payload, self._room)

    def receive(self, rows: np.ndarray) -> bool:
        """Write what the peer returns among the `rows` of all routes. Return False if it is lost."""
        count = len(self._places)
        if not (self._reply and self._reply.wait(lambda answer: answer.rows == count)):
            return False
        rows[self._places] = self._returned[:count]
        self._reply.channel.received_bytes += 4 * count * rows.shape[1]
        return True


class PeerDecode:
    """The graph copies a layer's routes to the host, and the rows of all the peers back. Two breaks lie between."""

    def __init__(
        self,
        device: torch.device,
        plan: Plan,
        exchanges: Sequence[StepExchange],
        stand_in: StandIn,
        counters: Counters,
        in_short_prefills: bool,
    ) -> None:
        config, rows = plan.needs.config, plan.decode_rows
        self._device, self._exchanges, self._stand_in, self._counters = device, exchanges, stand_in, counters
        self._in_short_prefills, self._needs_weights = in_short_prefills, any(peer.sums for peer in exchanges)
        self._has_layer = np.any([exchange.held for exchange in exchanges], (0, 2)).tolist()
        forms = [
            ((rows, config.top_k), torch.int32),
            ((rows, config.top_k), torch.float32),
            ((rows, config.width), torch.float32),
        ]
        self._sent = [devices.host_buffer(shape, dtype, device).zero_() for shape, dtype in forms]
        self._sent_numbers = [[part.numpy()[:tokens] for part in self._sent] for tokens in range(rows + 1)]
        self._rows = devices.host_buffer((rows * config.top_k, config.width), torch.float32, device).zero_()
        self._row_numbers, self._copied = self._rows.numpy(), devices.Fence(device)
        self.is_open = False  # until then, batches are dry runs

    def submit(self, routes: Routes, batch: ForwardBatch) -> PeerDecode | None:
        """Start the peers on a layer, and return this object to wait for. Return None if they sit out."""
        layer, x, ids, weights, _ = routes
        if not (self.is_open and self._has_layer[layer] and (batch.mode is Mode.DECODE or self._in_short_prefills)):
            return None
        for buffer, part in zip(self._sent, (ids, weights, x), strict=True):
            if part is not weights or self._needs_weights:
                buffer[: len(x)].copy_(part, non_blocking=True)
        batch.breaks.hand_off(self._start)(layer, len(x))
        return self

    def _start(self, launch_card: devices.Work | None, layer: int, tokens: int) -> None:
        self._copied.renew()
        if launch_card:
            launch_card()
        self._copied.synchronize()
        for exchange in self._exchanges:
            exchange.ask(layer, *self._sent_numbers[tokens])

    def wait(self, layer: int, tokens: int) -> None:
        ids, _, x = self._sent_numbers[tokens]
        rows = self._row_numbers[: ids.size]
        rows.fill(0)
        for exchange in self._exchanges:
            if not len(routes := exchange.routes):
                continue
            if exchange.receive(rows):
                self._counters.peer_rows += len(routes)
            else:
                x_there, ids_there = (torch.from_numpy(part).to(self._device) for part in (x, ids))
                computed = self._stand_in.rows(layer, 1, x_there, ids_there, ids.flat[routes])
                rows[routes] = computed.values.cpu().numpy()[routes]

    def add_to(self, values: torch.Tensor) -> None:
        values.add_(self._rows[: len(values)].to(self._device, non_blocking=True))  # one of each pair of rows is zeros
