"""Choose the draft length that promises the most tokens per second, from recent acceptance and measured cost."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from .drafters import Proposal

_MEMORY = 0.96  # the weight that earlier drafts keep in the acceptance rate, for each new one
_DOUBTS = 2.0  # rejections that each kind of draft starts with, and the weight of a kind's rate in a grade's
_WARM_UP, _STEADY = 4, 4  # steps
_MARGIN = 0.02  # tokens; drafts must promise this much more than a plain step
_NEAR = 0.85  # the second best is explored if it is this close
_LEAST_WEIGHT = 0.15  # of a new sample in an average
_MISS_WEIGHT = 1 / 64  # of a step in the cost of a row's misses, which varies widely


class _Average:
    """The mean of all samples at first, and later of the recent ones. One pause of the machine barely moves it."""

    def __init__(self, guess: float = 0.0) -> None:
        self.value, self._samples = guess, int(guess > 0)

    def add(self, sample: float) -> None:
        self._samples += 1
        bounded = min(sample, 2 * self.value) if self._samples > 1 else sample
        self.value += (bounded - self.value) * max(1 / self._samples, _LEAST_WEIGHT)


class Acceptance:
    """How often one sequence's drafts of each kind and grade have lately been right."""

    def __init__(self) -> None:
        self._judged: dict[str, tuple[float, float]] = {}  # the right ones, and all

    def copy(self) -> Acceptance:
        other = Acceptance()
        other._judged.update(self._judged)
        return other

    def rate(self, kind: str) -> float:
        hits, judged = self._judged.get(kind, (0.0, _DOUBTS))
        return hits / judged

    def expected(self, proposal: Proposal, most: int) -> list[float]:
        """Return how many drafts are likely to be accepted if one is verified, if two are, and so on."""
        chance = rate = self.rate(proposal.kind)
        reached, total, totals = 1.0, 0.0, []
        for place in range(min(most, len(proposal.drafts))):
            if proposal.grades:
                hits, judged = self._judged.get(proposal.grades[place], (0.0, 0.0))
                chance = (hits + _DOUBTS * rate) / (judged + _DOUBTS)
            reached *= chance
            total += reached
            totals.append(total)
        return totals

    def is_new(self, kind: str) -> bool:
        return self._judged.get(kind, (0.0, _DOUBTS))[1] < 4 * _DOUBTS

    def note(self, proposal: Proposal, tokens: Sequence[int | None]) -> None:
        """Judge drafts by the tokens drawn, whether they were verified or not. Those after a wrong one tell nothing."""
        for place, (draft, token) in enumerate(zip(proposal.drafts, tokens, strict=False)):
            self._count(proposal.kind, draft == token, _DOUBTS)
            if proposal.grades:
                self._count(proposal.grades[place], draft == token, 0.0)
            if draft != token:
                break

    def _count(self, name: str, is_right: bool, doubts: float) -> None:
        hits, judged = self._judged.get(name, (0.0, doubts))
        self._judged[name] = hits * _MEMORY + is_right, judged * _MEMORY + 1


class DraftLengthPolicy:
    """A step's time is a pace, which follows the context, times a factor by its rows, plus each row's misses."""

    def __init__(self, most_rows: int, growth: float) -> None:
        """Each further row is taken to add `growth` of a step's time, until that is measured."""
        self._factors = {rows: _Average(1 + growth * (rows - 1)) for rows in range(1, most_rows + 1)}
        self._pace, self._link = _Average(), _Average()  # seconds, for a step of one row and for a run of the head
        self._miss_seconds = 0.0  # for each row; a rejected draft has fetched its experts too
        self._recent, self._steps = deque[int](maxlen=_STEADY), 0
        self._seconds: dict[int, float] = {}  # by a step's rows, once the first steps have been timed

    def choose(
        self, offers: Sequence[Sequence[float]], rows: int, tokens: float, spent: float, explores: bool
    ) -> tuple[int, int]:
        """Choose an offer and a number of its drafts, given what `Acceptance.expected` says of each.

        Without them, the step has so many `rows`, is expected to give so many `tokens`, and has `spent` seconds on its
        drafts. If it `explores`, it may take the second best, whose time is then measured again.
        """
        if not (seconds := self._seconds):
            return 0, 0
        rates = [((tokens + _MARGIN) / (spent + seconds[rows]), 0, 0)]
        for offer, totals in enumerate(offers):
            for drafts, expected in enumerate(totals, 1):
                if expected > _MARGIN:  # or noise in the times could make a case for hopeless drafts
                    rates.append(((tokens + expected) / (spent + seconds[rows + drafts]), offer, drafts))
        rates.sort()
        is_near = len(rates) > 1 and rates[-2][0] > _NEAR * rates[-1][0]
        return rates[-2 if explores and is_near else -1][1:]

    def chain_length(self, chances: Sequence[float], rows: int, most: int) -> int:
        """Choose how often the head runs for some of a step's sequences, whose drafts are right with these chances."""
        if not (seconds := self._seconds):
            return 0
        rates, tokens = [(rows + _MARGIN) / seconds[rows]], float(rows)
        for length in range(1, most + 1):
            tokens += sum(chance**length for chance in chances)
            rates.append(tokens / (seconds[rows + length * len(chances)] + length * self._link.value))
        return rates.index(max(rates))

    def note_link(self, seconds: float) -> None:
        self._link.add(seconds)

    def note_step(self, rows: int, seconds: float, miss_seconds: float = 0.0) -> None:
        """Learn from a step's time, of which its misses took some. Only a change of length shows how two compare."""
        factor, self._steps, seconds = self._factors[rows], self._steps + 1, seconds - miss_seconds
        self._miss_seconds += (miss_seconds / rows - self._miss_seconds) * max(1 / self._steps, _MISS_WEIGHT)
        if self._steps <= _WARM_UP:  # the first may have waited for a compiler
            self._pace = _Average(min(self._pace.value or seconds, seconds / factor.value))
        elif self._recent.count(rows) == _STEADY:
            self._pace.add(seconds / factor.value)
        else:
            factor.add(seconds / self._pace.value)
        self._recent.append(rows)
        if self._steps >= _WARM_UP:
            pace, missed = self._pace.value, self._miss_seconds
            self._seconds = {rows: pace * factor.value + rows * missed for rows, factor in self._factors.items()}
