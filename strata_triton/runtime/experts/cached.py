"""The parts of a main card that has an expert cache, and their life from the load to `close`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ... import device as devices
from ...kernels.slot_table import ABSENT, Integers
from ...models.layers.base import Backend
from ...models.layers.moe import MoE
from ...options import LoadOptions
from ...support.progress import progress
from ..counters import Counters
from ..planner.placement import Placement
from ..planner.plan import Plan
from .cache import ExpertCache
from .cpu_share import choose_splits
from .decode import CachedDecode
from .mover import Mover, StagingBuffer
from .peer.decode import PeerDecode
from .prefill import CachedPrefill
from .sources import HelperSource
from .store import ExpertStore
from .transport import Link


class CachedExperts:
    """Until `open` the cache has no slots, and its executors serve only dry runs."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        layers: Sequence[MoE],
        options: LoadOptions,
        placement: Placement,
        counters: Counters,
        peer: PeerDecode | None,
    ) -> None:
        self._backend, self._plan, self._placement, self._counters = backend, plan, placement, counters
        needs, helpers = plan.needs, []
        for card, held in zip(plan.helpers, placement.helpers, strict=True):
            if held.any():
                link = Link("helper", torch.device(card.machine.name), backend.device, options.direct_copies)
                helpers.append(HelperSource(link, needs, held))
        self.cache, self.store = ExpertCache(plan, backend), ExpertStore(needs, layers, helpers, backend.device)
        self.mover = Mover(backend, self.store, counters, needs.read_buffer_bytes)
        self._staging = StagingBuffer(backend, needs, self.mover.send, needs.staging_bytes)
        self.decode = CachedDecode(backend, plan, self.cache, self.store, self._staging, peer)
        self.prefill = CachedPrefill(backend, plan, self.cache, self.store, self.mover, counters)

    def open(self, options: LoadOptions, meanwhile: Callable[[], None], show: bool) -> None:
        """Fill the store while `meanwhile` runs, and then allocate the slots."""
        self.store.load(self._placement, meanwhile, show)
        self.cache.table.host_pointers.copy_(torch.from_numpy(self.store.pointers_for_device()).flatten())
        self.cache.hand_to_device()
        if self._plan.may_use_cpu:
            self.set_cpu_share(options)

    def set_cpu_share(self, options: LoadOptions) -> None:
        """Start the CPU's executor if it gets a share. Graphs hold that share, so they must be captured after this."""

        def compute(layer: int, experts: Integers) -> None:
            from .cpu.executor import CpuExecutor  # late, since it loads numba

            if self.decode.cpu is None:
                parts = self.cache.table, self.store, self._staging, self._counters
                self.decode.cpu = CpuExecutor(self._backend, options, *parts)
            self.decode.cpu.compute(layer, experts)

        self._stop_cpu()
        self.decode.splits = choose_splits(
            self._backend, self._plan, self.store, self._staging, options.cpu_share, compute
        )
        if self.decode.splits:
            compute(0, np.zeros(1, np.int64))  # so that no reply waits for the compiler
        else:
            self._stop_cpu()

    def _stop_cpu(self) -> None:
        if self.decode.cpu:
            self.decode.cpu.close()
            self.decode.cpu = None

    def fill(self, show: bool) -> None:
        """Empty the cache, and fill it with the placement's hottest experts."""
        self.cache.assign(self._placement.fill_order)
        with progress("Filling the cache", self._plan.needs.layers, show) as advance:
            for layer, slots in enumerate(self.cache.on_host.slots):
                experts = np.flatnonzero(slots != ABSENT)
                self._staging.deliver(layer, experts, self.cache.addresses(slots[experts]))
                advance(1)
        self.cache.hand_to_device()

    def recover(self) -> None:
        """Clear up after work that has failed, at whichever line."""
        for helper in self.store.helpers:
            helper.link.drain()
        if self.decode.cpu:
            self.decode.cpu.abandon()
        self.decode.stream.synchronize()
        self.prefill.stream.synchronize()
        self.cache.drop_unsure()
        self.prefill.end_prompt()

    def close(self) -> None:
        self._stop_cpu()
        self.decode.stream.synchronize()
        self.prefill.stream.synchronize()
        devices.synchronize(self._backend.device)
        self.store.pinned.close()
        for helper in self.store.helpers:
            helper.link.drain()
