"""The CPU's part of a prefill chunk: it computes the rarely routed experts, while the bus carries the busy ones."""

from __future__ import annotations

import concurrent.futures
import functools
from collections import defaultdict
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch

from .... import device as devices
from ....kernels.cpu.prefill import ExpertWork
from ....kernels.expert_shape import CopyList, addresses_in
from ....kernels.scaled import Results
from ....kernels.slot_table import ABSENT, Integers
from ....models.layers.base import Backend
from ....support.threads import ThreadPool
from ...planner.plan import Plan
from ..rates import Rates, sample_layer, seconds_each
from ..ring import Ring
from ..store import ExpertStore

_TIMED_EXPERTS, _TIMED_ROWS = 32, 8
_GEMM_ROWS = 128  # enough for an expert to take the GEMM, which must be compiled too
_IF_LATE, _IF_EARLY = 1.05, 1 / 1.05
_MOST_CORRECTION = 4.0
_LEAST_PART = 1 / 12  # of the bus's experts; fewer do not repay the handing over


class Job(NamedTuple):
    """The routes that the CPU has been given in one layer."""

    tokens: int
    work: Future[None]
    routes: torch.Tensor  # on the card, like the next two
    rows: torch.Tensor  # room for the results
    copy_list: CopyList  # with which a kernel can fetch them


def _run_after(arrived: devices.Fence, work: devices.Work) -> None:
    arrived.synchronize()  # by then the card has also read the last layer's rows
    work()


class CpuPrefill:
    """The split starts from the rates at the load, and is corrected after each layer by who finished last."""

    def __init__(
        self, backend: Backend, plan: Plan, store: ExpertStore, share: float | str, threads: int, rates: Rates
    ) -> None:
        needs, width = plan.needs, plan.needs.config.width
        self._backend, self._needs, self._store, self._share = backend, needs, store, share
        self._stream = devices.SideStream(backend.device)
        self._thread = ThreadPool(1, "prefill")
        self._x = devices.host_buffer((plan.prefill, width), torch.float32, backend.device)
        self._rows = devices.host_buffer((needs.cpu_rows(plan.prefill), width), torch.float32, backend.device)
        self._work = ExpertWork(self._x, self._rows, needs.config.expert_width, threads)
        self._kernel_reads_rows = store.kernels_read_ram and (backend.device.type == "cpu" or self._rows.is_pinned())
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
            rows = min(rows, most)
            experts = experts[: most // rows]
            self._prepare(layer, experts, np.full(len(experts), rows), np.zeros(len(experts) * rows, np.int64))()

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

    def submit(self, layer: int, experts: Integers, loads: Integers, x: torch.Tensor, ids: Integers, ring: Ring) -> Job:
        """Start computing the routes of some experts, which have so many `loads`. `ids` are all the chunk's, flat."""
        with self._stream.current(after=devices.Fence(self._backend.device)):
            self._x[: len(x)].copy_(x, non_blocking=True)  # all of it: an upload of indices would queue behind experts
        places = np.full(self._needs.config.experts, ABSENT, np.int16)  # numpy sorts so short a type in linear time
        places[experts] = np.arange(len(experts))
        routes = np.flatnonzero(places[ids] != ABSENT)
        routes = routes[np.argsort(places[ids[routes]], kind="stable")]
        work = self._prepare(layer, experts, loads, routes // self._needs.config.top_k)
        running = self._thread.submit(_run_after, self._stream.fence(), work)
        rows = x.new_empty(len(routes), x.shape[1])
        copy_list = CopyList.packed(addresses_in(self._rows[:1]), addresses_in(rows[:1]))
        listed, on_card = ring.upload(np.append(copy_list, routes)).split([copy_list.size, len(routes)])
        return Job(len(x), running, on_card, rows, CopyList(*listed.view(3, -1)))

    def _prepare(self, layer: int, experts: Integers, loads: Integers, tokens: Integers) -> devices.Work:
        tables = np.zeros((3, self._needs.config.experts), np.int64)
        tables[:, experts] = self._store.addresses_in_ram(layer, experts).T
        return self._work.prepare(self._store.matrices(layer, torch.from_numpy(tables)), loads, tokens, experts)

    def combine(self, job: Job, results: Results, ring: Ring, prefetch: devices.Work) -> Results:
        """Write a job's rows into the card's, and have the next layer's `prefetch` queued as early as it can be."""
        rows, computed = job.rows, devices.Fence(self._backend.device)
        if self._kernel_reads_rows:  # unlike a copy, it does not queue behind the prefetch
            prefetch()
            self._wait(job, computed)
            self._backend.kernels.copy_experts(job.copy_list, rows.nbytes, True)
        else:
            self._wait(job, computed)
            with ring.stream.current():
                rows.copy_(self._rows[: len(rows)], non_blocking=True)
            ring.stream.fence().wait()
            prefetch()
        return results.with_rows(job.routes, results.in_like_form(rows))

    def _wait(self, job: Job, computed: devices.Fence) -> None:
        """Wait for a job, and correct the split by whether the card has `computed` its own experts by then."""
        was_busy = not job.work.done()
        job.work.result()
        key, is_late = job.tokens.bit_length(), was_busy and computed.is_passed()
        correction = self._corrections[key] * (_IF_LATE if is_late else _IF_EARLY)
        self._corrections[key] = min(max(correction, 1 / _MOST_CORRECTION), _MOST_CORRECTION)

    def abandon(self) -> None:
        """Wait for a job of a chunk that has failed, whatever becomes of it."""
        concurrent.futures.wait([self._thread.submit(lambda: None)])
        self._stream.synchronize()

    def close(self) -> None:
        self._thread.shutdown()
        self._stream.synchronize()
