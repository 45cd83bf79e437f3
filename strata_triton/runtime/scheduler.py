"""The scheduler: which sequence runs next, and which of its tokens make the batch."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..kernels.matrices import DECODE_ROWS, LONGEST_GRAPH
from ..models.batch import Mode
from ..models.layers.base import Ids
from .counters import Counters
from .planner.plan import Plan
from .prefix_cache import PrefixCache

Logits = NDArray[np.float32]


class Sequence(abc.ABC):
    """A request as the engine sees it. A subclass says how its tokens are drawn, and where they go."""

    def __init__(self, ids: list[int], turn: int | None) -> None:
        """A next request may depart from this one at position `turn`. With None, the prefix cache is not used."""
        self.ids, self.turn = list(ids), turn  # the prompt, and then the tokens drawn so far
        self.cached_tokens: int | None = None  # of the prompt, once it has been scheduled
        self.counters = Counters()
        self.is_finished = False
        self.on_prompt_logits: Callable[[int, Logits], None] | None = None  # gets a position, and the rows from it on

    @property
    @abc.abstractmethod
    def room(self) -> int:
        """The most tokens that may still be drawn."""

    @abc.abstractmethod
    def draw(self, logits: Logits) -> int | None:
        """Choose the next token from its logits, and append it to `ids`. Return None if no more are wanted."""

    @abc.abstractmethod
    def fail(self, error: Exception) -> None:
        """End with an error from one of this sequence's steps."""

    def stop_if_cancelled(self) -> bool:
        """Finish the sequence if its caller has given up, and return whether it is finished."""
        return self.is_finished

    def on_start(self) -> None:  # noqa: B027 - these three are optional
        """The engine calls this when it turns to this sequence from another."""

    def on_device_busy(self) -> None:  # noqa: B027
        """The engine calls this after it has launched a step, when work on the host delays nothing."""

    def on_step_end(self, seconds: float) -> None:  # noqa: B027
        """The engine calls this after each step. If that finished the sequence, `counters` is complete."""


class CancelledError(Exception):
    """Ends a long batch whose sequence has been cancelled, and is finished."""


class Batch(NamedTuple):
    """One step's work: the tokens ids[start:end] of one sequence. The KV cache holds all those before them."""

    mode: Mode
    sequence: Sequence
    ids: Ids  # the sequence's, by position
    start: int
    end: int
    is_first: bool = True  # no earlier chunk of this prefill has run
    next_end: int | None = None  # of the chunk that follows, if the prefill goes on
    chunk: int = 0  # if the batch is a group of prefill chunks, their length; the last may be shorter
    snapshots: tuple[tuple[int, torch.Tensor], ...] = ()  # positions inside, each with a host buffer for the state
    cached_hidden: torch.Tensor | None = None  # if the prefix cache had every token: the last one's hidden state


class _Prefill(NamedTuple):
    """The positions that the running sequence has to prefill, and how."""

    start: int
    end: int
    chunk: int  # tokens
    checkpoints: list[int]  # positions that should get one
    group: int  # the most chunks in a batch

    def batch_end(self, start: int) -> int:
        """Return the end of the batch that starts here. The groups are as even as they can be, the larger first."""
        chunks, rest = divmod(self.end - start, self.chunk)
        chunks += rest > LONGEST_GRAPH  # a shorter one may be padded, which only a graph of its own can do
        groups = max(-(-chunks // self.group), 1)
        return min(start + max(-(-chunks // groups), 1) * self.chunk, self.end)


class Scheduler:
    """Serves sequences first come, first served. The KV cache holds one at a time, so each batch is of one sequence.

    A sequence may leave the queue and come back. If another has run meanwhile, it resumes from the prefix cache.
    """

    def __init__(self, plan: Plan, prefix_cache: PrefixCache) -> None:
        self._plan, self.prefix_cache = plan, prefix_cache
        self.queue: list[Sequence] = []  # other threads may append to it
        self._running: Sequence | None = None  # the one that the KV cache holds
        self._prefill: _Prefill | None = None  # its prefill, while that has chunks left

    def remove(self, sequence: Sequence) -> None:
        with contextlib.suppress(ValueError):
            self.queue.remove(sequence)

    def next_sequence(self) -> Sequence | None:
        """Return the oldest sequence. A cancelled one goes first, since ending it takes no batch."""
        queue = self.queue.copy()
        return next((sequence for sequence in queue if sequence.stop_if_cancelled()), queue[0] if queue else None)

    def schedule(self, sequence: Sequence) -> Batch:
        """Make the sequence's next batch, and make room for it in the KV cache."""
        cache, cached_hidden = self.prefix_cache, None
        if sequence is not self._running:
            cached_hidden = self._admit(sequence)
        if self._prefill is None:
            start = cache.length
            cache.make_way(start, min(start + min(sequence.room, self._plan.spec), self._plan.context))
            cache.ids[start] = sequence.ids[-1]
            return Batch(Mode.DECODE, sequence, cache.ids, start, start + 1)

        prefill, start = self._prefill, cache.length
        end = prefill.batch_end(start)
        inside = [position for position in prefill.checkpoints if start < position < end]
        return Batch(
            Mode.of_chunk(end - start),
            *(sequence, cache.ids, start, end),
            is_first=start == prefill.start,
            next_end=prefill.batch_end(end) if end < prefill.end else None,
            chunk=prefill.chunk if end - start > prefill.chunk else 0,
            snapshots=tuple(zip(inside, cache.reserve_states(len(inside)), strict=True)),
            cached_hidden=cached_hidden,
        )

    def _admit(self, sequence: Sequence) -> torch.Tensor | None:
        """Give the KV cache to a sequence, with its longest cached prefix. Returns the batch's `cached_hidden`."""
        ids, plan = np.array(sequence.ids, np.int32), self._plan
        start, hidden, checkpoints = self.prefix_cache.begin(ids, sequence.turn)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(start, len(ids) - 1)  # the last token's logits are always computed anew
        chunk = min(plan.prefill, DECODE_ROWS) if len(ids) - start <= plan.short_read else plan.prefill
        group = plan.group_size(sequence.on_prompt_logits is not None) if len(ids) - start > chunk > DECODE_ROWS else 1
        self._running, self._prefill = sequence, _Prefill(start, len(ids), chunk, checkpoints, group)
        return hidden

    def finish_chunk(self, batch: Batch, last_hidden: torch.Tensor | None) -> None:
        """Note that a prefill chunk has run, and keep its checkpoints."""
        assert self._prefill
        cache = self.prefix_cache
        cache.length = batch.end
        for position, state in batch.snapshots:
            cache.add_checkpoint(position, state, None)
        if batch.end in self._prefill.checkpoints:
            cache.checkpoint_all(None, at_turn=False)
        if batch.next_end is None:
            self._prefill = None
            if batch.sequence.turn is not None and batch.cached_hidden is None:
                cache.checkpoint_all(last_hidden)

    def abandon(self, poisoned: bool, cancelled: bool) -> None:
        """Forget the running sequence, whose batch did not end. If that `poisoned` it with NaN, its checkpoints go.

        A `cancelled` batch has written only later rows, so the earlier ones stay, unless there is recurrent state.
        """
        self._running = self._prefill = None
        if not cancelled or self._plan.needs.state_bytes:
            self.prefix_cache.abandon(poisoned)
