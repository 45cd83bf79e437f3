"""The routed experts of a model that has a cache of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch

from ... import device as devices
from ...device import phases
from ...kernels.matrices import DECODE_ROWS
from ...kernels.paths import PathRules
from ...kernels.scaled import Results
from ...kernels.slot_table import ABSENT, FIRST_TICK, LENT, Integers, Split
from ...models.layers import RoutedExperts, Target
from ...models.memory import Sequencer, Span
from ...models.tensors import ModelTensors
from ...support.progress import progress
from ..cards.link import Link
from ..cards.seating import Seating
from ..experts import Ending, Traffic, waits_for_host
from ..needs import RING_ENTRIES, batches_at_once
from ..options import LoadOptions
from ..plan import Plan
from .lent import HelperCard, HelperSource
from .ring import Ring
from .sharing import Splits, share_out
from .slots import Slots
from .sources import FileSource, PinnedSource
from .streaming import Streaming

if TYPE_CHECKING:
    from ..stepped import SteppedWindow

# A kernel copies a tenth faster than the copy engine, but it slows the products beside it, and long chunks have more.
_KERNEL_COPY_TOKENS = 1024


class CachedExperts:
    """Until `open` it has no slots and can only be rehearsed."""

    def __init__(
        self,
        target: Target,
        plan: Plan,
        tensors: ModelTensors,
        rules: PathRules,
        options: LoadOptions,
        seating: Seating,
    ) -> None:
        self._tensors, self._options, self._seating = tensors, options, seating
        self._target, self._plan, self._needs, self._rules = target, plan, plan.needs, rules
        config, device = plan.needs.config, target.device
        self._slots, self._side = Slots(plan, target), devices.SideStream(device)
        self._matrices = [
            shape.matrices(tables[:, : config.experts])
            for shape, tables in zip(plan.needs.shapes, self._slots.slot_table.tables, strict=True)
        ]
        self._helpers = [
            HelperCard(
                Link("helper", torch.device(card.machine.name), device, options.switch("direct_copies")),
                plan.needs,
                held,
            )
            for card, held in zip(plan.helpers, seating.helpers, strict=True)
            if held.any()
        ]
        sizes = plan.needs.staging_bytes, plan.needs.largest_expert  # for this thread, and for background copies
        self._files = [FileSource(plan.needs, tensors, device, size) for size in sizes]
        self._lent = [
            HelperSource(self._helpers, file, plan.needs, device, size)
            for file, size in zip(self._files, sizes, strict=True)
        ]
        self._source = PinnedSource(plan.needs, self._files[0], self._lent[0], target)
        own = np.where(seating.peer, -1, np.arange(config.experts)).astype(np.int32)
        self._own_ids = torch.from_numpy(own).to(device) if plan.peer else None
        self._landing = self._ring(1, plan.needs.landing_bytes)
        self._streaming: Streaming | None = None
        self._loads = np.zeros((config.layers, config.experts), np.int64)
        self._kernels_read_host, self._fetched_by_device = True, [True] * config.blocks
        self._splits = Splits()
        self._stepped: SteppedWindow | None = None
        self._rehearsing, self._busy, self._prompt_misses = True, False, 0
        self._pinner = ThreadPoolExecutor(1, "strata_triton-pin")

    def _ring(self, entries: int, size: int) -> Ring:
        return Ring(self._target, self._needs, self._source, self._side, entries, size)

    def open(self, prepare: Callable[[], None], show: bool) -> None:
        pinning = self._pinner.submit(self._source.pin, self._seating.pinned)
        prepare()
        for helper in self._helpers:
            helper.load(self._tensors, show)
        self._source.wait(pinning, self._plan.pinned_experts, show)
        self._pinner.shutdown()
        host_pointers, part = self._source.host_pointers.copy(), self._needs.shapes[0].parts[0]
        pinned = ((host_pointers != 0) | self._seating.peer).all(1) & host_pointers.any(1)
        readable = pinned.any() and self._target.backend.reads_host_memory(self._target.device, part)
        self._fetched_by_device, self._rehearsing = (pinned & readable).tolist(), False
        self._kernels_read_host = self._source.copies_by_kernel = bool(readable)
        for helper in self._helpers:
            host_pointers[helper.held] = LENT
        self._slots.slot_table.host_pointers.copy_(torch.from_numpy(host_pointers).flatten())
        self._slots.hand_over()
        if self._plan.may_share:
            self.share(self._options)

    def share(self, options: LoadOptions) -> None:
        """Set the CPU's share. Graphs hold the split, so they are captured after this."""
        self._close_steps()
        self._options, share = options, None if isinstance(options.cpu_share, str) else options.cpu_share
        bus = self._source.host_pointers, self._fetched_by_device, self._landing
        self._splits = share_out(self._target, self._plan, share, *bus, self._window_steps)
        if self._splits:
            self._window_steps()
        else:
            self._close_steps()

    def _close_steps(self) -> None:
        if self._stepped:
            self._stepped.close()
            self._stepped = None

    def _window_steps(self) -> SteppedWindow:
        from ..stepped import SteppedWindow

        if self._stepped is None:
            target, needs, behind = self._target, self._needs, self._source.before(self._lent[1])
            rings = self._ring(1, needs.landing_bytes), Ring(target, needs, behind, self._side, 1, needs.largest_expert)
            self._stepped = SteppedWindow(
                target, needs, self._tensors, self._options, self._slots.slot_table, self._source.host_pointers,
                self._fetched_by_device, rings,
            )  # fmt: skip
        return self._stepped

    def pauses_in(self, tokens: int) -> bool:
        return not all(self._fetched_by_device) or (True, tokens) in self._splits

    def catch_up(self) -> None:
        self._lent[0].is_on = True
        if self._stepped:
            self._stepped.catch_up()

    def send_off(self) -> None:
        if self._stepped:
            self._stepped.send_off()

    def forget(self) -> None:
        self.catch_up()
        self._slots.clear()
        self._slots.hand_over()

    def fill(self, ranking: Integers, show: bool) -> None:
        """Start afresh with the best of these experts, which are counted through the layers."""
        self.catch_up()
        self._slots.clear()
        (slots, heats), each = self._slots.books, self._needs.config.experts
        heats.flat[ranking] = FIRST_TICK - 1 - np.arange(len(ranking))
        for pool in self._plan.pools:
            best = ranking[np.isin(ranking // each, pool.layers)][: pool.slots]
            slots.flat[best] = self._slots.places[pool.layers[0]].first_slot + np.arange(len(best))
        with progress("Filling the cache", len(slots), show) as advance:
            for layer, own in enumerate(slots):
                experts = np.flatnonzero(own != ABSENT)
                self._landing.deliver(layer, experts, self._slots.addresses(own[experts]))
                advance(1)
        self._slots.hand_over()

    def routed(self, layer: int) -> RoutedExperts:
        return functools.partial(self._run, layer)

    def waits_for_host(self, tokens: int) -> bool:
        """As resident experts would, so that the same chunks are padded, and give the same bits."""
        return waits_for_host(self._target, self._matrices, tokens * self._needs.config.top_k, self._rules)

    def traffic(self) -> Traffic:
        read = sum(file.bytes_read for file in self._files) + (self._stepped.file_bytes if self._stepped else 0)
        misses = self._prompt_misses + int(self._slots.slot_table.counters[1])
        return Traffic(misses, read, sum(source.bytes_lent for source in self._lent))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Work that failed is cleared up by the next, when its buffers are gone."""
        if self._busy:
            self._recover()
        self._busy = True
        yield
        self._settle()
        self._busy = False

    def _recover(self) -> None:
        for helper in self._helpers:
            helper.link.drain()
        if self._stepped:
            self._stepped.abandon()
        self._landing = self._landing.renewed()
        self._slots.drop_unsure()
        self._settle()

    def _settle(self) -> None:
        if self._streaming:
            self._side.synchronize()
            self._streaming = None
        self._slots.hand_over()

    def make_room(self, tokens: int, all_logits: bool) -> None:
        self.catch_up()
        self._lent[0].is_on = self._options.switch("prefill_helper_source")
        if tokens <= DECODE_ROWS:
            self._settle()
        elif self._streaming is None:  # no later chunk is longer
            lent, device = self._slots.lend(self._plan.loan_for(tokens, all_logits)), self._target.device
            stuck = max(lent - devices.release_cached(device), 0)  # in a block that torch shares with something else
            devices.reserve(max(self._plan.prompt_bytes(tokens, all_logits) - stuck, 0), device)
            self._source.copies_by_kernel = self._kernels_read_host and tokens <= _KERNEL_COPY_TOKENS
            ring = self._ring(RING_ENTRIES, self._needs.batch_bytes(tokens))
            passing = torch.empty(batches_at_once(tokens), ring.entry_bytes, dtype=torch.uint8, device=device)
            host_pointers, away = self._source.host_pointers, self._seating.peer & self._plan.exchanges
            self._streaming = Streaming(self._needs, self._slots, ring, self._loads, host_pointers, passing, away)

    def _run(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, sequencer: Sequencer
    ) -> torch.Tensor:
        chunk, experts = len(x), self._needs.config.experts
        if chunk <= DECODE_ROWS:
            return self.window(
                layer, x, ids, routing_weights, sequencer, Ending.alone(self._target, ids, routing_weights, experts)
            )

        def real_rows(x: torch.Tensor, span: Span, ids: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
            return self._target.backend.combine(self.rows(layer, chunk, x, ids), ids, routing_weights, experts)

        return sequencer.apply(real_rows, x, x.shape[1], ids, routing_weights)

    def window(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        routing_weights: torch.Tensor,
        sequencer: Sequencer,
        ending: Ending,
    ) -> torch.Tensor:
        backend, slot_table, by_kernel = self._target.backend, self._slots.slot_table, self._fetched_by_device[layer]
        if self._own_ids is not None and ending.wait:
            ids = self._own_ids[layer].index_select(0, ids.flatten()).view_as(ids)
        elif self._own_ids is not None and not self._rehearsing:  # the peer sits out, and its experts are not pinned
            by_kernel &= not self._seating.peer[layer].any()
        split = self._splits.get((by_kernel, len(x)), Split()) if sequencer.decodes else Split()
        backend.admit(ids, slot_table, self._slots.places[layer], split)
        on_card = functools.partial(self._on_card, layer, x, ids, by_kernel)
        if self._stepped and split.share:
            return self._stepped.run(layer, x, ids, routing_weights, sequencer, on_card, ending)
        if self._rehearsing and self._plan.may_share:
            backend.publish(x, ids, routing_weights, slot_table, layer, slot_table.host_pointers)
            backend.collect(x, slot_table.host_pointers)
        if not by_kernel:
            sequencer.pause(lambda _: self._serve(layer))
        return ending.after(on_card(), sequencer)

    def _on_card(self, layer: int, x: torch.Tensor, ids: torch.Tensor, by_kernel: bool) -> Results:
        """Down's matrices cross the bus while gate and up compute."""
        backend, exact, passes = self._target.backend, self._target.exact, [self._matrices[layer]]
        if not by_kernel:
            return backend.expert_rows(x, passes, ids, exact, self._rules, len(x))
        (gate_up, (down,)), copy_list = self._needs.shapes[layer].halves, self._slots.slot_table.copy_list
        for part in gate_up:
            backend.fetch(copy_list, part, True)
        # An XPU graph owns only what its capture stream allocates, and would replay into a side stream's freed block.
        scratch = backend.fetch_scratch(down, x.device, True)
        fetched = self._side.run(lambda: backend.fetch(copy_list, down, True, scratch=scratch), devices.Fence(x.device))
        return backend.expert_rows(x, passes, ids, exact, self._rules, len(x), fetched.wait)

    def _serve(self, layer: int) -> None:
        experts, targets = self._slots.last_misses()
        self._landing.deliver(layer, experts % self._needs.config.experts, targets)

    def rows(
        self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, routes: Callable[[], Integers] | None = None
    ) -> Results:
        """`x` is the real rows of a chunk that may be padded."""
        if self._rehearsing:
            self._target.backend.copy_experts(self._slots.slot_table.copy_list, 0, True)
            tables = self._slots.slot_table.tables[layer, :, : self._needs.config.experts]
            passes = iter([self._needs.shapes[layer].matrices(tables, tables.new_zeros(1))])
        else:
            assert self._streaming
            phases.begin("expert copies")
            own = routes() if routes else ids.cpu().numpy().reshape(-1)
            loads = np.bincount(own, minlength=self._needs.config.experts)
            self._prompt_misses += int(loads[self._slots.books.slots[layer] == ABSENT].sum())
            passes = self._streaming.passes(layer, loads, len(x))
        return self._target.backend.expert_rows(x, passes, ids, self._target.exact, self._rules, chunk)

    def close(self) -> None:
        self._source.stop.set()
        self._pinner.shutdown()
        if self._stepped:
            self._stepped.close()
        self._side.synchronize()
        devices.synchronize(self._target.device)
        self._source.close()
        for helper in self._helpers:
            helper.link.drain()
