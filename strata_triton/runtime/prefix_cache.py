"""The prefix cache: it starts a sequence from the longest known start of its tokens, and keeps its checkpoints."""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

import numpy as np
import torch

from ..models.layers.base import Ids
from .checkpoints import Checkpoint, Checkpoints, Match, Role
from .host_swap import HostSwap
from .kv_cache import KVCache, Page
from .paging import BlockTable, Pager
from .planner.plan import Plan
from .prefix_folder import PrefixFolder

LEAST_GAP = 16  # tokens that a checkpoint must save, unless it is at a turn
_INTERVALS, _LONGEST_INTERVAL = 8, 4096  # in a full context, and the most tokens in one
_SPARE_STATES = 2  # host buffers for the next request, beside one for the end of each that runs


class Marks(NamedTuple):
    """Where later prompts are likely to depart from one."""

    turn: int  # the next turn of its conversation
    system: int = 0  # another conversation; this is the end of the first message


class Start(NamedTuple):
    """A sequence that has been given memory, and the point from which its prefill goes on."""

    table: BlockTable
    hidden: torch.Tensor | None  # the last token's final hidden state, if no token is left
    checkpoints: dict[int, Role]  # later positions inside the prompt that should get one


class PrefixCache:
    """Every change leaves it valid at each line, so an interrupt costs no more than the running batch."""

    def __init__(self, kv_cache: KVCache, plan: Plan, folder: PrefixFolder | None) -> None:
        self._kv, self._layout, self._plan, self._folder = kv_cache, kv_cache.layout, plan, folder
        self._is_recurrent, self._least_pages = self._layout.state_bytes > 0, plan.least_pages
        self._interval = min(max(plan.context // _INTERVALS, LEAST_GAP), _LONGEST_INTERVAL)
        self._checkpoints = Checkpoints(self._is_recurrent)
        swap = HostSwap(plan.prefix_cache, kv_cache.device, plan.pins_prefix_cache)
        self.pager = Pager(kv_cache, plan.kv_limit, swap, self._checkpoints, folder)
        if folder:  # a stored conversation comes back too fast to hide the pinning for its checkpoints
            self._prepare_states(2)

    def start(self, ids: Ids, marks: Marks | None, swapped: Checkpoint | None, most: int | None = None) -> Start | None:
        """Give memory to a sequence of these tokens, or return None if the running ones leave too little.

        Without `marks` it reuses nothing but what it has `swapped` out itself, and nothing is kept of it. Of what
        others have left, it reuses at `most` so many tokens.
        """
        layout, checkpoints, pager = self._layout, self._checkpoints, self.pager
        reusable = ids if most is None else np.append(ids[:most], np.int32(-1))  # no checkpoint goes on like that
        if swapped and swapped in checkpoints.kept:
            position, origin, branch = Match(len(swapped.ids), swapped)
        else:
            position, origin, branch = checkpoints.find(reusable) if marks else Match()
        stored = self._folder.find(reusable) if self._folder and marks else None
        if stored and stored.position < position + layout.page:
            stored = None
        known = origin.pages[: layout.pages_for(position)] if origin else []
        shared = position // layout.page  # of the last page, each sequence writes on in a copy of its own
        new = [Page() for _ in range(layout.pages_for(len(ids)) - shared)]
        if not pager.has_room(known, len(new) + bool(pager.running), 1):  # a page to spare, or it would soon leave
            return None

        checkpoints.request += 1
        table = BlockTable(np.zeros(self._plan.context, np.int32), 0, known + new, is_reusable=marks is not None)
        table.ids[: len(ids)] = ids
        pager.running.append(table)
        try:
            self._restore(table, origin, position)
            if self._folder and stored:
                pages = [self._kv.page(page.slot) for page in table.pages[shared : layout.pages_for(stored.position)]]
                if not self._folder.read(stored, shared, pages, table.state):
                    pager.running.remove(table)
                    return self.start(ids, marks, swapped, most)
                table.length = position = stored.position
                self.checkpoint(table, Role.TURN if stored.is_turn else Role.SHARED)
        except BaseException:
            self.release(table)
            raise
        hidden = origin.hidden if origin and position == len(ids) else None
        wanted = self._wanted(marks, position, branch, len(ids)) if marks and self._is_recurrent else {}
        if marks:
            self._prepare_states(len(wanted))
        return Start(table, hidden, wanted)

    def _prepare_states(self, checkpoints: int) -> None:
        if self._kv.device.type != "cpu":
            self.pager.prepare(self._layout.state_bytes, checkpoints + _SPARE_STATES + len(self.pager.running))

    def _restore(self, table: BlockTable, origin: Checkpoint | None, position: int) -> None:
        """Bring in a table's pages, among which is still the one that it must copy, and then its state."""
        if origin:
            origin.used = self._checkpoints.request
            table.unfilled.append(origin)  # so that its state stays, even if it is evicted
        self.pager.bring_in(table)
        if position % self._layout.page:
            last = table.pages.pop(index := position // self._layout.page)
            self._kv.page(table.pages[index].slot).copy_(self._kv.page(last.slot))
            self.pager.renew_addresses(table)
        if origin and origin.state:
            table.state.copy_(origin.state.bytes, non_blocking=True)
        table.length, table.latest, table.unfilled = position, origin, []

    def _wanted(self, marks: Marks, position: int, branch: int, end: int) -> dict[int, Role]:
        wanted = dict.fromkeys(range(0, end, self._interval), Role.EXTRA) | {marks.turn: Role.TURN}
        # Where this prompt has left another, a third is likely to leave it too.
        wanted |= {at: Role.SHARED for at in (marks.system, branch) if position + LEAST_GAP <= at != marks.turn}
        return {at: role for at, role in wanted.items() if position < at < end}

    def make_room(self, table: BlockTable, end: int) -> bool:
        """Give a sequence the pages for positions up to `end`, or return False if the others leave too few."""
        if (more := self._layout.pages_for(end) - len(table.pages)) <= 0:
            return True
        if not self.pager.has_room([], more, 0):
            return False
        table.pages += [Page() for _ in range(more)]
        self.pager.bring_in(table)
        return True

    def reserve(self, table: BlockTable, position: int, role: Role) -> Checkpoint | None:
        """Make a checkpoint whose state is still to be filled, or None if it is not worth the room. See `keep`."""
        pages = table.pages[: self._layout.pages_for(position)]
        new = Checkpoint(
            table.ids[:position].copy(), pages, role, table.unfilled[-1] if table.unfilled else table.latest
        )
        new.used, new.is_private = self._checkpoints.request, not table.is_reusable
        if self._is_recurrent:
            worth = {Role.EXTRA: self._checkpoints.worth(new), Role.SWAPPED: math.inf}.get(role, sys.float_info.max)
            if (block := self.pager.host_block(self._layout.state_bytes, worth)) is None:
                return None
            new.state = block
        table.unfilled.append(new)
        return new

    def keep(self, table: BlockTable) -> None:
        """Keep the checkpoints that were reserved, once the copies of their states are queued."""
        for new in table.unfilled:
            self._checkpoints.add(new)
            table.latest, table.made = new, [*table.made, new]
        table.unfilled = []

    def checkpoint(self, table: BlockTable, role: Role, hidden: torch.Tensor | None = None) -> Checkpoint | None:
        """Make a checkpoint of all that a sequence has run. Without recurrent state, the latest serves every turn."""
        if not table.length or not (table.is_reusable or role is Role.SWAPPED):
            return None
        if new := self.reserve(table, table.length, role if self._is_recurrent else max(role, Role.TURN)):
            new.hidden = hidden
            if new.state:
                new.state.bytes.copy_(table.state, non_blocking=True)
            self.keep(table)
        return new

    def after_chunk(self, table: BlockTable, end: int, role: Role | None, hidden: torch.Tensor | None) -> None:
        """Note that a prefill chunk has run. Its end gets a checkpoint if that has a `role`, or costs nothing."""
        table.length = end
        self.keep(table)
        if role or not self._is_recurrent:
            self.checkpoint(table, role or Role.EXTRA, hidden)

    def after_step(self, table: BlockTable, tokens: int) -> None:
        """Note that a decode step has added so many tokens."""
        table.length += tokens
        if self._is_recurrent and table.length % self._interval < tokens:
            self.checkpoint(table, Role.EXTRA)

    def finish(self, table: BlockTable) -> None:
        """Keep the end of a sequence that has left, have the folder keep its conversation, and free its memory."""
        try:
            if not (table.latest and len(table.latest.ids) == table.length):
                self.checkpoint(table, Role.EXTRA)
            if self._folder:
                for made in table.made:
                    if made.role in (Role.TURN, Role.SHARED) and made in self._checkpoints.kept:
                        self._folder.write(made, self._bytes_of)
        finally:
            self.release(table)

    def _bytes_of(self, page: Page) -> torch.Tensor:
        return page.host.bytes if page.slot is None and page.host else self._kv.page(page.slot)

    def release(self, table: BlockTable, poisoned: bool = False) -> None:
        """Free a sequence's memory. If a failure has `poisoned` it with NaN, the checkpoints that it made go too."""
        self.pager.running = [other for other in self.pager.running if other is not table]
        for made in table.made if poisoned else ():
            self._checkpoints.remove(made)

    def give_up(self, swapped: Checkpoint) -> None:
        """Note that the sequence which was swapped out to a checkpoint needs it no more."""
        swapped.role = Role.EXTRA if self._is_recurrent else Role.TURN
        if swapped.is_private:
            self._checkpoints.remove(swapped)

    @property
    def borrowed_bytes(self) -> int:
        """What the KV cache has of the expert cache's room."""
        return self._plan.kv_loan_for(self._kv.size)

    def trim(self) -> None:
        """Give back what the running sequences do not need, if it is the experts' or the host's."""
        if self._plan.machine.shares_ram or self.borrowed_bytes:
            self.pager.shrink(self._least_pages)

    def close(self) -> None:
        if self._folder:
            self._folder.close()
        self.pager.swap.close()
