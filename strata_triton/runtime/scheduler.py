"""The scheduler: which of the running sequences make the next batch, and with which of their tokens."""

from __future__ import annotations

import bisect
from typing import NamedTuple

import torch

from ..kernels.matrices import DECODE_ROWS, LONGEST_GRAPH
from ..models.batch import Mode
from ..models.inputs import Tokens
from .admission import Admission
from .checkpoints import Role
from .planner.plan import Plan
from .prefix_cache import PrefixCache
from .sequence import Sequence
from .turns import Turns

_PAUSE_SECONDS = 0.2  # that a resident model's chunk may take while other sequences decode
_SHORTEST_SHARE = 16  # but it is at least one such part of `prefill`
_DECODE_SHARE = 0.25  # of a chunk's time, for which the others then decode
_PROMPT_TOKENS = 32  # that count as the service of one decode step
_TRIM_STEPS = 32


class CancelledError(Exception):
    """Ends a long batch whose sequence has been cancelled, and is finished."""


class PrefillBatch(NamedTuple):
    """A chunk of one sequence's prompt, or a group of chunks."""

    sequence: Sequence
    tokens: Tokens
    is_first: bool  # the batch before it was not the one that has announced it
    next_end: int | None  # of the chunk that will probably follow, if the prefill goes on
    chunk: int  # if the batch is a group, its chunks' length; the last may be shorter
    snapshots: tuple[tuple[int, torch.Tensor], ...]  # positions inside, each with a host buffer for the state
    cached_hidden: torch.Tensor | None  # if the prefix cache had every token: the last one's hidden state
    holds_up_others: bool  # they are waiting to decode

    @property
    def mode(self) -> Mode:
        return Mode.of_chunk(self.tokens.end - self.tokens.start)

    @property
    def sequences(self) -> list[Sequence]:
        return [self.sequence]


class DecodeBatch(NamedTuple):
    """A decode step: for each sequence its last token, and then any drafts."""

    sequences: list[Sequence]
    runs: list[Tokens]


Batch = PrefillBatch | DecodeBatch


