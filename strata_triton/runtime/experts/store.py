"""The expert store: the tiers that hold experts outside the cache, and which of them has each."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import torch

from ...kernels import startup
from ...kernels.epilogue import Epilogue
from ...kernels.expert_shape import ExpertPass
from ...kernels.matrices import Bytes
from ...kernels.slot_table import ABSENT, IN_FILE, LENT, PAGEABLE, Integers
from ...models.layers.moe import MoE
from ...support import copying
from ...support.progress import progress
from ...support.threads import ThreadPool
from ..planner.placement import Mask, Placement
from ..planner.plan import Plan
from .file import FileSource
from .helper import HelperSource
from .ram import RamTier

_TRULY_COLD = 64  # in trials, one expert in so many gets no stand-in


class ExpertStore:
    """The file has every expert, so it also serves a peer's while that sits out.

    Whoever moves or reads an expert asks the store where it is, and not the plan.
    """

    def __init__(
        self,
        plan: Plan,
        layers: Sequence[MoE],
        placement: Placement,
        helpers: Sequence[HelperSource],
        device: torch.device,
    ) -> None:
        self.needs, self.helpers, self.device, self._placement = plan.needs, helpers, device, placement
        self.file, self.ram = FileSource(plan.needs, layers), RamTier(plan, device)
        self.on_peer, self.on_helpers = placement.peer, np.any([placement.peer & False, *placement.helpers], 0)
        self.in_peers_prompts = placement.in_prompts
        self.may_be_in_ram: Mask = ~(self.on_peer | self.on_helpers)
        self._pools, self.pool_of_layers = plan.pools, plan.pool_of_layers
        self._has_margin = np.array(plan.margins)[list(self.pool_of_layers)] > 0
        self._swaps, self.is_loaded, self.kernels_read_ram = plan.swaps, False, True
        self.fetched_by_kernel = [True] * plan.needs.layers  # the layers whose misses never need the host
        # For the CPU's pool: addresses of gate, up and down, with a 0 for an expert that is not in RAM, and one more.
        self.cpu_tables = np.zeros((plan.needs.layers, 3, plan.needs.config.experts + 1), np.int64)
        self._raw_offsets = np.array([[part.raw_offset for part in shape.parts] for shape in plan.needs.shapes])
        self._layers, self._epilogues = layers, [layer.load_epilogue(device) for layer in layers]

    @functools.cached_property
    def _host_epilogues(self) -> list[Epilogue]:
        """They are copied only once the CPU has a share."""
        cpu = torch.device("cpu")
        return self._epilogues if self.device == cpu else [layer.load_epilogue(cpu) for layer in self._layers]

    def matrices(self, layer: int, tables: torch.Tensor, present: torch.Tensor | None = None) -> ExpertPass:
        """Describe a layer's experts to the device that has their address tables: the card or the CPU."""
        epilogues = self._host_epilogues if tables.is_cpu else self._epilogues
        return epilogues[layer].attach(self.needs.shapes[layer].matrices(tables, present))

    def load(self, meanwhile: Callable[[], None], show: bool) -> None:
        """Fill the tiers. RAM is filled on another thread, while this one calls `meanwhile` and loads the helpers."""
        placement, stop = self._placement, threading.Event()
        with ThreadPool(1, "pin") as loader:
            try:
                loading = loader.submit(self.ram.load, placement.ram, placement.pinned, self.file, stop)
                meanwhile()
                for helper in self.helpers:
                    helper.load(self.file, show)
                with progress("Loading experts", int(placement.ram.sum()), show) as advance:
                    done = 0
                    while concurrent.futures.wait([loading], 0.2).not_done:
                        before, done = done, int(self.ram.held.sum())
                        advance(done - before)
                loading.result()
            finally:
                stop.set()
        self.file.choose_reads(self.may_be_in_ram & ~self.ram.held)  # again, now that the page cache has given way
        pinned = self.ram.is_pinned[self.ram.buffer_of]
        part = self.needs.shapes[0].parts[0]
        self.kernels_read_ram = bool(pinned.any()) and startup.reads_host_memory(self.device, part, self._swaps)
        for pool in self._pools:  # buffers pass between a pool's layers
            layers = list(pool.layers)
            for layer in layers:
                self.fetched_by_kernel[layer] = self.kernels_read_ram and bool((pinned | self.on_peer)[layers].all())
        self.is_loaded = True

    def read(self, layer: int, experts: Integers, out: Bytes, is_awaited: bool) -> list[Future[None]]:
        """Start filling the rows of `out` on the host, from RAM or else from the file."""
        buffers = self.ram.buffer_of[layer, experts]
        if not len(rows := np.flatnonzero(buffers != ABSENT)):
            return self.file.read(layer, experts, out, is_awaited)
        reads = self.ram.copy_out(buffers[rows], [out[row] for row in rows])
        rows = np.flatnonzero(buffers == ABSENT)
        for begin, end in copying.runs(rows):
            reads += self.file.read(layer, experts[rows[begin:end]], out[rows[begin] : rows[end - 1] + 1], is_awaited)
        return reads

    def addresses_in_ram(self, layers: Integers | int, experts: Integers) -> Integers:
        """Return a row for each expert, with the addresses of its gate, up and down. They are 0 if RAM lacks it."""
        buffers = self.ram.buffer_of[layers, experts, None]
        return np.where(buffers == ABSENT, 0, self.ram.addresses[buffers] + self._raw_offsets[layers])

    def publish(self, experts: Integers) -> tuple[Integers, Mask]:
        """Bring `cpu_tables` up to date for some experts, each as layer * experts + expert, and return host pointers.

        With them comes a mask of those that must not leave the cache, since RAM has no copy yet.
        """
        layers, within = np.divmod(experts, self.needs.config.experts)
        buffers = self.ram.buffer_of[layers, within]
        addresses, held = self.ram.addresses[buffers], buffers != ABSENT
        self.cpu_tables[layers, :, within] = self.addresses_in_ram(layers, within)
        marks = np.where(held, PAGEABLE, np.where(self.on_helpers[layers, within], LENT, IN_FILE))
        pointers = np.where(self.ram.is_pinned[buffers] & self.kernels_read_ram, addresses, marks)
        return pointers, self._has_margin[layers] & self.may_be_in_ram[layers, within] & ~held

    @contextlib.contextmanager
    def with_stand_ins(self) -> Iterator[None]:
        """Let most experts that only the file has borrow a neighbour's bytes, so that trials spare the disk.

        A trial's results are only compared with another's. The cache must be emptied afterwards.
        """
        true, experts = self.ram.buffer_of.copy(), np.arange(self.needs.config.experts)
        for buffers, is_allowed in zip(self.ram.buffer_of, self.may_be_in_ram, strict=True):
            buffers[(buffers == ABSENT) & is_allowed & (experts % _TRULY_COLD > 0)] = buffers.max()
        try:
            yield
        finally:
            self.ram.buffer_of[:] = true
