"""The peers' part of a decode step. The graph copies a layer's routes to the host, and the peers' rows back."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np
import torch

from .... import device as devices
from ....models.batch import ForwardBatch, Mode, Routes
from ....models.config import Config
from ...counters import Counters
from ...planner.placement import Mask
from ..pending import Offload
from .channel import Channel
from .client import Reply, WorkerClient
from .mailbox import Mailbox
from .protocol import Question, Wire, lead_routes
from .stand_in import StandIn


class StepExchange(abc.ABC):
    """One peer's buffers for a step's layer, which the main card's graph copies to and from."""

    needs_weights = False

    def __init__(
        self, client: WorkerClient, held: Mask, config: Config, request: torch.Tensor, rows: torch.Tensor
    ) -> None:
        self.client, self.held, self.rows, self.row_numbers = client, held, rows, rows.numpy()
        # By the number of tokens: ids, routing weights and activations.
        self.sent = [Wire(config, False).step(request, tokens) for tokens in range(len(rows) // config.top_k + 1)]
        self.sent_numbers = [[part.numpy() for part in parts] for parts, _ in self.sent]

    @abc.abstractmethod
    def ask(self, layer: int, tokens: int, mine: np.ndarray) -> None:
        """Start the peer on the routes that are marked as its own. There are some."""

    @abc.abstractmethod
    def receive(self, routes: int) -> bool:
        """Wait until `rows` has so many, with zeros for the routes of others. Return False if the peer is lost."""


class SharedStepExchange(StepExchange):
    """With a card of this machine, whose graph uses the same buffers."""

    def __init__(self, client: WorkerClient, held: Mask, config: Config, mailbox: Mailbox) -> None:
        super().__init__(client, held, config, mailbox.step_request.for_card, mailbox.step_rows.for_card)
        self._mailbox, self._number, self._sizes = mailbox, 0, [len(payload) for _, payload in self.sent]
        self._channel: Channel | None = None

    def ask(self, layer: int, tokens: int, mine: np.ndarray) -> None:
        self._channel = self.client.ready
        if self._channel:
            self._mailbox.step_request.publish(self._sizes[tokens])
            self._number = self._mailbox.post(Question(layer, tokens))

    def receive(self, routes: int) -> bool:
        if not (self._channel and self._mailbox.wait(self._number, self._channel)):
            return False
        self._mailbox.step_rows.fetch(routes)
        return True


class NetworkStepExchange(StepExchange):
    """With any other worker, in messages. It gets only the tokens that need it, and returns a sum for each."""

    needs_weights = True

    def __init__(self, client: WorkerClient, held: Mask, config: Config, rows: int, device: torch.device) -> None:
        wire = Wire(config, False)
        request = devices.host_buffer((wire.step_bytes(rows),), torch.uint8, device).zero_()
        returned = devices.host_buffer((rows * config.top_k, config.width), torch.float32, device).zero_()
        super().__init__(client, held, config, request, returned)
        message, sums = torch.zeros_like(request), torch.zeros(rows, config.width, device="cpu", dtype=torch.float32)
        carved = (wire.step(message, tokens) for tokens in range(rows + 1))
        self._messages = [([part.numpy() for part in parts], payload) for parts, payload in carved]
        self._room, self._sums = sums.view(-1).view(torch.uint8), sums.numpy()
        self._places = np.zeros(0, np.int64)  # the routes whose rows the sums stand in for
        self._reply: Reply | None = None

    def ask(self, layer: int, tokens: int, mine: np.ndarray) -> None:
        (ids, weights, x), needing = self.sent_numbers[tokens], np.flatnonzero(mine.any(1))
        (sent_ids, sent_weights, sent_x), payload = self._messages[len(needing)]
        ids.take(needing, 0, sent_ids, "clip")
        x.take(needing, 0, sent_x, "clip")
        leads, sent_weights[:] = lead_routes(mine[needing], weights[needing])
        self._reply = self.client.ask(Question(layer, len(needing)), payload, self._room)
        self._places = needing * ids.shape[1] + leads

    def receive(self, routes: int) -> bool:
        count = len(self._places)
        self.row_numbers[:routes] = 0
        if not (self._reply and self._reply.wait(lambda answer: answer.rows == count)):
            return False
        self.row_numbers[self._places] = self._sums[:count]
        self._reply.channel.received_bytes += count * self._sums[0].nbytes
        return True


class PeerDecode:
    """It has a set of exchanges for each of a step's micro-batches, or one set if no step is split."""

    def __init__(
        self,
        device: torch.device,
        exchanges: Sequence[Sequence[StepExchange]],
        stand_in: StandIn,
        counters: Counters,
        in_short_prefills: bool,
    ) -> None:
        self._layers = [_LayerExchange(device, group, stand_in, counters) for group in exchanges]
        self._has_layer = np.any([exchange.held for exchange in exchanges[0]], (0, 2)).tolist()
        self._in_short_prefills, self.is_open = in_short_prefills, False  # until it is open, batches are dry runs

    def submit(self, routes: Routes, batch: ForwardBatch) -> Offload | None:
        """Start the peers on a layer, and return what to wait for. Return None if they sit out."""
        takes_part = batch.mode is Mode.DECODE or self._in_short_prefills
        if not (self.is_open and self._has_layer[routes.layer] and takes_part):
            return None
        (layer := self._layers[batch.micro_batch or 0]).submit(routes, batch)
        return layer


class _LayerExchange:
    """One batch's layer with all the peers. It has two graph breaks: one starts them, and one waits for them."""

    def __init__(
        self, device: torch.device, exchanges: Sequence[StepExchange], stand_in: StandIn, counters: Counters
    ) -> None:
        self._device, self.exchanges, self._stand_in, self._counters = device, exchanges, stand_in, counters
        self._copied = devices.Fence(device)
        self._asked: list[tuple[np.ndarray, int]] = []  # for each peer, a mask of its routes and their number

    def submit(self, routes: Routes, batch: ForwardBatch) -> None:
        layer, x, ids, weights, _ = routes
        for exchange in self.exchanges:
            for buffer, part in zip(exchange.sent[len(x)].tensors, (ids, weights, x), strict=True):
                if part is not weights or exchange.needs_weights:
                    buffer.copy_(part, non_blocking=True)
        batch.breaks.hand_off(self._start)(layer, len(x))

    def _start(self, launch_card: devices.Work | None, layer: int, tokens: int) -> None:
        self._copied.renew()
        if launch_card:
            launch_card()
        self._copied.synchronize()
        self._asked = []
        for exchange in self.exchanges:
            mine = exchange.held[layer].take(exchange.sent_numbers[tokens][0])
            if count := np.count_nonzero(mine):
                exchange.ask(layer, tokens, mine)
            self._asked.append((mine, int(count)))

    def wait(self, layer: int, tokens: int) -> None:
        for exchange, (mine, count) in zip(self.exchanges, self._asked, strict=True):
            if count and exchange.receive(mine.size):
                self._counters.peer_rows += count
            elif count:
                ids, _, x = exchange.sent[tokens].tensors
                computed = self._stand_in.rows(layer, 1, x.to(self._device), ids.to(self._device), ids.numpy()[mine])
                exchange.rows[: mine.size].copy_(computed.values)
            else:
                exchange.row_numbers[: mine.size] = 0

    def add_to(self, values: torch.Tensor) -> None:
        for exchange in self.exchanges:  # all but one of each route's rows are zeros
            values.add_(exchange.rows[: len(values)].to(self._device, non_blocking=True))
