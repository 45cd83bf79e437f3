"""A prefill chunk's traffic with one peer: dispatch sends it activations, and combine brings its rows back.

A thread of the exchange's waits for the router, asks the worker and starts the copy of its reply, so the main thread
goes on launching. A micro-batch owns the part of each buffer that its tokens do, so two can be under way.
"""

from __future__ import annotations

import abc
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch

from .... import device as devices
from ....kernels.scaled import LEAST_SPAN, CastRows, Results
from ....support.threads import ThreadPool
from ...planner.placement import Mask
from ...planner.plan import Plan
from .client import WorkerClient
from .protocol import MOST_UNDER_WAY, Answer, Question, Wire, lead_routes


class Dispatch(NamedTuple):
    """One micro-batch in one layer."""

    question: Question
    cast: CastRows  # its activations, which other streams read
    weights: torch.Tensor
    ids: np.ndarray  # on the host, once `ready` has passed
    ready: devices.Fence


class Returned(NamedTuple):
    """A peer's reply, which may still be crossing the main card's bus."""

    routes: int  # that it has computed
    insert: Callable[[Results], Results]  # puts its rows among the main card's
    arrival: devices.Fence | None = None
    answer: Answer | None = None
    answered: float = 0.0  # by the host's clock


class Exchange(abc.ABC):
    def __init__(self, client: WorkerClient, held: Mask, plan: Plan, device: torch.device, sums: bool) -> None:
        self.client, self.held, self._device = client, held, device
        self._wire, self._top_k = Wire(plan.needs.config, plan.needs.is_halved), plan.needs.config.top_k
        self._out_stride, self._back_stride = plan.needs.exchange_bytes(1, sums)
        self.outbound, self.inbound = devices.SideStream(device), devices.SideStream(device)
        self._threads, self._asking = ThreadPool(MOST_UNDER_WAY, "exchange"), threading.Lock()

    @abc.abstractmethod
    def dispatch(self, dispatch: Dispatch) -> Future[Returned | None]:
        """Start a micro-batch on its way. The result is None if the peer is lost."""

    def _send(self, copies: list[tuple[torch.Tensor, torch.Tensor]], after: devices.Fence) -> devices.Fence:
        """Copy to the host, beside the main card's work."""
        with self.outbound.current(after):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return self.outbound.fence()

    def _ask(
        self, question: Question, payload: torch.Tensor, room: torch.Tensor, is_valid: Callable[[Answer], bool]
    ) -> Answer | None:
        with self._asking:
            reply = self.client.ask(question, payload, room)
        if not (reply and (answer := reply.wait(is_valid))):
            return None
        reply.channel.received_bytes += len(room)
        return answer

    def drain(self) -> None:
        """Wait for all that has been started, so that the buffers of abandoned work can be freed."""
        self._threads.shutdown()
        self._threads = ThreadPool(MOST_UNDER_WAY, "exchange")
        self.outbound.synchronize()
        self.inbound.synchronize()


class SharedExchange(Exchange):
    """With a card of this machine, through a buffer that both processes reach. It returns a row for each route."""

    def __init__(
        self,
        client: WorkerClient,
        held: Mask,
        plan: Plan,
        device: torch.device,
        buffer: devices.SharedBuffer,
        is_direct: bool,
    ) -> None:
        """If it `is_direct`, the buffer is in the main card's memory, and else in the host's."""
        super().__init__(client, held, plan, device, sums=False)
        self._buffer, self.is_direct = buffer, is_direct
        self._out, self._back = buffer.bytes.split([plan.prefill * self._out_stride, plan.prefill * self._back_stride])
        self._no_payload = torch.zeros(16, dtype=torch.uint8, device="cpu")

    def dispatch(self, dispatch: Dispatch) -> Future[Returned | None]:
        (_, tokens, _, first, _), (values, scales, _) = dispatch[:2]
        rooms, _ = self._wire.cast(self._out[first * self._out_stride :], tokens)
        copies, landing = list(zip(rooms, (values, scales), strict=True)), self._back[first * self._back_stride :]
        if self.is_direct:
            for target, source in copies:
                target.copy_(source)
            sent = devices.Fence(self._device)
        else:
            landing = torch.empty(tokens * self._back_stride, dtype=torch.uint8, device=self._device)
            sent = self._send(copies, devices.Fence(self._device))
        return self._threads.submit(self._run, dispatch, sent, landing)

    def _run(self, dispatch: Dispatch, sent: devices.Fence, landing: torch.Tensor) -> Returned | None:
        def is_valid(answer: Answer) -> bool:
            return 0 <= answer.rows <= dispatch.ids.size and answer.span >= LEAST_SPAN * bool(answer.span)

        sent.synchronize()
        payload = torch.from_numpy(dispatch.ids.reshape(-1).view(np.uint8))
        if not (answer := self._ask(dispatch.question, payload, self._no_payload, is_valid)):
            return None
        answered, arrival = time.perf_counter(), None
        routes, rows, landed = self._wire.rows(landing, answer.rows, answer.span)
        if not self.is_direct:
            with self.inbound.current():
                landed.copy_(
                    self._back[dispatch.question.first * self._back_stride :][: len(landed)], non_blocking=True
                )
            arrival = self.inbound.fence()
        return Returned(
            answer.rows, lambda own: own.with_rows(routes, rows) if answer.rows else own, arrival, answer, answered
        )


