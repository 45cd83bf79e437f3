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
from ... import phases
from ...kernels.directory import ABSENT, FIRST_TICK, Integers, Split
from ...kernels.expert_shape import Part
from ...kernels.matrices import WINDOW
from ...kernels.paths import PathRules
from ...models.layers import RoutedExperts, Target
from ...models.memory import Sequencer
from ...models.tensors import ModelTensors
from ...progress import progress
from ..experts import Traffic
from ..needs import RING_ENTRIES, batches_at_once
from ..options import LoadOptions
from ..plan import Plan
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
        self, target: Target, plan: Plan, tensors: ModelTensors, rules: PathRules, options: LoadOptions
    ) -> None:
        self._tensors, self._options = tensors, options
        self._target, self._plan, self._needs, self._rules = target, plan, plan.needs, rules
        config, device = plan.needs.config, target.device
        self._slots, self._side = Slots(plan, target), devices.SideStream(device)
        self._matrices = [
            shape.matrices(tables[:, : config.experts])
            for shape, tables in zip(plan.needs.shapes, self._slots.directory.tables, strict=True)
        ]
        self._file = FileSource(plan.needs, tensors, device, plan.needs.staging_bytes)
        self._background_file = FileSource(plan.needs, tensors, device, plan.needs.largest_expert)
        self._source = PinnedSource(plan.needs, self._file, target)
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
        pinning = self._pinner.submit(self._source.pin, self._plan.pinned_experts)
        prepare()
        self._source.wait(pinning, self._plan.pinned_experts, show)
        self._pinner.shutdown()
        pinned, part = self._source.homes.all(1), self._needs.shapes[0].parts[0]
        readable = pinned.any() and self._target.backend.reads_host_memory(self._target.device, part)
        self._fetched_by_device, self._rehearsing = (pinned & readable).tolist(), False
        self._kernels_read_host = self._source.copies_by_kernel = bool(readable)
        self._slots.directory.homes.copy_(torch.from_numpy(self._source.homes).flatten())
        self._slots.hand_over()
        if self._plan.may_share:
            self.share(self._options)

    def share(self, options: LoadOptions) -> None:
        """Set the CPU's share. Graphs hold the split, so they are captured after this."""
        self._close_steps()
        self._options, share = options, None if isinstance(options.cpu_share, str) else options.cpu_share
        bus = self._source.homes, self._fetched_by_device, self._landing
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
            target, needs, behind = self._target, self._needs, self._source.before(self._background_file)
            rings = self._ring(1, needs.landing_bytes), Ring(target, needs, behind, self._side, 1, needs.largest_expert)
            self._stepped = SteppedWindow(
                target, needs, self._tensors, self._options, self._slots.directory, self._source.homes,
                self._fetched_by_device, rings,
            )  # fmt: skip
        return self._stepped

    def pauses_in(self, tokens: int) -> bool:
        return not all(self._fetched_by_device) or (True, tokens) in self._splits

    def catch_up(self) -> None:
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
        backend, routes = self._target.backend, tokens * self._needs.config.experts_used
        return any(
            backend.experts_wait_for_host(gate, up, down, routes, self._target.exact, self._rules)
            for gate, up, down in self._matrices
        )

    def traffic(self) -> Traffic:
        read = (
            self._file.bytes_read
            + self._background_file.bytes_read
            + (self._stepped.file_bytes if self._stepped else 0)
        )
        return Traffic(self._prompt_misses + int(self._slots.directory.counters[1]), read)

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
        if tokens <= WINDOW:
            self._settle()
        elif self._streaming is None:  # no later chunk is longer
            lent, device = self._slots.lend(self._plan.loan_for(tokens, all_logits)), self._target.device
            stuck = max(lent - devices.release_cached(device), 0)  # in a block that torch shares with something else
            devices.reserve(max(self._plan.prompt_bytes(tokens, all_logits) - stuck, 0), device)
            self._source.copies_by_kernel = self._kernels_read_host and tokens <= _KERNEL_COPY_TOKENS
            ring = self._ring(RING_ENTRIES, self._needs.batch_bytes(tokens))
            passing = torch.empty(batches_at_once(tokens), ring.entry_bytes, dtype=torch.uint8, device=device)
            self._streaming = Streaming(self._needs, self._slots, ring, self._loads, self._source.homes, passing)

    def _run(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, sequencer: Sequencer
    ) -> torch.Tensor:
        if len(x) <= WINDOW:
            return self._window(layer, x, ids, shares, sequencer)
        chunk = len(x)
        return sequencer.apply(lambda x, _, *routes: self._chunk(layer, chunk, x, *routes), x, x.shape[1], ids, shares)

    def _window(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, sequencer: Sequencer
    ) -> torch.Tensor:
        backend, directory, by_kernel = self._target.backend, self._slots.directory, self._fetched_by_device[layer]
        split = self._splits.get((by_kernel, len(x)), Split()) if sequencer.decodes else Split()
        backend.admit(ids, directory, self._slots.places[layer], split)
        on_card = functools.partial(self._on_card, layer, x, ids, shares)
        if self._stepped and split.share:
            return self._stepped.run(layer, x, ids, shares, sequencer, on_card)
        if self._rehearsing and self._plan.may_share:
            backend.publish(x, ids, shares, directory, layer, directory.homes)
            backend.collect(x, directory.homes)
        if not by_kernel:
            sequencer.pause(lambda _: self._serve(layer))
        return on_card()

    def _on_card(self, layer: int, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Down's matrices cross the bus while gate and up compute."""
        backend, exact, (gate, up, down) = self._target.backend, self._target.exact, self._matrices[layer]
        if not self._fetched_by_device[layer]:
            return backend.expert_ffn(x, gate, up, down, ids, shares, exact, self._rules)
        first, second = self._needs.shapes[layer].halves
        self._fetch(first)
        fetched = self._side.run(lambda: self._fetch(second), after=devices.Fence(x.device))
        return backend.expert_ffn(x, gate, up, down, ids, shares, exact, self._rules, fetched.wait)

    def _fetch(self, parts: tuple[Part, ...]) -> None:
        for part in parts:
            self._target.backend.fetch(self._slots.directory.orders, part, True)

    def _serve(self, layer: int) -> None:
        experts, targets = self._slots.last_misses()
        self._landing.deliver(layer, experts % self._needs.config.experts, targets)

    def _chunk(self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """`x` is the real rows of a chunk that may be padded."""
        if self._rehearsing:
            self._target.backend.copy_experts(self._slots.directory.orders, 0, True)
            tables = self._slots.directory.tables[layer, :, : self._needs.config.experts]
            passes = iter([self._needs.shapes[layer].matrices(tables, tables.new_zeros(1))])
        else:
            assert self._streaming
            phases.begin("expert copies")
            routes = np.bincount(ids.cpu().numpy().reshape(-1), minlength=self._needs.config.experts)
            self._prompt_misses += int(routes[self._slots.books.slots[layer] == ABSENT].sum())
            passes = self._streaming.passes(layer, routes, len(x))
        return self._target.backend.expert_ffn_in_passes(x, passes, ids, shares, self._target.exact, self._rules, chunk)

    def close(self) -> None:
        self._source.stop.set()
        self._pinner.shutdown()
        if self._stepped:
            self._stepped.close()
        self._side.synchronize()
        devices.synchronize(self._target.device)
        self._source.close()
