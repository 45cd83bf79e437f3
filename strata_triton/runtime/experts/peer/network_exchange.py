"""Prefill with a worker that shares no memory. It gets only the tokens that need it, and returns a sum for each.

A thread waits for the router, gathers those tokens, and waits for the reply, while the main thread goes on launching.
"""

from __future__ import annotations

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .... import device as devices
from ....kernels.scaled import Results
from ....support.threads import ThreadPool
from ...planner.placement import Mask
from ...planner.plan import Plan
from .client import WorkerClient
from .exchange import NOTHING, Dispatch, Exchange, Returned
from .protocol import MOST_UNDER_WAY, lead_routes

_LOOK_SECONDS = 1e-3  # between two looks at the flights to this machine's cards


class _NetworkFlight(NamedTuple):
    sent: devices.Fence
    reply: concurrent.futures.Future[Returned | None]

    def advance(self) -> None:
        """Its thread does that."""

    def wait(self, meanwhile: Callable[[], None]) -> Returned | None:
        while concurrent.futures.wait([self.reply], _LOOK_SECONDS).not_done:
            meanwhile()
        return self.reply.result()


class NetworkExchange(Exchange):
    def __init__(self, client: WorkerClient, held: Mask, plan: Plan, device: torch.device) -> None:
        super().__init__(client, held, plan, device, sums=True)
        self._top_k, strides = plan.needs.config.top_k, (self.out_stride, self.out_stride, self.back_stride)
        buffers = (devices.host_buffer((plan.prefill * stride,), torch.uint8, device) for stride in strides)
        self._whole, self._requests, self._replies = buffers
        self._routes = devices.host_buffer((plan.prefill, self._top_k + 1), torch.int64, device)
        self._threads, self._asking = ThreadPool(MOST_UNDER_WAY, "exchange"), threading.Lock()

    def dispatch(self, dispatch: Dispatch) -> _NetworkFlight:
        (_, tokens, _, first, _), (values, scales, _) = dispatch[:2]
        (_, *whole), _ = self.wire.chunk(self._whole[first * self.out_stride :], tokens)
        landing = values.new_empty(tokens * self.back_stride, dtype=torch.uint8)
        places = values.new_empty(tokens * (self._top_k + 1), dtype=torch.int64)
        sent, on_host = self.send(whole, [dispatch.weights, values, scales]), [part.numpy() for part in whole]
        return _NetworkFlight(sent, self._threads.submit(self._run, dispatch, sent, on_host, landing, places))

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
            return NOTHING
        parts, payload = self.wire.chunk(self._requests[question.first * self.out_stride :], len(tokens))
        sent_ids, sent_weights, *sent_cast = (part.numpy() for part in parts)
        leads, sent_weights[:] = lead_routes(mine[tokens], weights[tokens])
        for source, target in zip([dispatch.ids, *cast], [sent_ids, *sent_cast], strict=True):
            source.take(tokens, 0, target, "clip")

        _, room = self.wire.cast(self._replies[question.first * self.back_stride :], len(tokens))
        asked = time.perf_counter()
        with self._asking:
            reply = self.client.ask(question._replace(tokens=len(tokens)), payload, room)
        if not (reply and (answer := reply.wait(lambda answer: answer.rows == len(tokens)))):
            return None
        reply.channel.received_bytes += len(room)

        answered, numbers = time.perf_counter(), np.concatenate([tokens * self._top_k + leads, np.flatnonzero(mine)])
        on_host = self._routes[question.first :].view(-1)[: len(numbers)]
        on_host.numpy()[:] = numbers
        (sums, scales), landed = self.wire.cast(landing, len(tokens))
        with self.inbound.current():
            landed.copy_(room, non_blocking=True)
            leading, routes = places[: len(numbers)].copy_(on_host, non_blocking=True).tensor_split([len(tokens)])

        def insert(own: Results) -> Results:
            own.clear_rows(routes)
            return own.with_rows(leading, own.in_like_form(sums * scales[:, None]))

        return Returned(len(routes), insert, self.inbound.fence(), answer, answered, answered - asked)

    def drain(self) -> None:
        self._threads.shutdown()
        self._threads = ThreadPool(MOST_UNDER_WAY, "exchange")
        super().drain()
