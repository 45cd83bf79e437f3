"""Speculative decoding: which drafter proposes tokens for each sequence of the next step, and how many."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Generator, Iterator
from collections.abc import Sequence as Listed
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .. import device as devices
from ..kernels.matrices import STEP_ROWS
from ..models.inputs import Tokens
from .draft_chain import HEAD, DraftChain
from .draft_length import Acceptance, DraftLengthPolicy
from .drafters import Drafter, Proposal
from .planner.plan import Plan
from .scheduler import DecodeBatch
from .sequence import Sequence

_PERIOD = 24  # steps between two guesses of a head that is not in use, and between two trials of another length
_GROWTH_ON_A_GPU, _GROWTH_ON_THE_CPU = 0.12, 0.25  # the part of a step's time that a further row is first taken to add


@dataclass
class Round:
    """What was proposed for one step."""

    proposals: dict[int, list[Proposal]] = field(default_factory=dict)  # by a sequence's place in the batch
    links: int = 0  # runs of the head
    seconds: float = 0.0  # that the step has waited for them


class _ChainPlan(NamedTuple):
    """For whom the head will run before a step of these sequences, and how often."""

    sequences: list[Sequence]
    places: list[int]
    length: int


class Speculator:
    """For each decode step, the engine calls `propose` before it, `prepare` while it runs, and `update` after it."""

    def __init__(self, drafters: Listed[Drafter], chain: DraftChain | None, plan: Plan, adaptive: bool) -> None:
        """Unless `adaptive`, the head or else the first drafter gives all that it can."""
        self.drafters, self.chain, self._longest, self._sizes = list(drafters), chain, plan.spec, plan.step_sizes
        self._rows, self._steps, self._next_probe = max(rows for rows in self._sizes if rows <= STEP_ROWS), 0, 0
        growth = _GROWTH_ON_A_GPU if plan.machine.on_gpu else _GROWTH_ON_THE_CPU
        self._policy = DraftLengthPolicy(self._rows, growth) if adaptive and (drafters or chain) else None
        self._latest = Acceptance()  # a new sequence starts from that of the last one
        self._chain_plan: _ChainPlan | None = None
        self.round = Round()

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        if sequence.acceptance is None:
            sequence.acceptance = self._latest.copy()
        return sequence.acceptance

    def _order(self, count: int, step: int) -> list[int]:
        """Return the places of a batch's sequences. Each gets the first pick in its turn."""
        first = step // _PERIOD % count
        return [*range(first, count), *range(first)]

    def propose(self, batch: DecodeBatch) -> Iterator[devices.Work]:
        """Lengthen the batch's runs by drafts. It yields the head's runs to the caller, which keeps the stack low."""
        self.round, self._steps = Round(), self._steps + 1
        plan, self._chain_plan, most = self._chain_plan, None, {}
        if len(batch.runs) < self._rows and (self.drafters or self.chain):
            for place in self._order(len(batch.runs), self._steps):
                run, room = batch.runs[place], batch.sequences[place].room
                if (drafts := min(self._longest, room, len(run.ids) - run.start) - 1) > 0:
                    most[place] = drafts
                    self.round.proposals[place] = [offer for one in self.drafters if (offer := one.propose(run))]
        if self.chain:
            try:
                if most:
                    yield from self._run_chain(self.chain, batch, plan, most)
            finally:
                self.chain.forget_start()
        if any(self.round.proposals.values()):
            self._choose(batch, most)

    def _plan_chain(self, chain: DraftChain, sequences: list[Sequence], step: int) -> _ChainPlan:
        count = len(sequences)
        places = [place for place in self._order(count, step) if sequences[place].room > 1][: self._rows - count]
        if not places:
            return _ChainPlan(sequences, [], 0)
        places = places[: chain.widths[bisect.bisect(chain.widths, len(places)) - 1]]
        most = min(self._longest - 1, (self._rows - count) // len(places))
        if self._policy is None:
            return _ChainPlan(sequences, places, most)
        records = [self._acceptance(sequences[place]) for place in places]
        length = self._policy.chain_length([record.rate(HEAD) for record in records], count, most)
        if length and step % _PERIOD == 0:  # so that a longer step can be tried
            length = min(length + 1, most)
        # A head that is out still guesses a token now and then, which the step judges at no cost. So it can come back.
        is_due = step >= self._next_probe or records[0].is_new(HEAD)
        return _ChainPlan(sequences, places, length or int(is_due))

    def _run_chain(
        self, chain: DraftChain, batch: DecodeBatch, plan: _ChainPlan | None, most: dict[int, int]
    ) -> Generator[devices.Work, None, None]:
        if plan is None or plan.sequences != batch.sequences:
            plan = self._plan_chain(chain, batch.sequences, self._steps)
        length = min(plan.length, *(most.get(place, 0) for place in plan.places)) if plan.length else 0
        if not length:
            return
        # A single link may be running already, and keeps the head's acceptance known.
        if length > 1 and all(self._has_better(batch.sequences[place], place, length) for place in plan.places):
            return
        began, self._next_probe = time.perf_counter(), self._steps + _PERIOD
        sequences, runs = (
            [batch.sequences[place] for place in plan.places],
            [batch.runs[place] for place in plan.places],
        )
        proposals = yield from chain.draft(sequences, runs, length)
        for place, proposal in zip(plan.places, proposals, strict=True):
            self.round.proposals[place].insert(0, proposal)
        self.round.links, self.round.seconds = length, time.perf_counter() - began

    def _has_better(self, sequence: Sequence, place: int, length: int) -> bool:
        """Return whether another drafter has as many drafts as the head would make, and more likely ones."""
        record = self._acceptance(sequence)
        return any(
            len(offer.drafts) >= length and record.rate(offer.kind) > max(record.rate(HEAD), 0.5)
            for offer in self.round.proposals[place]
        )

    def _choose(self, batch: DecodeBatch, most: dict[int, int]) -> None:
        """Write the drafts that are worth a row into the runs."""
        runs, explores = batch.runs, self._steps % _PERIOD == 0
        rows, tokens = len(runs), float(len(runs))  # that the step has so far, and is expected to give
        for place, proposals in self.round.proposals.items():
            if not proposals or rows == self._rows:
                continue
            record, limit = self._acceptance(batch.sequences[place]), min(most[place], self._rows - rows)
            offers = [record.expected(proposal, limit) for proposal in proposals]
            best, drafts = 0, len(offers[0])
            if self._policy:
                best, drafts = self._policy.choose(offers, rows, tokens, self.round.seconds, explores)
            if drafts:
                ids, start, end, addresses = runs[place]
                ids[end : end + drafts] = proposals[best].drafts[:drafts]
                runs[place] = Tokens(ids, start, end + drafts, addresses)
                rows, tokens = rows + drafts, tokens + offers[best][drafts - 1]
        while rows not in self._sizes:
            place = max(most, key=lambda place: runs[place].end - runs[place].start)
            runs[place], rows = runs[place]._replace(end=runs[place].end - 1), rows - 1

    def prepare(self, batch: DecodeBatch, drawn: torch.Tensor, is_busy: bool) -> None:
        """Get the next step's drafts ready, as if it had the same sequences. This one's tokens will be in `drawn`.

        Unless the device `is_busy` meanwhile, work that may prove useless is left until it is needed.
        """
        if len(batch.runs) >= self._rows:
            return
        if self.chain and all(sequence.sampler for sequence in batch.sequences):
            self._chain_plan = plan = self._plan_chain(self.chain, batch.sequences, self._steps + 1)
            if plan.length:
                sequences = [batch.sequences[place] for place in plan.places]
                self.chain.follow(sequences)
                edges = list(itertools.accumulate((run.end - run.start for run in batch.runs), initial=0))
                runs, rows = [batch.runs[place] for place in plan.places], [edges[place] for place in plan.places]
                self.chain.start(sequences, runs, rows, drawn)
        for drafter in self.drafters if is_busy else ():
            for run in batch.runs:
                drafter.prepare(run)

    def update(
        self, batch: DecodeBatch, proposed: Round, drawn: list[list[int | None]], seconds: float, miss_seconds: float
    ) -> None:
        """Learn from the tokens that each sequence has drawn, and from the step's time. None has ended a reply."""
        if self._policy is None:
            return
        if (rows := sum(run.end - run.start for run in batch.runs)) <= self._rows:
            self._policy.note_step(rows, seconds - proposed.seconds, miss_seconds)
        if proposed.links:
            self._policy.note_link(proposed.seconds / proposed.links)
        for place, proposals in proposed.proposals.items():
            if (tokens := drawn[place]) and tokens[-1] is not None:
                self._latest = self._acceptance(batch.sequences[place])
                for proposal in proposals:
                    self._latest.note(proposal, tokens)
                    if proposal.kind == HEAD and proposal.drafts[:1] == tokens[:1]:
                        self._next_probe = 0  # one right guess earns the next at once
