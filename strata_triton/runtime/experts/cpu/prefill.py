"""The CPU's part of a prefill chunk: it computes the rarely routed experts, while the bus carries the busy ones."""

from __future__ import annotations

import concurrent.futures
import functools
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from .... import device as devices
from ....kernels import cpu as cpu_kernels
from ....kernels.cpu import workers
from ....kernels.scaled import Results
from ....kernels.slot_table import Integers
from ....models.layers.base import Backend
from ....support import copying, host
from ...planner.plan import Plan
from ..rates import Rates, sample_layer, seconds_each
from ..ring import Ring
from ..store import ExpertStore

_TIMED_EXPERTS, _TIMED_ROWS = 32, 8
_GEMM_ROWS = 128  # enough for an expert to take the GEMM, which must be compiled too
_IF_LATE, _IF_EARLY = 1.08, 1 / 1.03  # a late CPU stalls the bus, and an early one only idles
_MOST_CORRECTION = 4.0
_LEAST_PART = 1 / 12  # of the bus's experts; fewer do not repay the handing over


@dataclass
class Job:
    """The routes that the CPU has been given in one layer."""

    routes: Integers
    tokens: int
    work: Future[None] | None  # until it has been waited for


class CpuPrefill:
    """The split starts from the rates at the load, and is corrected after each layer by who finished last."""

    def __init__(
        self, backend: Backend, plan: Plan, store: ExpertStore, share: float | str, threads: int, rates: Rates
    ) -> None:
        needs, width = plan.needs, plan.needs.config.width
        self._backend, self._needs, self._store, self._share, self._threads = backend, needs, store, share, threads
        self._stream = devices.SideStream(backend.device)
        self._thread = ThreadPoolExecutor(1, "strata_triton-prefill", host.confine, (set(),))
        self._x = devices.host_buffer((plan.prefill, width), torch.float32, backend.device)
        self._rows = devices.host_buffer((needs.cpu_rows(plan.prefill), width), torch.float32, backend.device)
        self._sent: devices.Fence | None = None  # the last layer's rows have left `_rows`
        self._fetch, self._expert_seconds, self._row_seconds = rates.fetch, 0.0, 0.0
        self._row_fetch = rates.fetch * 4 * width / np.mean([shape.raw_bytes for shape in needs.shapes])
        self._corrections = defaultdict[int, float](lambda: 1.0)  # of the CPU's time, by the bits of a chunk's length
        if rates.is_measured:
            self._thread.submit(self._measure).result()

    def _measure(self) -> None:
        """Compile each type's kernels, so that no reply waits for that, and time an expert and a further row."""
        self._x[0] = 1
        held, most = self._store.ram.held, len(self._rows)

        def compute(layer: int, rows: int, experts: Integers) -> None:
            ids = np.repeat(experts, rows)[:most]
            self._compute(layer, self._store.ram.buffer_of[layer], np.zeros_like(ids), ids, None)

        for layer in {shape: layer for layer, shape in enumerate(self._needs.shapes) if held[layer].any()}.values():
            compute(layer, _GEMM_ROWS, np.flatnonzero(held[layer])[:1])
        layer, experts, scale = sample_layer(self._store)
        one, several = (
            scale * seconds_each(functools.partial(compute, layer, rows), experts, _TIMED_EXPERTS, settle=rows == 1)
            for rows in (1, _TIMED_ROWS)
        )
        self._row_seconds = max(several - one, 0) / (_TIMED_ROWS - 1)
        self._expert_seconds = max(one - self._row_seconds, 0)

    def choose(self, candidates: Integers, loads: Integers, on_the_bus: int, reading: float, tokens: int) -> Integers:
        """Pick the CPU's experts. Without it, the bus would carry so many besides those from the file.

        Those take so many seconds of `reading`, and the layer cannot end sooner.
        """
        candidates = candidates[np.argsort(loads[candidates], kind="stable")]
        rows, count = np.cumsum(loads[candidates]), 1 + np.arange(len(candidates))
        if isinstance(self._share, str):
            computing = (count * self._expert_seconds + rows * self._row_seconds) * self._corrections[
                tokens.bit_length()
            ]
            is_chosen = computing <= (on_the_bus - count) * self._fetch
            is_chosen &= loads[candidates] * self._row_fetch < self._fetch  # or its results would outweigh it
            is_chosen &= (on_the_bus - count) * self._fetch >= reading
            is_chosen &= is_chosen.sum() >= _LEAST_PART * on_the_bus
        else:
            is_chosen = count <= round(self._share * len(candidates))
        return candidates[is_chosen & (rows <= self._needs.cpu_rows(tokens))]

    def submit(self, layer: int, experts: Integers, x: torch.Tensor, ids: Integers) -> Job:
        """Start computing these experts' routes. `ids` are all the chunk's, flat."""
        with self._stream.current(after=devices.Fence(self._backend.device)):
            self._x[: len(x)].copy_(x, non_blocking=True)  # all of it: an upload of indices would queue behind experts
        is_chosen = np.zeros(self._needs.config.experts, bool)
        is_chosen[experts] = True
        routes, buffers = np.flatnonzero(is_chosen[ids]), self._store.ram.buffer_of[layer].copy()
        arguments = layer, buffers, routes // self._needs.config.top_k, ids[routes], self._stream.fence()
        return Job(routes, len(x), self._thread.submit(self._compute, *arguments))

    def _compute(
        self, layer: int, buffers: Integers, tokens: Integers, ids: Integers, arrived: devices.Fence | None
    ) -> None:
        shape, rows = self._needs.shapes[layer], self._rows[: len(ids)]
        tables = self._store.ram.addresses[buffers] + np.array([[part.raw_offset] for part in shape.parts])
        workers.use(self._threads)
        for fence in (arrived, self._sent):
            if fence:
                fence.synchronize()
        copying.wait_for(copying.gather(rows.numpy().view(np.uint8), self._x.numpy().view(np.uint8), tokens))
        matrices, routes = [shape.matrices(torch.from_numpy(tables))], torch.from_numpy(ids)[:, None]
        results = cpu_kernels.expert_rows(rows, matrices, routes, False, self._backend.rules, 0)
        copying.copy(rows.numpy().view(np.uint8)[None], results.values.numpy().view(np.uint8)[None])

    def wait(self, job: Job, ring: Ring) -> None:
        """Wait for a job, and correct the split. The transfers that ran beside it must all have been started."""
        if job.work is None:
            return
        carried, was_busy = ring.stream.fence(), not job.work.done()
        job.work.result()
        key, is_late = job.tokens.bit_length(), was_busy and carried.is_passed()
        correction = self._corrections[key] * (_IF_LATE if is_late else _IF_EARLY)
        self._corrections[key] = min(max(correction, 1 / _MOST_CORRECTION), _MOST_CORRECTION)
        job.work = None

    def combine(self, job: Job, results: Results, ring: Ring) -> Results:
        """Write a job's rows into the card's."""
        self.wait(job, ring)
        rows = ring.upload(self._rows[: len(job.routes)])
        self._sent = ring.stream.fence()
        return results.with_rows(ring.upload(job.routes), results.in_like_form(rows))

    def abandon(self) -> None:
        """Wait for a job of a chunk that has failed, whatever becomes of it."""
        concurrent.futures.wait([self._thread.submit(lambda: None)])
        self._stream.synchronize()

    def close(self) -> None:
        self._thread.shutdown()
        self._stream.synchronize()
