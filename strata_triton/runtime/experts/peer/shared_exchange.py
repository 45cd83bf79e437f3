"""Prefill with a card of this machine, through a buffer that both processes reach. A row returns for each route."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch

from .... import device as devices
from ....support.waiting import spin_until
from ...planner.placement import Mask
from ...planner.plan import Plan
from .channel import FOR_EVER, Channel
from .client import WorkerClient
from .exchange import NOTHING, Dispatch, Exchange, Returned
from .mailbox import Mailbox
from .protocol import Answer, Wire


class SharedExchange(Exchange):
    """If it `is_direct`, the buffer is in the main card's memory, and else in the host's."""

    def __init__(
        self,
        client: WorkerClient,
        held: Mask,
        plan: Plan,
        device: torch.device,
        mailbox: Mailbox,
        buffer: devices.SharedBuffer,
        is_direct: bool,
    ) -> None:
        super().__init__(client, held, plan, device, sums=False)
        self.mailbox, self.buffer, self.is_direct, self.ids = mailbox, buffer, is_direct, mailbox.chunk_ids.numpy()
        places = functools.partial(
            _places, self.wire, *buffer.bytes.split([plan.prefill * self.out_stride, plan.prefill * self.back_stride])
        )
        self._places = functools.lru_cache(4)(places)  # every layer has the same

    def dispatch(self, dispatch: Dispatch) -> _SharedFlight:
        (_, tokens, _, first, _), (values, scales, _) = dispatch[:2]
        rooms, back = self._places(first * self.out_stride, first * self.back_stride, tokens)
        if not self.is_direct:
            landing = values.new_empty(tokens * self.back_stride, dtype=torch.uint8)
            return _SharedFlight(self, dispatch, self.send(rooms, [values, scales]), back, landing)
        for room, part in zip(rooms, (values, scales), strict=True):
            room.copy_(part)
        return _SharedFlight(self, dispatch, devices.Fence(self.device), back, back)


def _places(
    wire: Wire, out: torch.Tensor, back: torch.Tensor, first_out: int, first_back: int, tokens: int
) -> tuple[list[torch.Tensor], torch.Tensor]:
    return wire.cast(out[first_out:], tokens).tensors, back[first_back:]


class _SharedFlight:
    """The main thread advances it between its launches. Another thread would cost that one more in handing over."""

    def __init__(
        self,
        exchange: SharedExchange,
        dispatch: Dispatch,
        sent: devices.Fence,
        back: torch.Tensor,
        landing: torch.Tensor,
    ) -> None:
        self._exchange, self._dispatch, self.sent, self._back, self._landing = exchange, dispatch, sent, back, landing
        self._channel: Channel | None = exchange.client.ready
        self._number, self._fetched, self._is_done = 0, 0, self._channel is None
        self._returned: Returned | None = None

    def advance(self) -> None:
        exchange, (question, _, _, ids) = self._exchange, self._dispatch
        if self._is_done or not self._channel:
            return
        if not self._number and self.sent.is_passed():
            exchange.ids[question.first : question.first + len(ids)] = ids
            self._number = exchange.mailbox.post(question)
        if self._number and exchange.mailbox.is_settled(self._number, self._channel):
            self._land(exchange.mailbox.wait(self._number, self._channel))
        elif self._number:
            self._fetch(exchange.mailbox.landed_bytes(self._number))

    def _fetch(self, size: int) -> None:
        """Start copying the reply's first bytes to the main card, unless they are there."""
        if size > self._fetched and not self._exchange.is_direct:
            with self._exchange.inbound.current():
                self._landing[self._fetched : size].copy_(self._back[self._fetched : size], non_blocking=True)
            self._fetched = size

    def _land(self, answer: Answer | None) -> None:
        """Take the answer, and start any copy of its rows to the main card."""
        exchange, self._is_done, arrival = self._exchange, True, None
        if not answer:
            exchange.inbound.synchronize()  # a part of the reply may be on its way into a buffer that will be freed
            return
        answered, (routes, rows, landed) = time.perf_counter(), exchange.wire.rows(self._landing, *answer[:2])
        if not exchange.is_direct:
            self._fetch(len(landed))
            arrival = exchange.inbound.fence()
        seconds = 1e-6 * sum(answer.microseconds)
        returned = Returned(answer.rows, lambda own: own.with_rows(routes, rows), arrival, answer, answered, seconds)
        self._returned = returned if answer.rows else NOTHING

    def wait(self, meanwhile: Callable[[], None]) -> Returned | None:
        spin_until(lambda: self._number or self._is_done, FOR_EVER, meanwhile)  # this waits only for the main card
        if self._channel and not self._is_done:
            self._exchange.mailbox.wait(self._number, self._channel, meanwhile)
            self.advance()
        self.sent.synchronize()  # even if the peer is lost, so that the ids are on the host
        return self._returned