class NetworkExchange(Exchange):
    """With any other worker, in messages. It gets only the tokens that need it, and returns a sum for each."""

    def __init__(self, client: WorkerClient, held: Mask, plan: Plan, device: torch.device) -> None:
        super().__init__(client, held, plan, device, sums=True)
        sizes = (plan.prefill * stride for stride in (self._out_stride, self._out_stride, self._back_stride))
        self._whole, self._requests, self._replies = (
            devices.host_buffer((size,), torch.uint8, device) for size in sizes
        )
        self._routes = devices.host_buffer((plan.prefill, self._top_k + 1), torch.int64, device)

    def dispatch(self, dispatch: Dispatch) -> Future[Returned | None]:
        (_, tokens, _, first, _), (values, scales, _) = dispatch[:2]
        (_, *whole), _ = self._wire.chunk(self._whole[first * self._out_stride :], tokens)
        landing = torch.empty(tokens * self._back_stride, dtype=torch.uint8, device=self._device)
        places = torch.empty(tokens * (self._top_k + 1), dtype=torch.int64, device=self._device)
        copies = list(zip(whole, (dispatch.weights, values, scales), strict=True))
        sent = self._send(copies, devices.Fence(self._device))
        return self._threads.submit(self._run, dispatch, sent, [part.numpy() for part in whole], landing, places)

    def _run(
        self,
        dispatch: Dispatch,
        sent: devices.Fence,
        whole: list[np.ndarray],
        landing: torch.Tensor,
        places: torch.Tensor,
    ) -> Returned | None:
        sent.synchronize()
        question, (weights, *cast) = dispatch.question, whole
        mine = self.held[question.layer].take(dispatch.ids)
        if not len(tokens := np.flatnonzero(mine.any(1))):
            return Returned(0, lambda own: own)
        parts, payload = self._wire.chunk(self._requests[question.first * self._out_stride :], len(tokens))
        sent_ids, sent_weights, *sent_cast = (part.numpy() for part in parts)
        leads, sent_weights[:] = lead_routes(mine[tokens], weights[tokens])
        for source, target in zip([dispatch.ids, *cast], [sent_ids, *sent_cast], strict=True):
            source.take(tokens, 0, target, "clip")

        _, room = self._wire.cast(self._replies[question.first * self._back_stride :], len(tokens))
        answer = self._ask(question._replace(tokens=len(tokens)), payload, room, lambda head: head.rows == len(tokens))
        if not answer:
            return None
        answered, numbers = time.perf_counter(), np.concatenate([tokens * self._top_k + leads, np.flatnonzero(mine)])
        on_host = self._routes[question.first :].view(-1)[: len(numbers)]
        on_host.numpy()[:] = numbers
        (sums, scales), landed = self._wire.cast(landing, len(tokens))
        with self.inbound.current():
            landed.copy_(room, non_blocking=True)
            leading, routes = places[: len(numbers)].copy_(on_host, non_blocking=True).tensor_split([len(tokens)])

        def insert(own: Results) -> Results:
            own.clear_rows(routes)
            return own.with_rows(leading, own.in_like_form(sums * scales[:, None]))

        return Returned(len(routes), insert, self.inbound.fence(), answer, answered)
