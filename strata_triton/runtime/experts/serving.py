"""Choose who serves the misses of each decode step, from what the steps before it have cost on this machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...kernels.slot_table import MOST_SAVED, WHOLE, Serving, Split
from .rates import Rates

_RECENT = 1 / 32  # the weight of a step in the running means
_DOUBT = 1 / 1000  # how far, in each step, a way that is not used returns to its first estimate, to be tried again
_BACKGROUND = 1 / 3  # of a layer's time, for which background copies get the bus; more delays the step's own traffic
_LEAST_SHARE = 0.1  # for either side, so that the CPU is still timed, and the cache still adapts
# Of an expert, that may be copied in the background during a layer. Few large experts give a layer about one miss,
# which the CPU takes, so these copies are all that the cache adapts by.
_LEAST_ALLOWANCE = 1 / 4


@dataclass
class _MissCost:
    """Running sums, whose quotient is the time that one miss adds to a step."""

    seconds: float
    misses: float

    @property
    def each(self) -> float:
        return self.seconds / self.misses

    def add(self, seconds: float, misses: float, weight: float) -> None:
        self.seconds += weight * (seconds - self.seconds)
        self.misses = max(self.misses + weight * (misses - self.misses), 1e-3)


class ServingChooser:
    """A step costs its time without a miss, plus some for each miss. If KERNELS meets a cold miss, HOST runs too."""

    def __init__(self, seconds: Mapping[Serving, float], layers: int, rates: Rates, share: float | str) -> None:
        """`seconds` has each way's time for a step of so many `layers` that misses nothing."""
        self._seconds, self._fixed_share = seconds, None if isinstance(share, str) else share
        self._fetch, self._computing = rates.fetch, _MissCost(rates.compute, 1)
        self._first = {False: rates.fetch, True: rates.fetch * (1 - self._share)}  # by whether the CPU has a share
        self._costs = {is_shared: _MissCost(each, 1) for is_shared, each in self._first.items()}
        self._misses = self._cold_odds = 0.0
        allowance = _BACKGROUND * min(seconds.values()) / layers / rates.fetch if rates.is_measured else 1
        self._allowance = round(WHOLE * min(max(allowance, _LEAST_ALLOWANCE), MOST_SAVED))

    @property
    def _share(self) -> float:
        """The share at which the bus and the CPU end together."""
        return min(max(self._fetch / (self._fetch + self._computing.each), _LEAST_SHARE), 1 - _LEAST_SHARE)

    def miss_seconds(self, way: Serving) -> float:
        """Return the time that one miss adds to a step."""
        return max(self._costs[way is Serving.SHARED].each, 0.0)

    def _expected(self, way: Serving) -> float:
        repeat = self._cold_odds * self._seconds.get(Serving.HOST, 0) if way is Serving.KERNELS else 0
        return self._seconds[way] + self._misses * self._costs[way is Serving.SHARED].each + repeat

    def choose(self, barred: Serving | None = None) -> Serving:
        return min((way for way in self._seconds if way is not barred), key=self._expected)

    @property
    def split(self) -> Split:
        """The CPU's part of the next step, if that is SHARED."""
        if self._fixed_share is not None:
            return Split(round(self._fixed_share * WHOLE), self._allowance)
        # A layer has only a few misses, and ends with its slower side, so a remainder would unbalance the next one.
        return Split(round(self._share * WHOLE), self._allowance, rounds=True)

    def note(self, way: Serving, seconds: float, misses: int, was_cold: bool) -> None:
        """Count a step. Its `seconds` leave out any repeat, and the host's waits for cold misses."""
        added = seconds - self._seconds[way]
        self._misses += _RECENT * (misses - self._misses)
        self._cold_odds += _RECENT * (was_cold - self._cold_odds)
        for is_shared, cost in self._costs.items():
            if is_shared == (way is Serving.SHARED):
                cost.add(added, misses, _RECENT)
            else:
                cost.add(self._first[is_shared] * cost.misses, cost.misses, _DOUBT)

    def note_cpu(self, seconds: float, experts: int) -> None:
        """Count the time that the CPU has taken for so many experts of a step."""
        if experts:
            self._computing.add(seconds, experts, _RECENT)
