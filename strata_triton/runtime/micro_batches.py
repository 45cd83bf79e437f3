"""Split a chunk or a step into two micro-batches, so that the main card works on one while the peers have the other."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from ..kernels.hybrids import DELTA_CHUNK
from ..kernels.matrices import DECODE_ROWS, LONGEST_GRAPH
from ..models.batch import ForwardBatch
from ..models.inputs import split_inputs

SHORTEST = LONGEST_GRAPH + 1  # tokens; below that, graphs gain more than a split would
_SPARE = 0.5  # of the time to launch one micro-batch, which the host must have left over
_SPLIT_COST = 1.6  # of two micro-batches over the whole chunk, to a peer on an H100: it reads its experts twice
_FIRST_TRIALS, _RETRY_STEPS, _RECENT = 4, 32, 0.25  # of a decode step's two ways; the last is a time's weight

Activity = Literal["launching", "waiting", "copying experts"]


def split_point(tokens: int, snapshots: Sequence[int]) -> int | None:
    """Find the split nearest the middle that keeps the delta rule's own chunks, which start anew at each snapshot."""
    points: list[int] = []
    for first, end in itertools.pairwise([0, *snapshots, tokens]):
        points += range(first + DELTA_CHUNK, end - DECODE_ROWS, DELTA_CHUNK)
    return min(points, key=lambda at: abs(2 * at - tokens), default=None)


def cut(batch: ForwardBatch, points: Sequence[int]) -> list[ForwardBatch]:
    """Cut a batch after so many tokens. A snapshot at a cut goes to the part before it."""
    parts, edges = [], itertools.pairwise([0, *points, batch.inputs.tokens])
    for inputs, (first, end) in zip(split_inputs(batch.inputs, points), edges, strict=True):
        inside = [shot._replace(tokens=shot.tokens - first) for shot in batch.snapshots if first < shot.tokens <= end]
        parts.append(replace(batch, inputs=inputs, first=batch.first + first, end=batch.first + end, snapshots=inside))
    return parts


def split(batch: ForwardBatch) -> list[ForwardBatch]:
    """Return two micro-batches that give the batch's bits, or none if it has no such split."""
    tokens = batch.inputs.tokens
    if (at := split_point(tokens, [snapshot.tokens for snapshot in batch.snapshots])) is None:
        return []
    return cut(replace(batch, chunk=tokens), [at])


def split_step(batch: ForwardBatch) -> list[ForwardBatch]:
    """Halve a decode step in which each row is a sequence of its own."""
    halves = split_inputs(batch.inputs, [batch.inputs.tokens // 2])
    return [replace(batch, inputs=inputs, micro_batch=number) for number, inputs in enumerate(halves)]


class StepSplitter:
    """It times both ways, since a split step reads the dense weights twice, and a peer may not be quicker for it."""

    def __init__(self) -> None:
        self._steps, self._seconds = 0, {False: 0.0, True: 0.0}

    def splits(self) -> bool:
        if self._steps < 2 * _FIRST_TRIALS:
            return self._steps % 2 == 1
        return (self._seconds[True] < self._seconds[False]) != (self._steps % _RETRY_STEPS == 0)

    def note(self, was_split: bool, seconds: float) -> None:
        self._steps += 1
        known = self._seconds[was_split] or seconds
        self._seconds[was_split] = known + _RECENT * (min(seconds, 2 * known) - known)  # one stall must not decide


class ChunkSplitter:
    """A split doubles the launches. So this times the host, and splits only chunks in which that costs no time.

    It costs none if the host would wait as long anyway, or if a whole chunk would keep it waiting as long for a peer.
    """

    def __init__(self, is_on: bool) -> None:
        self._is_on, self.shortest = is_on, SHORTEST  # the shortest chunk that is split
        self.seconds = defaultdict[Activity, float](float)  # of the host's time in the last chunk
        self.peer_seconds = defaultdict[object, float](float)  # of each peer's work in it
        self._activity: Activity = "launching"
        self._since = 0.0

    def _turn_to(self, activity: Activity) -> Activity:
        previous, now = self._activity, time.perf_counter()
        self.seconds[previous] += now - self._since
        self._activity, self._since = activity, now
        return previous

    @contextlib.contextmanager
    def counted_as(self, activity: Activity) -> Iterator[None]:
        """Count the block's time as this activity, and not as launching."""
        previous = self._turn_to(activity)
        yield
        self._turn_to(previous)

    @contextlib.contextmanager
    def running(self, batch: ForwardBatch) -> Iterator[list[ForwardBatch]]:
        """Time a chunk. Yields its micro-batches, or none if it is best left whole."""
        tokens = batch.end - batch.first
        micro_batches = split(batch) if self._is_on and tokens >= self.shortest else []
        self._turn_to("launching")
        self.seconds.clear()
        self.peer_seconds.clear()
        yield micro_batches
        self._turn_to("launching")
        if tokens >= SHORTEST:
            self._learn(tokens, bool(micro_batches))

    def _learn(self, tokens: int, was_split: bool) -> None:
        one_launch = self.seconds["launching"] / (2 if was_split else 1)
        left_after_split = self.seconds["waiting"] - (0 if was_split else one_launch)
        for_a_peer = max(self.peer_seconds.values(), default=0) / (_SPLIT_COST if was_split else 1)
        if left_after_split > _SPARE * one_launch or for_a_peer > one_launch:
            self.shortest = min(self.shortest, tokens)
        elif was_split:
            self.shortest = 2 * tokens
