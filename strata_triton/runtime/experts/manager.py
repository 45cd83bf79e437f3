"""All of a model's routed experts, as the runner sees them: an executor for each kind of batch, and their lifecycle."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ... import device as devices
from ...device import phases
from ...kernels.matrices import STEP_ROWS
from ...kernels.slot_table import MISSED, Serving
from ...models.batch import Executor, ForwardBatch, Inputs, Mode, Snapshot
from ...models.layers.base import Backend
from ...models.layers.moe import MoE
from ...options import LoadOptions
from ..counters import Counters
from ..micro_batches import ChunkSplitter
from ..planner.placement import Placement
from ..planner.plan import Plan
from .cached import CachedExperts
from .grouped import GroupedPrefill
from .peer.group import Peers
from .peer.prefill import PeerPrefill
from .peer.workers import Workers
from .pending import InGraphBreak
from .profile import ExpertProfiles, RouteCounter
from .resident import HeldExperts, ResidentExperts, load_all_experts
from .tally import RouteTally
from .usage import Usage


class ExpertManager:
    """The main card's experts are either `resident` or `cached`. Beside either there may be `peers`.

    A model without experts counts as resident, with no layers.
    """

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        layers: Sequence[MoE],
        options: LoadOptions,
        profiles: ExpertProfiles,
        workers: Workers,
        show: bool,
    ) -> None:
        self._backend, self.plan, self._layers, self._options, self._show = backend, plan, layers, options, show
        learned = profiles.learned() if plan.pools else None
        usage = Usage(plan.needs, profiles.ranking, learned)
        ranking = profiles.ranking if learned is None else usage.ranking()
        self.placement = placement = Placement.of(plan, ranking)
        # It also runs for a model that is never closed.
        self._save_usage = weakref.finalize(self, profiles.learn_from, usage)
        self.counters, self.splitter, self._has_failed = Counters(), ChunkSplitter(plan.splits_chunks), False
        self._counted_misses = 0  # of those that the device has counted
        self._route_counter = RouteCounter(profiles, backend.device) if profiles.is_saved else None
        self.tally: RouteTally | None = None
        self.peers = None
        if plan.peers:
            self.peers = Peers(backend, plan, layers, options, workers, placement, ranking, self.counters)
        self.cached: CachedExperts | None = None
        self.resident: ResidentExperts | None = None
        if plan.pools:
            peer = self.peers.decode if self.peers else None
            self.cached = CachedExperts(backend, plan, layers, options, placement, usage, self.counters, peer)
        # With a cache, the store has already loaded the experts' scales and biases.
        experts = -plan.needs.epilogue_bytes if plan.pools else plan.expert_bytes
        devices.reserve(plan.weight_bytes + experts, backend.device)
        if self.peers and self.peers.decode and not self.cached:
            self.resident = HeldExperts(backend, plan.needs, placement.main, layers)
            self.resident.submit_to_peer = self.peers.decode.submit
        elif not self.cached:
            self.resident = load_all_experts(backend, plan.needs, layers, show)

        decode, prefill = (self.cached.decode, self.cached.prefill) if self.cached else (self.resident, self.resident)
        assert decode and prefill
        self._peer_prefill = None
        if self.peers and self.peers.exchanges:
            parts = self.peers.exchanges, self.peers.stand_in, self.splitter, self.counters
            self._peer_prefill = PeerPrefill(backend, plan, prefill, *parts)
        self._decode: Executor = decode
        self._prefill: Executor = self._peer_prefill or prefill

    def open(self, prepare_kernels: Callable[[], None]) -> None:
        """Load whatever the constructor has not. `prepare_kernels` makes its dry runs while RAM is being pinned."""
        if self.cached:
            self.cached.open(self._options, prepare_kernels, self._show)
        else:
            prepare_kernels()
        if isinstance(self.resident, HeldExperts):
            self.resident.load(self._layers, "Loading experts", self._show)
        if self.peers:
            self.peers.open(self._show)
        if self._peer_prefill:
            self._peer_prefill.is_open = True

    def batch(
        self, mode: Mode, inputs: Inputs, first: int, end: int, snapshots: Sequence[Snapshot] = (), padded: bool = False
    ) -> ForwardBatch:
        """Make a batch with the executor for its mode. `padded` is for one that will be captured as a padded graph."""
        executor = self._prefill if mode is Mode.PREFILL else self._decode
        if padded and executor is not self.resident:
            executor = InGraphBreak(executor)
        on_routes = self._route_counter.count if self._route_counter else None
        # A large step takes the GEMMs, unless no graph could hold them.
        is_small_step = mode is Mode.DECODE and (inputs.tokens <= STEP_ROWS or self.waits_for_host(inputs.tokens))
        return ForwardBatch(
            mode, inputs, first, end, executor, snapshots, chunk=int(is_small_step), on_routes=on_routes
        )

    def group(self, batches: Sequence[ForwardBatch]) -> list[ForwardBatch]:
        """Give some chunks an executor that moves each layer's experts once for all of them."""
        assert self.cached
        executor = GroupedPrefill(self.cached.prefill, batches[-1].end - batches[0].first, len(batches))
        return [replace(batch, experts=executor) for batch in batches]

    def polling_peers(self) -> contextlib.AbstractContextManager[None]:
        """Surround an eager chunk. Without this, a peer's next request waits until the host has launched a block."""
        return phases.polling(self._peer_prefill.advance if self._peer_prefill else None)

    def servings(self, may_repeat: bool, may_share: bool) -> list[Serving]:
        """List the ways in which a decode step's misses may be served. A step that is repeated would count twice."""
        if not self.cached:
            return [Serving.KERNELS]
        return self.cached.servings(may_repeat and not self._route_counter, may_share)

    def dry_run(self) -> None:
        """Make the kernel calls that no batch does."""
        if self.cached and self.cached.rebalancer:
            self.cached.rebalancer.write_back.graph.run()

    def waits_for_host(self, tokens: int) -> bool:
        """Return whether the matmuls of so long a chunk take a path that no graph can hold.

        The answer is the same for every placement, so that the same chunks are padded and give the same bits.
        """
        layers = self.cached.cache.matrices if self.cached else self.resident.matrices if self.resident else []
        backend, routes = self._backend, tokens * self.plan.needs.config.top_k
        return any(
            backend.kernels.experts_wait_for_host(gate, up, down, routes, backend.exact, backend.rules)
            for gate, up, down in layers
        )

    @contextlib.contextmanager
    def working(self, continues_prefill: bool = False, prefill_goes_on: bool = False) -> Iterator[None]:
        """Surround every use of the executors. Work that fails is cleared up by the next, when its buffers are gone."""
        self.begin_work(continues_prefill)
        yield
        self.end_work(prefill_goes_on)

    def begin_work(self, continues_prefill: bool = False) -> None:
        """Enter `working`, for a step that may outlast the call which has launched it."""
        if self._has_failed:
            self._recover()
        self._has_failed = True
        if self.cached and not continues_prefill:  # a prompt that was cancelled has not ended
            self.cached.end_prompt()
            self.cached.mover.uses_helpers = True

    def end_work(self, prefill_goes_on: bool = False) -> None:
        if self.cached and not prefill_goes_on:
            self.cached.end_prompt()
        self._has_failed = False

    def _recover(self) -> None:
        if self._peer_prefill:
            self._peer_prefill.forget_work()
        if self.peers:
            self.peers.drain()
        if self.cached:
            self.cached.recover()

    def prepare_chunk(self, mode: Mode, tokens: int, all_logits: bool, chunks: int = 1, end: int = 0) -> None:
        """Make room for the buffers of a prefill chunk, or a group. No later one up to `end` may be larger."""
        self.catch_up()
        if self.cached:
            self.cached.mover.uses_helpers = self._options.prefill_helper_source
            if mode is Mode.PREFILL:
                self.cached.begin_prompt(tokens, all_logits, chunks, end)
            else:
                self.cached.end_prompt()
                self.cached.upkeep(is_due=True)

    def lend_to_kv_cache(self, size: int) -> None:
        """Leave the KV cache so many bytes of the expert cache. That ends the buffers of a prompt under way."""
        if self.cached and self.cached.cache.loan_for(size) != self.cached.cache.withheld_bytes:
            with self.working(continues_prefill=True):
                self.catch_up()
                self.cached.lend_to_kv_cache(size)

    def catch_up(self) -> None:
        """Let the background copies land, before the device or the host next looks at the cache."""
        if self.cached and self.cached.decode.cpu:
            self.cached.decode.cpu.catch_up()

    def after_launch(self) -> None:
        """Use the host's idle time, once a decode step is queued."""
        if self.cached and self.cached.decode.cpu:
            self.cached.decode.cpu.after_launch()

    def in_trials(self) -> contextlib.AbstractContextManager[None]:
        """Surround the capture of graphs. `reset` must follow."""
        return self.cached.in_trials() if self.cached else contextlib.nullcontext()

    def empty_cache(self) -> None:
        self.catch_up()
        if self.cached:
            self.cached.cache.clear()
            self.cached.cache.hand_to_device()

    def reset(self) -> None:
        """Forget all that has run, and fill the cache as the placement says."""
        self.catch_up()
        if self.cached:
            self.cached.mover.uses_helpers = True
            self.cached.fill(self._show)
        if self._route_counter:
            self._route_counter.clear()
        self.counters.clear()
        self._counted_misses = 0

    def count_misses(self, total: int | None = None) -> None:
        """Add the device's new misses to `counters`. Unless their `total` is given, this waits for the device."""
        if self.cached:
            total = int(self.cached.cache.table.counters[MISSED]) if total is None else total
            self.counters.expert_misses += total - self._counted_misses
            self._counted_misses = total

    def keep_tally(self) -> None:
        """Count the routes of decode steps from now on, unless a cache does."""
        if self.resident and self._layers and not self.tally:
            self.tally = RouteTally(self.plan.needs, self._backend.device)

    def save_profile(self) -> None:
        if self._route_counter:
            self._route_counter.save()
        if self.cached and not self._has_failed:
            self.cached.look()
        self._save_usage()

    def close(self) -> None:
        try:
            if self._peer_prefill:
                self._peer_prefill.forget_work()
        finally:
            if self.cached:
                self.cached.close()