def _batch_end(start: int, end: int, chunk: int, group: int) -> int:
    """Return the end of the batch that starts here. The groups are as even as they can be, the larger first."""
    chunks, rest = divmod(end - start, chunk)
    chunks += rest > LONGEST_GRAPH  # a shorter one may be padded, which only a graph of its own can do
    groups = max(-(-chunks // group), 1)
    return min(start + max(-(-chunks // groups), 1) * chunk, end)


class Scheduler:
    """A batch is a prefill chunk or a decode step. While there is work of both kinds, they take turns."""

    def __init__(self, plan: Plan, prefix_cache: PrefixCache) -> None:
        self._plan, self._sizes, self.prefix_cache = plan, plan.step_sizes, prefix_cache
        self.admission = Admission(plan.parallel, prefix_cache)
        self.turns = Turns() if plan.pools else None
        self._announced: tuple[Sequence, int, int, int] | None = None  # the next chunk's start, end and length
        self._owed = 0.0  # seconds of decoding, before the next chunk
        self._shared_chunk = max(plan.prefill // 4, 1)  # the length of a chunk that holds up others
        self._takes_shortest, self._steps = False, 0

    def schedule(self, decode_only: bool = False) -> Batch | None:
        """Make the next batch, and make room for it in the KV cache.

        It is None if no sequence wants one, or if it is a chunk's turn and the caller can take `decode_only`.
        """
        if self.admission.waiting:
            self.admission.admit()
        prefilling, decoding = list[Sequence](), list[Sequence]()
        for sequence in self.admission.running:
            if not sequence.is_paused:
                (prefilling if sequence.prefilling else decoding).append(sequence)
        if prefilling and not (decoding and self._owed > 0):
            if decode_only:
                return None
            # Every other chunk is the shortest prompt's, so that it need not wait for a long one.
            self._takes_shortest = not self._takes_shortest
            shortest = min(prefilling, key=lambda sequence: len(sequence.ids) - sequence.memory.length)
            return self._chunk(shortest if self._takes_shortest else prefilling[0], bool(decoding))
        self._announced = None
        return self._step(decoding) if decoding else None

    def _chunk(self, sequence: Sequence, holds_up_others: bool) -> PrefillBatch:
        plan, table, prefill = self._plan, sequence.memory, sequence.prefilling
        assert prefill
        start, chunk, group = table.length, plan.prefill, 1
        if prefill.end - prefill.start <= plan.short_read:
            chunk = min(chunk, DECODE_ROWS)
        elif holds_up_others and not plan.pools:  # with a cache, a short chunk takes nearly as long
            chunk = self._shared_chunk
        elif not holds_up_others and prefill.end - start > chunk > DECODE_ROWS:
            group = plan.group_size(sequence.on_prompt_logits is not None, self.prefix_cache.borrowed_bytes)
        end = _batch_end(start, prefill.end, chunk, group)
        next_end = _batch_end(end, prefill.end, chunk, group) if end < prefill.end else None
        is_first, self._announced = (
            self._announced != (sequence, start, end, chunk),
            (sequence, end, next_end or 0, chunk),
        )

        snapshots = []
        for position, role in sorted(prefill.checkpoints.items()):
            if start < position < end and (new := self.prefix_cache.reserve(table, position, role)) and new.state:
                snapshots.append((position, new.state.bytes))
        return PrefillBatch(
            *(sequence, table.tokens(end - start), is_first, next_end, chunk if end - start > chunk else 0),
            *(tuple(snapshots), prefill.cached_hidden, holds_up_others),
        )

    def _step(self, decoding: list[Sequence]) -> DecodeBatch | None:
        """Take the sequences that have waited longest, as many as there is a graph for."""
        plan = self._plan
        self._steps += 1
        if self._steps % _TRIM_STEPS == 0:
            self.prefix_cache.trim()
        width = self.turns.width(len(decoding)) if self.turns else len(decoding)
        chosen = [sequence for sequence in decoding if sequence.runs_alone][:1] or decoding[:width]
        for sequence in chosen:
            if table := sequence.table:  # an earlier one may have needed its pages
                self.admission.make_room(sequence, min(table.length + min(sequence.room, plan.spec), plan.context))
        if not (chosen := [sequence for sequence in chosen if sequence.table]):
            return None
        chosen = chosen[: self._sizes[bisect.bisect(self._sizes, len(chosen)) - 1]]
        for sequence in chosen:
            sequence.memory.ids[sequence.memory.length] = sequence.ids[-1]
        return DecodeBatch(chosen, [sequence.memory.tokens(1) for sequence in chosen])

    def interrupt(self) -> None:
        """Note that a step has not run to its end. A sequence that was just starting loses its memory."""
        self._announced = None
        self.prefix_cache.pager.running = [sequence.table for sequence in self.admission.running if sequence.table]

    def after_chunk(self, batch: PrefillBatch, last_hidden: torch.Tensor | None, seconds: float) -> None:
        """Note that a prefill chunk has run, and keep its checkpoints."""
        sequence, (_, start, end, _), prefill = batch.sequence, batch.tokens, batch.sequence.prefilling
        assert prefill
        role = prefill.checkpoints.get(end)
        if batch.next_end is None:
            sequence.prefilling = None
            role = role or (Role.EXTRA if sequence.marks and sequence.marks.turn > 0 else Role.TURN)
        if batch.cached_hidden is None:
            self.prefix_cache.after_chunk(sequence.memory, end, role, last_hidden)
        sequence.service += (end - start) / _PROMPT_TOKENS
        if batch.holds_up_others:
            self._owed = _DECODE_SHARE * seconds
        if batch.holds_up_others and end - start == self._shared_chunk:
            factor = 2 if 2 * seconds < _PAUSE_SECONDS else 0.5 if seconds > _PAUSE_SECONDS else 1
            shortest = max(self._plan.prefill // _SHORTEST_SHARE, 1)
            self._shared_chunk = min(max(int(factor * self._shared_chunk), shortest), self._plan.prefill)

    def after_step(self, batch: DecodeBatch, tokens: list[int], seconds: float) -> None:
        """Note that a decode step has given each of its sequences so many tokens."""
        for sequence, count in zip(batch.sequences, tokens, strict=True):
            if count:
                self.prefix_cache.after_step(sequence.memory, count)
            sequence.service, sequence.runs_alone = sequence.service + 1, False
        self._owed -= seconds
        ends_period = self.turns is None or self.turns.note(sum(tokens), seconds)
        running = self.admission.running
        if len(batch.sequences) < len(running) and (ends_period or len(batch.sequences) > 1):  # the others come first
            running.sort(key=set(batch.sequences).__contains__)
