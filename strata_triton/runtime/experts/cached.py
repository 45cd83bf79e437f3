"""The parts of a main card that has an expert cache, and their life from the load to `close`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ... import device as devices
from ...kernels.slot_table import ABSENT, CLOCK, FIRST_TICK, Integers, Serving
from ...models.layers.base import Backend
from ...models.layers.moe import MoE
from ...options import LoadOptions
from ...support.progress import progress
from ..counters import Counters
from ..planner.placement import Placement
from ..planner.plan import Plan
from .cache import ExpertCache, HostTable
from .decode import CachedDecode
from .helper import HelperSource
from .mover import Mover, StagingBuffer
from .peer.decode import PeerDecode
from .prefill import CachedPrefill
from .rates import Rates, fetch_seconds, sample_layer, seconds_each
from .rebalancer import Rebalancer
from .store import ExpertStore
from .transport import Link
from .usage import Usage

_LEARNING_STEPS = 16  # decode steps between two looks at the cache's heats
_TIMED_EXPERTS = 3  # in one trial of the CPU's pool


class CachedExperts:
    """Until `open` the cache has no slots, and its executors serve only dry runs. Until `fill`, only trials."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        layers: Sequence[MoE],
        options: LoadOptions,
        placement: Placement,
        usage: Usage,
        counters: Counters,
        peer: PeerDecode | None,
    ) -> None:
        self._backend, self._plan, self._placement, self._counters = backend, plan, placement, counters
        needs, helpers = plan.needs, []
        for card, held in zip(plan.helpers, placement.helpers, strict=True):
            if held.any():
                link = Link(torch.device(card.machine.name), backend.device, options.direct_copies)
                helpers.append(HelperSource(link, needs, held))
        self.store, self.usage = ExpertStore(plan, layers, placement, helpers, backend.device), usage
        self.cache = ExpertCache(plan, backend, self.store)
        self.mover = Mover(backend, self.store, counters, needs.read_buffer_bytes)
        self._staging = StagingBuffer(backend, needs, self.mover.send, needs.staging_bytes)
        self.decode = CachedDecode(backend, plan, self.cache, self.store, self.mover, self._staging, peer)
        self.prefill = CachedPrefill(backend, plan, self.cache, self.store, self.mover, usage, counters)
        self.rebalancer = None
        if plan.swaps and any(plan.in_ram) and any(plan.unheld_counts):
            self.rebalancer = Rebalancer(backend, plan, self.cache, self.store, usage, counters)
        self.rates, self.share = Rates(), options.cpu_share
        self._steps = self._misses = 0  # since the last look, and since the last rebalancing
        self._evicted = np.zeros(0, np.int64)  # the experts whose slots a group of chunks has borrowed

    def open(self, options: LoadOptions, meanwhile: Callable[[], None], show: bool) -> None:
        """Fill the store while `meanwhile` runs, and then allocate the slots."""
        self.store.load(meanwhile, show)
        if self._backend.device.type != "cpu" and self.store.ram.held.any():  # while the slots' room is free
            self.rates = Rates(fetch_seconds(self._backend, self.store, self.mover), is_measured=True)
            self.prefill.fetch_seconds = self.rates.fetch
        self.cache.hand_to_device()
        if self.rebalancer:
            self.rebalancer.write_back.capture()
        self.set_cpu_share(options)

    def set_cpu_share(self, options: LoadOptions) -> None:
        """Start the CPU's executors, if it may get a share. Graphs hold them, so they must be captured after this."""
        self._stop_cpu()
        self.share = options.cpu_share
        if not (self._plan.may_use_cpu and self.share and self.store.ram.held.any()):
            return
        from .cpu.executor import CpuExecutor, thread_count  # late, since they load numba
        from .cpu.prefill import CpuPrefill

        parts = self.cache.table, self.store, self.decode.deliver, self._counters
        self.decode.cpu = cpu = CpuExecutor(self._backend, options, *parts)
        layer, experts, scale = sample_layer(self.store)
        count, settle = min(_TIMED_EXPERTS, self._plan.needs.config.top_k), self.rates.is_measured
        seconds = seconds_each(functools.partial(cpu.compute, layer), experts, count, settle)  # it compiles too
        if self.rates.is_measured:
            self.rates = self.rates._replace(compute=scale * seconds)
        if self._plan.prompts_use_cpu:
            threads = thread_count(options, self._backend.device)
            self.prefill.cpu = CpuPrefill(self._backend, self._plan, self.store, self.share, threads, self.rates)

    def _stop_cpu(self) -> None:
        for cpu in (self.decode.cpu, self.prefill.cpu):
            if cpu:
                cpu.close()
        self.decode.cpu = self.prefill.cpu = None

    def servings(self, may_repeat: bool, may_share: bool) -> list[Serving]:
        """List the ways of serving a decode step's misses that are worth a graph each."""
        shared = [Serving.SHARED] if self.decode.cpu and may_share else []
        if shared and self.share != "auto":
            return shared
        if not self.decode.may_be_cold:
            return [Serving.KERNELS, *shared]
        is_mostly_fetched = self._plan.swaps and self.store.kernels_read_ram and not self._plan.cards
        if may_repeat and is_mostly_fetched and devices.has_graphs(self._backend.device):
            return [Serving.KERNELS, Serving.HOST, *shared]
        return [Serving.HOST, *shared]

    def fill(self, show: bool) -> None:
        """Empty the cache, and fill it with the placement's hottest experts."""
        if self.rebalancer:
            self.rebalancer.land()
        self.cache.assign(self._placement.fill_order)
        with progress("Filling the cache", self._plan.needs.layers, show) as advance:
            for layer, slots in enumerate(self.cache.on_host.slots):
                experts = np.flatnonzero(slots != ABSENT)
                self._staging.deliver(layer, experts, self.cache.addresses(slots[experts]))
                advance(1)
        self.usage.restart()
        self.prefill.learns = True
        if self.rebalancer:
            devices.synchronize(self._backend.device)
            self.rebalancer.rebalance(self.cache.on_host, leaving=np.zeros(0, np.int64))
        self.cache.hand_to_device()

    @contextlib.contextmanager
    def in_trials(self) -> Iterator[None]:
        """Surround runs whose results and routes do not count. `fill` must follow."""
        self.prefill.learns = False
        if self.rebalancer:
            self.rebalancer.land()
        with self.store.with_stand_ins():
            self.cache.clear()
            self.cache.hand_to_device()
            yield

    def note_step(self, misses: int) -> None:
        self._steps, self._misses = self._steps + 1, self._misses + misses

    def upkeep(self, is_due: bool = False) -> None:
        """Between decode steps, and not too often, learn from the cache and rebalance RAM."""
        if not self.prefill.learns:
            return
        table = self.look() if is_due or self._steps >= _LEARNING_STEPS else None
        # A third of the margin is being written back, and a third must last until that has landed.
        if self.rebalancer and (table or 3 * self._misses > self.rebalancer.margin):
            table, self._misses = table or self.cache.snapshot(), 0
            self.rebalancer.rebalance(table)
            self.cache.upload_pointers(table)

    def look(self) -> HostTable:
        """Wait for the device, and count the experts that decode has used since the last look."""
        table, self._steps = self.cache.snapshot(), 0
        if self.prefill.learns:
            self.usage.note_heats(table.heats, int(self.cache.table.counters[CLOCK]))
            if self.rebalancer:
                self.rebalancer.rank()
        return table

    def begin_prompt(self, tokens: int, all_logits: bool, chunks: int, end: int) -> None:
        """Borrow slots for the buffers of chunks of up to so many tokens, unless a prompt is under way."""
        if self.prefill.ring:
            return
        size = self._plan.loan_for(tokens, all_logits, chunks, end)
        leaving = self._make_way(size)
        if chunks > 1:
            self._evicted = leaving
        self.prefill.begin_prompt(tokens, all_logits, chunks, end, self.cache.lend(size))

    def _make_way(self, size: int) -> Integers:
        """Return the experts that a loan of so many bytes will evict, once RAM has those that it should keep."""
        self.look()
        self._steps = _LEARNING_STEPS  # the loan changes the ranking
        leaving = self.cache.evicted_by(size)
        if self.rebalancer and self.prefill.learns:
            self.rebalancer.rebalance(self.cache.on_host, leaving)
        return leaving

    def lend_to_kv_cache(self, size: int) -> None:
        """Leave so many bytes of the slots' room to the KV cache, which may be more or less than before."""
        self.prefill.end_prompt()
        if (more := self.cache.loan_for(size) - self.cache.withheld_bytes) > 0:
            self._make_way(more)
            self.cache.lend(more)
        self.cache.withhold(size)
        self.end_prompt()

    def end_prompt(self) -> None:
        """Free a prompt's buffers, if there are any, and give the cache back to the device."""
        self.prefill.end_prompt()
        evicted, self._evicted = self._evicted, self._evicted[:0]
        if len(evicted):  # a group borrows most of the cache, so what decode was using comes back at once
            is_used = self.cache.on_host.heats.flat[evicted] >= FIRST_TICK
            self.cache.bring_back(evicted[is_used & self.store.ram.held.flat[evicted]], self._staging.deliver)
        self.cache.hand_to_device()

    def recover(self) -> None:
        """Clear up after work that has failed, at whichever line."""
        for helper in self.store.helpers:
            helper.link.drain()
        for part in (self.decode.cpu, self.prefill.cpu, self.rebalancer, self.mover.read_buffers):
            if part:
                part.abandon()
        self.decode.stream.synchronize()
        self.prefill.stream.synchronize()
        self.cache.drop_unsure()
        self.end_prompt()

    def close(self) -> None:
        self._stop_cpu()
        if self.rebalancer:
            self.rebalancer.close()
        self.mover.read_buffers.abandon()
        self.decode.stream.synchronize()
        self.prefill.stream.synchronize()
        devices.synchronize(self._backend.device)
        self.store.ram.close()
        for helper in self.store.helpers:
            helper.link.drain()
