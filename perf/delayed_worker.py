"""A local worker whose work is replaced by delays of its measured length, so that one card can emulate two.

A card runs one process's kernels and copies at a time, so a delay is the host's, and stands for both. A chunk's rows
are computed and timed when they are first asked for, and the model's side then reuses them. A decode step returns
zeros, so only its speed means anything.
"""

import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import torch

from strata_triton import device as devices
from strata_triton.runtime.experts.peer.mailbox import Mailbox
from strata_triton.runtime.experts.peer.protocol import Answer, Question
from strata_triton.runtime.experts.peer.shared_exchange import _SharedFlight
from strata_triton.runtime.worker import local
from strata_triton.runtime.worker.chunks import ChunkService
from strata_triton.runtime.worker.steps import StepService

LONG = 4096
SETTLING = 0.01  # seconds, after which the main card is waiting for this worker, and so is idle


def timed(work: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """Return the least of three times from the first launch to the last kernel's end, and the result."""
    times = []
    for _ in range(3):
        devices.synchronize(device)
        began, result = time.perf_counter(), work()
        devices.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times), result


def delay(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def form_of(question: Question) -> tuple[int, bool]:
    """The rows of one form are kept together. A long chunk has room for its whole form or its split one."""
    return question.chunk, question.chunk > LONG and question.tokens == question.chunk


class Recordings:
    """What the requests of one form have given. Both processes meet the same requests, and so keep the same ones."""

    def __init__(self) -> None:
        self._form, self._kept = (0, False), dict[tuple[Any, ...], Any]()

    def get(self, question: Question, ids: np.ndarray, record: Callable[[], Any]) -> Any:
        if (form := form_of(question)) != self._form:
            self._form, self._kept = form, {}  # the rows of one long chunk fill much of the card
        sample = ids[:: max(len(ids) // 16, 1)]  # hashing all of them would slow the host that is being timed
        if (key := (*question[:4], sample.tobytes())) not in self._kept:
            self._kept[key] = record()
        return self._kept[key]


def replaying_rows() -> AbstractContextManager[Any]:
    """On the model's side, keep the rows that the worker has computed, and use those when it only delays."""
    land, recordings = _SharedFlight._land, Recordings()

    def land_recorded(flight: _SharedFlight, answer: Answer) -> None:
        def record() -> torch.Tensor:
            return flight._exchange.wire.rows(flight._back, *answer[:2])[2].to(flight._exchange.device, copy=True)

        flight._back = flight._landing = recordings.get(flight._dispatch.question, flight._dispatch.ids, record)
        land(flight, answer)

    return mock.patch.object(_SharedFlight, "_land", land_recorded)


def main(job: str) -> None:
    answer_in, warm_up, recordings = ChunkService.answer_in, StepService.warm_up, Recordings()

    def answer_after_delay(service: ChunkService, mailbox: Mailbox, question: Question) -> Answer:
        def record() -> tuple[float, Answer]:
            time.sleep(SETTLING)
            return timed(lambda: answer_in(service, mailbox, question), service._device)

        began, ids = time.perf_counter(), mailbox.chunk_ids.numpy()[question.first : question.first + question.tokens]
        seconds, answer = recordings.get(question, ids, record)
        delay(began + seconds - time.perf_counter())
        return answer._replace(microseconds=(0, round(1e6 * seconds), 0))

    def warm_up_and_replace(service: StepService) -> None:
        warm_up(service)
        for (layer, tokens), graph in service.graphs.items():
            service.make_up(layer, tokens)
            graph.run = functools.partial(delay, timed(graph.run, service.device)[0])
        service.rows.fill(0)

    ChunkService.answer_in, StepService.warm_up = answer_after_delay, warm_up_and_replace
    local.main(job)
