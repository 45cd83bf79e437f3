"""Which pages are on the device and which on the host. Running sequences come first, and then the checkpoints.

Nothing counts references. When memory is needed, whatever no running sequence or checkpoint has is free, so an
interrupt can leak nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from ..device import HostPages
from ..models.inputs import Tokens
from ..models.layers.base import Ids
from .checkpoints import Checkpoint, Checkpoints, Role
from .host_swap import HostSwap
from .kv_cache import KVCache, Page
from .prefix_folder import PrefixFolder


@dataclass(eq=False)
class BlockTable:
    """What a running sequence has on the device."""

    ids: Ids  # its tokens, with room for a whole context
    length: int  # how many of them the pages and the state hold
    pages: list[Page]
    state: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    addresses: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    is_reusable: bool = True  # other sequences may resume from its checkpoints
    latest: Checkpoint | None = None  # that it has made, or resumed from
    made: list[Checkpoint] = field(default_factory=list)
    unfilled: list[Checkpoint] = field(default_factory=list)  # the batch that is running fills their states

    def tokens(self, count: int) -> Tokens:
        """Return the next tokens, as a batch's run."""
        return Tokens(self.ids, self.length, self.length + count, self.addresses)


class Pager:
    """Idle pages, which only checkpoints have, stay on the device until their slots are needed. They never grow it."""

    def __init__(
        self, kv_cache: KVCache, limit: int, swap: HostSwap, checkpoints: Checkpoints, folder: PrefixFolder | None
    ) -> None:
        """The KV cache may grow to `limit` bytes."""
        self._kv, self._layout, self._limit = kv_cache, kv_cache.layout, limit
        self.swap, self._checkpoints, self._folder = swap, checkpoints, folder
        self.running: list[BlockTable] = []

    def _active(self) -> dict[Page, None]:
        return dict.fromkeys(page for table in self.running for page in table.pages)

    def used_bytes(self) -> int:
        """Return what the running sequences take of the KV cache. Any thread may ask."""
        return len(self._active()) * self._layout.page_bytes + len(self.running) * self._layout.state_bytes

    def _holders(self) -> list[Checkpoint]:
        """List the checkpoints whose memory is in use."""
        return self._checkpoints.kept + (self._folder.unwritten() if self._folder else [])

    def _live(self) -> dict[Page, None]:
        return self._active() | dict.fromkeys(page for holder in self._holders() for page in holder.pages)

    def _sweep(self) -> dict[Page, None]:
        """Free the host's blocks that nothing has, and return the pages that are in use."""
        live, unfilled = self._live(), [checkpoint for table in self.running for checkpoint in table.unfilled]
        held = [*(page.host for page in live), *(holder.state for holder in self._holders() + unfilled)]
        self.swap.keep_only({block for block in held if block})
        return live

    def prepare(self, size: int, count: int) -> None:
        """Have so many host blocks allocated in the background, unless they are free already."""
        self._sweep()
        self.swap.prepare(size, count)

    def has_room(self, pages: list[Page], new_pages: int, new_states: int) -> bool:
        """Return whether these pages, and so many new ones and states, fit beside those of the running sequences."""
        count = len(self._active().keys() | set(pages)) + new_pages
        return self._layout.bytes_for(count, len(self.running) + new_states) <= self._limit

    def bring_in(self, table: BlockTable) -> None:
        """Give a running sequence's pages slots, and the sequence a state. `has_room` must have allowed that."""
        kv, active, states = self._kv, self._active(), len(self.running)
        if self._layout.bytes_for(max(len(active), kv.slots), max(states, len(kv.states))) > self._limit:
            self.shrink()
        kv.grow(len(active), states)
        if not any(table.state is state for state in kv.states):
            table.state = next(state for state in kv.states if all(state is not other.state for other in self.running))
        absent = [page for page in table.pages if page.slot is None]
        for page, slot in zip(absent, self._free_slots(len(absent), kv.slots), strict=False):
            if page.host:
                kv.page(slot).copy_(page.host.bytes, non_blocking=True)
            page.slot = slot
        self.renew_addresses(table)

    def renew_addresses(self, table: BlockTable) -> None:
        table.addresses = self._kv.addresses(table.state, [page.slot or 0 for page in table.pages])

    def shrink(self, least_pages: int = 0) -> None:
        """Shrink the KV cache to what the running sequences need, or to so many pages."""
        kv, count = self._kv, max(len(self._active()), least_pages)
        slots = min(count + -count % self._layout.extent, kv.slots)
        states = [state for state in kv.states if any(state is table.state for table in self.running)]
        if slots == kv.slots and len(kv.states) == max(len(states), 1):
            return
        self._swap_out(sum(page.slot is not None for page in self._live()) - slots)
        moving = [page for page in self._live() if page.slot is not None and page.slot >= slots]
        self._await_readers()
        try:
            for page, slot in zip(moving, self._free_slots(len(moving), slots), strict=False):
                kv.page(slot).copy_(kv.page(page.slot))
                page.slot = slot
        finally:
            for table in self.running:
                self.renew_addresses(table)
        kv.shrink(slots, states or kv.states[:1])

    def _free_slots(self, count: int, end: int) -> list[int]:
        """List at least so many free slots before `end`. Idle pages make way for them."""
        while count:
            taken = {page.slot for page in self._live()}
            free = [slot for slot in range(end) if slot not in taken]
            if len(free) >= count:
                return free
            self._swap_out(count - len(free))
        return []

    def _swap_out(self, count: int) -> None:
        """Free the slots of so many idle pages, of those checkpoints first that were used longest ago."""
        if count <= 0:
            return
        self._await_readers()
        active, oldest = self._active(), sorted(self._checkpoints.kept, key=lambda checkpoint: checkpoint.used)
        # A page that several checkpoints have takes the place of the newest.
        pages = dict.fromkeys(page for checkpoint in reversed(oldest) for page in checkpoint.pages)
        idle = [page for page in reversed(pages) if page.slot is not None and page not in active][:count]
        self.prepare(self._layout.page_bytes, sum(page.host is None for page in idle))
        for page in idle:
            if page.host is None and (block := self.host_block(self._layout.page_bytes, for_page=page)):
                block.bytes.copy_(self._kv.page(page.slot), non_blocking=True)
                page.host = block
            page.slot = None

    def _await_readers(self) -> None:
        """Wait for the folder's thread, which reads pages where they are."""
        if self._folder:
            self._folder.wait()

    def host_block(self, size: int, worth: float = math.inf, for_page: Page | None = None) -> HostPages | None:
        """Find host memory, and evict checkpoints of up to this `worth` for it, the least first.

        If it is `for_page`, the checkpoints that have that page may go too. It is None only once they all have.
        """
        if self.swap.cost(size) > self.swap.limit and not for_page:
            return None
        if block := self.swap.take(size) if self.swap.has_free(size) else None:
            return block
        while True:
            live = self._sweep()
            if for_page and for_page not in live:
                return None
            if block := self.swap.take(size):
                return block
            if self._folder and self._folder.unwritten():
                self._folder.wait()
                continue
            if copies := [page for page in live if page.host and page.slot is not None]:
                for page in copies[: -(-size // self._layout.page_bytes)]:
                    page.host = None
                continue
            active = self._active()  # these are about to be copied in
            victims = [
                kept
                for kept in self._checkpoints.kept
                if kept.state or any(page is for_page or (page.host and page not in active) for page in kept.pages)
            ]
            victim = min(victims, key=self._checkpoints.worth, default=None)
            if victim is None or self._checkpoints.worth(victim) > worth:
                return None
            self._checkpoints.remove(victim)

    def can_swap(self, table: BlockTable) -> bool:
        """Return whether the host could hold a running sequence beside all those that are swapped out."""
        swapped = [kept for kept in self._checkpoints.kept if kept.role is Role.SWAPPED]
        pages = {*table.pages, *(page for kept in swapped for page in kept.pages)}
        states = (1 + len(swapped)) * self.swap.cost(self._layout.state_bytes) if self._layout.state_bytes else 0
        return states + len(pages) * self.swap.cost(self._layout.page_bytes) <= self.swap.limit
