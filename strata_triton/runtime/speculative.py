"""Speculative decoding: which drafter proposes tokens for the next verify batch, and how many."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from ..models.layers.base import Ids
from .draft_length import DraftLengthPolicy
from .drafters import Drafter, Proposal

_PROBE_INTERVAL = 12  # steps between two guesses of a costly drafter that is not in use


class Speculator:
    """For each decode step, the engine calls `propose` before it and `update` after it."""

    def __init__(self, drafters: Sequence[Drafter], longest: int, adaptive: bool) -> None:
        """A verify batch has at most `longest` tokens. Unless `adaptive`, the first drafter gives all that it can."""
        self.drafters, self._longest, self._idle_steps = list(drafters), longest, 0
        self._policy = DraftLengthPolicy(longest) if adaptive and drafters else None
        self._chosen, self.drafts, self._guesses = "", 0, dict[str, int]()  # of the last `propose`

    def propose(self, ids: Ids, position: int, room: int) -> Iterator[tuple[Proposal, int]]:
        """Yield proposals for the caller to write, each with a count. Then `drafts` tokens follow ids[position].

        The step may give at most `room` tokens. The time that the caller takes over a proposal counts as its cost.
        """
        most, policy = min(self._longest, room, len(ids) - position) - 1, self._policy
        offered = [drafter.propose(ids, position) for drafter in self.drafters] if most else []
        proposals = {proposal.kind: proposal for proposal in offered if proposal}
        lengths = {kind: min(proposal.most, most) for kind, proposal in proposals.items()}
        self._chosen, self.drafts = policy.choose(lengths) if policy else next(iter(lengths.items()), ("", 0))

        # The other drafters guess one token, which the step judges at no cost. So one that is out can come back.
        writes, self._guesses = [], {}
        for kind, proposal in proposals.items():
            if policy and kind != self._chosen and (proposal.is_free or self._is_probe_due(policy, kind)):
                writes.append((proposal, 1))
        if self.drafts:
            writes.append((proposals[self._chosen], self.drafts))
        for proposal, count in writes:
            began = time.perf_counter()
            yield proposal, count
            if policy:
                policy.note_drafting(proposal.kind, (time.perf_counter() - began) / count)
            if proposal.kind != self._chosen:
                self._guesses[proposal.kind] = int(ids[position + 1])

    def _is_probe_due(self, policy: DraftLengthPolicy, kind: str) -> bool:
        self._idle_steps += 1
        return policy.is_new(kind) or self._idle_steps % _PROBE_INTERVAL == 0

    def update(self, drawn: Sequence[int | None], seconds: float) -> None:
        """Learn from the tokens that the verify batch gave, and from its time. A last token of None ended the reply."""
        if self._policy is None:
            return
        self._policy.note_step(self.drafts, seconds)
        if drawn[-1] is not None:
            self._policy.note_acceptance(self._chosen, self.drafts, len(drawn) - 1)
            for kind, guess in self._guesses.items():
                self._policy.note_acceptance(kind, 1, guess == drawn[0])
