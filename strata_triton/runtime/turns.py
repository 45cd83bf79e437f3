"""Whether sequences decode together or in turns. Together they share the dense weights, but also the expert cache.

Where the bus or the disk is the limit, their experts may drive each other out, and a batch loses. So both are timed.
"""

from __future__ import annotations

_PERIOD_STEPS = 32  # that go the same way; so long a turn lets the cache follow one sequence
_SETTLING_STEPS = 4  # at a period's start, which are not timed
_WEIGHT = 0.5  # of a period in its way's rate
_NEAR, _RETRY_IF_NEAR, _RETRY = 0.8, 8, 32  # the slower way is timed again after so many periods


class Turns:
    """It keeps the tokens per second for each number of sequences in a step. Taking turns counts as one."""

    def __init__(self) -> None:
        self._rates: dict[int, float] = {}
        self._sequences = self._width = 0  # of the current period
        self._steps = self._tokens = self._periods = 0
        self._seconds = 0.0

    def width(self, sequences: int) -> int:
        """Return how many of so many sequences should be in the next step: all, or one."""
        is_a_turn = self._width == 1 < self._sequences  # it lasts whoever comes or goes, or the others would get none
        if self._steps == _PERIOD_STEPS or (sequences != self._sequences and not is_a_turn):
            self._sequences, self._width = sequences, self._choose(sequences)
            self._steps, self._tokens, self._seconds = 0, 0, 0.0
        return self._width

    def _choose(self, sequences: int) -> int:
        if unknown := [width for width in (sequences, 1) if width not in self._rates]:
            return unknown[0]
        slower, faster = sorted((1, sequences), key=self._rates.__getitem__)
        is_near = self._rates[slower] > _NEAR * self._rates[faster]
        return faster if self._periods % (_RETRY_IF_NEAR if is_near else _RETRY) else slower

    def note(self, tokens: int, seconds: float) -> bool:
        """Count a step, and return whether it has ended a period."""
        self._steps += 1
        if self._steps > _SETTLING_STEPS:
            self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
        if self._steps < _PERIOD_STEPS:
            return False
        rate = self._tokens / self._seconds
        self._rates[self._width] = _WEIGHT * rate + (1 - _WEIGHT) * self._rates.get(self._width, rate)
        self._periods += 1
        return True
