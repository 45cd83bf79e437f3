"""Choose the draft length that promises the most tokens per second, from recent acceptance and measured cost."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping

_MEMORY = 0.96  # the weight that earlier drafts keep in the acceptance rate, for each new one
_DOUBTS = 2.0  # rejections that each kind of draft starts with
_GROWTH = 0.25  # each further row is taken to add this part of a step's cost, until that is measured
_WARM_UP, _STEADY, _EXPLORING = 4, 4, 24  # steps
_MARGIN = 0.02  # tokens; drafts must promise this much more than a plain step
_NEAR = 0.85  # the second best is explored if it is this close
_LEAST_WEIGHT = 0.15  # of a new sample in an average


class _Average:
    """The mean of all samples at first, and later of the recent ones. One pause of the machine barely moves it."""

    def __init__(self, guess: float = 0.0) -> None:
        self.value, self._samples = guess, int(guess > 0)

    def add(self, sample: float) -> None:
        self._samples += 1
        bounded = min(sample, 2 * self.value) if self._samples > 1 else sample
        self.value += (bounded - self.value) * max(1 / self._samples, _LEAST_WEIGHT)


class Acceptance:
    """How often one sequence's drafts of each kind have lately been accepted."""

    def __init__(self) -> None:
        self._judged = defaultdict[str, tuple[float, float]](lambda: (0.0, _DOUBTS))  # the accepted, and all

    def copy(self) -> Acceptance:
        other = Acceptance()
        other._judged.update(self._judged)
        return other

    def expected(self, kind: str, drafts: int) -> float:
        """Return how many of so many drafts are likely to be accepted."""
        accepted, judged = self._judged[kind]
        return sum((accepted / judged) ** place for place in range(1, drafts + 1))

    def is_new(self, kind: str) -> bool:
        return self._judged[kind][1] < 4 * _DOUBTS

    def note(self, kind: str, drafts: int, accepted: int) -> None:
        """Count drafts up to the first rejection, since those after it tell nothing."""
        for place in range(min(accepted + 1, drafts)):
            hits, judged = self._judged[kind]
            self._judged[kind] = hits * _MEMORY + (place < accepted), judged * _MEMORY + 1


class DraftLengthPolicy:
    """It models a step's time as a pace, which follows the expert cache and the context, times a factor by its rows."""

    def __init__(self, most_rows: int) -> None:
        self._factors = {rows: _Average(1 + _GROWTH * (rows - 1)) for rows in range(1, most_rows + 1)}
        self._drafting = defaultdict[str, _Average](_Average)  # seconds for one draft
        self._pace, self._recent, self._steps = _Average(), deque[int](maxlen=_STEADY), 0

    def choose(
        self, lengths: Mapping[str, int], acceptance: Acceptance, rows: int = 1, tokens: float = 1
    ) -> tuple[str, int]:
        """Choose a kind and a number of drafts, given the most of each kind. Now and then it tries the second best.

        Without them, the step has so many `rows`, and is expected to give so many `tokens`.
        """
        if self._steps < _WARM_UP:
            return "", 0
        pace = self._pace.value
        rates = {("", 0): (tokens + _MARGIN) / (pace * self._factors[rows].value)}
        for kind, most in lengths.items():
            for drafts in range(1, most + 1):
                seconds = pace * self._factors[rows + drafts].value + drafts * self._drafting[kind].value
                rates[kind, drafts] = (tokens + acceptance.expected(kind, drafts)) / seconds
        best, *others = sorted(rates, key=rates.__getitem__, reverse=True)
        if others and self._steps % _EXPLORING == 0 and rates[others[0]] > _NEAR * rates[best]:
            return others[0]
        return best

    def note_drafting(self, kind: str, seconds: float) -> None:
        self._drafting[kind].add(seconds)

    def note_step(self, rows: int, seconds: float) -> None:
        """Learn from a step's time. Only a change of length shows how two lengths compare."""
        factor, self._steps = self._factors[rows], self._steps + 1
        if self._steps <= _WARM_UP:  # the first may have waited for a compiler
            self._pace = _Average(min(self._pace.value or seconds, seconds / factor.value))
        elif self._recent.count(rows) == _STEADY:
            self._pace.add(seconds / factor.value)
        else:
            factor.add(seconds / self._pace.value)
        self._recent.append(rows)
