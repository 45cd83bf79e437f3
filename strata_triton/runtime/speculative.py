"""Speculative decoding: which drafter proposes tokens for each sequence of the next step, and how many."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..kernels.matrices import STEP_ROWS
from .draft_length import Acceptance, DraftLengthPolicy
from .drafters import Drafter, Proposal
from .scheduler import DecodeBatch

_PROBE_INTERVAL = 12  # steps between two guesses of a costly drafter that is not in use


class _Choice(NamedTuple):
    """What was proposed for one sequence."""

    acceptance: Acceptance
    kind: str
    drafts: int
    guesses: dict[str, int]  # of the other kinds, for the next token


class Speculator:
    """For each decode step, the engine calls `propose` before it and `update` after it."""

    def __init__(self, drafters: Sequence[Drafter], longest: int, sizes: Sequence[int], adaptive: bool) -> None:
        """A step has one of the `sizes`, and a sequence at most `longest` of its rows.

        Unless `adaptive`, the first drafter gives all that it can.
        """
        self.drafters, self._longest, self._sizes = list(drafters), longest, sizes
        self._rows, self._steps = max(rows for rows in sizes if rows <= STEP_ROWS), 0
        self._policy = DraftLengthPolicy(self._rows) if adaptive and drafters else None
        self._latest = Acceptance()  # a new sequence starts from that of the last one
        self._choices: dict[int, _Choice] = {}  # by the sequence's place in the batch

    def propose(self, batch: DecodeBatch) -> Iterator[tuple[Proposal, int]]:
        """Yield proposals for the caller to write, each with a count, and lengthen the batch's runs by their drafts.

        The time that the caller takes over a proposal counts as its cost.
        """
        policy, count, self._choices, self._steps = self._policy, len(batch.runs), {}, self._steps + 1
        rows, tokens = count, float(count)  # that the step has so far, and is expected to give
        for turn in range(count if self.drafters and count < self._rows else 0):
            index = (self._steps // _PROBE_INTERVAL + turn) % count  # each gets the first pick in its turn
            sequence, run = batch.sequences[index], batch.runs[index]
            if (most := min(self._longest, sequence.room, len(run.ids) - run.start, self._rows - rows + 1) - 1) <= 0:
                continue
            acceptance = sequence.acceptance = sequence.acceptance or self._latest.copy()
            proposals = {offer.kind: offer for drafter in self.drafters if (offer := drafter.propose(run))}
            lengths = {kind: min(proposal.most, most) for kind, proposal in proposals.items()}
            kind, drafts = (
                policy.choose(lengths, acceptance, rows, tokens) if policy else next(iter(lengths.items()), ("", 0))
            )
            self._choices[index] = choice = _Choice(acceptance, kind, drafts, {})

            # The other drafters guess one token, which the step judges at no cost. So one that is out can come back.
            is_due = turn == 0 and self._steps % _PROBE_INTERVAL == 0
            others = [proposal for proposal in proposals.values() if policy and proposal.kind != kind]
            writes = [(other, 1) for other in others if other.is_free or is_due or acceptance.is_new(other.kind)]
            for proposal, length in writes + ([(proposals[kind], drafts)] if drafts else []):
                began = time.perf_counter()
                yield proposal, length
                if policy:
                    policy.note_drafting(proposal.kind, (time.perf_counter() - began) / length)
                if proposal.kind != kind:
                    choice.guesses[proposal.kind] = int(run.ids[run.end])
            if drafts:
                batch.runs[index] = run._replace(end=run.end + drafts)
                rows, tokens = rows + drafts, tokens + acceptance.expected(kind, drafts)
        while rows not in self._sizes:
            index, choice = max(self._choices.items(), key=lambda item: item[1].drafts)
            self._choices[index], rows = choice._replace(drafts=choice.drafts - 1), rows - 1
            batch.runs[index] = batch.runs[index]._replace(end=batch.runs[index].end - 1)

    def update(self, batch: DecodeBatch, drawn: Sequence[Sequence[int | None]], seconds: float) -> None:
        """Learn from the tokens that each sequence has drawn, and from the step's time. None has ended a reply."""
        if self._policy is None:
            return
        if (rows := sum(run.end - run.start for run in batch.runs)) <= self._rows:
            self._policy.note_step(rows, seconds)
        for index, (acceptance, kind, drafts, guesses) in self._choices.items():
            if (tokens := drawn[index]) and tokens[-1] is not None:
                acceptance.note(kind, drafts, len(tokens) - 1)
                for other, guess in guesses.items():
                    acceptance.note(other, 1, guess == tokens[0])
                self._latest = acceptance
