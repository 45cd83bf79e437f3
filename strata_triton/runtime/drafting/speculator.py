"""One round of speculation: draft, verify, and keep the drafts that the sampler would have drawn anyway."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ...models.lookup import Ids
from ..step import Logits
from .drafters import Drafter, Offer
from .pacing import Pacer

Take = Callable[[Logits], int | None]  # draws the next token, or ends the reply
Verify = Callable[[int], Callable[[int], Logits]]  # runs a window of so many tokens, and gives each one's logits

_PROBING = 12  # steps without drafts between two guesses of a costly drafter


class Speculator:
    """Every token is drawn from the model's logits, in order, so drafts change neither its odds nor a seed's reply."""

    def __init__(self, drafters: Sequence[Drafter], longest: int, adaptive: bool) -> None:
        self.drafters, self._longest, self._idle = list(drafters), longest, 0
        self._pacer = Pacer(longest) if adaptive and drafters else None

    def run(self, ids: Ids, position: int, room: int, verify: Verify, take: Take) -> tuple[int, int]:
        """From ids[position], for at most `room` new tokens. Returns the drafts that were verified, and accepted."""
        most, pacer = min(self._longest, room, len(ids) - position) - 1, self._pacer
        offers = {own.kind: (own, d.is_free) for d in self.drafters if most and (own := d.offer(ids, position))}
        lengths = {kind: min(offer.most, most) for kind, (offer, _) in offers.items()}
        chosen, drafts = pacer.choose(lengths) if pacer else next(iter(lengths.items()), ("", 0))

        guesses = {}  # of the others. The next token judges them at no cost, so a drafter that is out can come back.
        for kind, (offer, is_free) in offers.items():
            if pacer and kind != chosen and (is_free or self._probes(pacer, kind)):
                self._write(offer, 1)
                guesses[kind] = int(ids[position + 1])
        if drafts:
            self._write(offers[chosen][0], drafts)

        began, logits = time.perf_counter(), verify(1 + drafts)
        seconds, drawn = time.perf_counter() - began, [take(logits(0))]
        while len(drawn) <= drafts and drawn[-1] == ids[position + len(drawn)]:
            drawn.append(take(logits(len(drawn))))
        if pacer:
            pacer.note_window(drafts, seconds)
        if pacer and drawn[-1] is not None:
            pacer.judge(chosen, drafts, len(drawn) - 1)
            for kind, guess in guesses.items():
                pacer.judge(kind, 1, guess == drawn[0])
        return drafts, len(drawn) - 1

    def _probes(self, pacer: Pacer, kind: str) -> bool:
        self._idle += 1
        return pacer.is_new(kind) or self._idle % _PROBING == 0

    def _write(self, offer: Offer, count: int) -> None:
        began = time.perf_counter()
        offer.write(count)
        if self._pacer:
            self._pacer.note_drafting(offer.kind, (time.perf_counter() - began) / count)
