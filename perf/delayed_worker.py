"""A local worker whose kernels are replaced by delays of their measured length, so that one card can emulate two.

A delay is the host's, since a card runs one process's kernels at a time. A chunk's rows are computed and timed when
they are first asked for, and then reused. A decode step returns zeros, so only its speed means anything.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from strata_triton import device as devices
from strata_triton.runtime.experts.peer.protocol import Question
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


def form_of(chunk: int, tokens: int) -> tuple[int, bool]:
    """The rows of one form are kept together. A long chunk has room for its whole form or its split one."""
    return chunk, chunk > LONG and tokens == chunk


def main(job: str) -> None:
    compute, warm_up, recorded = ChunkService.packed_rows, StepService.warm_up, {}

    def packed_rows(
        service: ChunkService, question: Question, sent: torch.Tensor, ids: torch.Tensor, chosen: Any
    ) -> Any:
        began, key = time.perf_counter(), (*question[:4], chosen.tobytes())
        if key not in recorded:
            kind = form_of(question.chunk, question.tokens)
            for other in [other for other in recorded if form_of(other[2], other[1]) != kind]:
                del recorded[other]  # the rows of one long chunk fill much of the card
            time.sleep(SETTLING)
            seconds, (rows, answer) = timed(lambda: compute(service, question, sent, ids, chosen), ids.device)
            recorded[key] = seconds, (rows.clone(), answer)
        seconds, result = recorded[key]
        delay(began + seconds - time.perf_counter())
        return result

    def warm_up_and_replace(service: StepService) -> None:
        warm_up(service)
        for (layer, tokens), graph in service.graphs.items():
            service.make_up(layer, tokens)
            graph.run = functools.partial(delay, timed(graph.run, service.device)[0])
        service.rows.fill(0)

    ChunkService.packed_rows, StepService.warm_up = packed_rows, warm_up_and_replace
    local.main(job)
