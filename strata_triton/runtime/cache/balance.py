"""How a layer's misses are split between the bus and the CPU, from what an expert costs on each."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import numpy as np

from ...kernels.slot_table import MOST_SAVED, WHOLE, Integers, Split

_STEP_SECONDS = 120e-6  # that a layer of one token loses on an H100 to the host's step and the background's copies
_LAYER_SECONDS = 100e-6  # of an H100's, for one token; slower cards leave the background more
_LEAST_ALLOWANCE = 1 / 8
_TRIALS = 5


def seconds_each(work: Callable[[Integers], object], experts: int, count: int, settling: float = 0.0) -> float:
    """Of `work` on so many of a layer's experts. The first round is not timed: it brings in what the disk holds."""
    groups = [np.sort((trial * count + np.arange(count)) % experts) for trial in range(_TRIALS)]
    times, start = [], time.perf_counter() + settling
    while time.perf_counter() < start:
        work(groups[0])
    for group in groups * 2:
        began = time.perf_counter()
        work(group)
        times.append(time.perf_counter() - began)
    return statistics.median(times[_TRIALS:]) / count


def expected_misses(used: int, tokens: int, cached: float) -> float:
    """In a layer, if that share of the experts has slots. It is fitted to the hit rates in docs/placement.md."""
    return used * tokens**0.8 * 0.3 * (1 - cached) ** 2


def may_gain(fetch: float, misses: float, tokens: int) -> bool:
    """With a CPU that took no time."""
    return misses * fetch > _STEP_SECONDS * (1 + tokens) / 2


def best_share(fetch: float, compute: float, misses: float, tokens: int, is_cut: bool) -> float:
    """The one at which both end together, or 0 if that does not repay the step. The layer's graph may be cut anyway."""
    share = fetch / (fetch + compute)
    return share if is_cut or may_gain(fetch * share, misses, tokens) else 0.0


def split_for(share: float, fetch: float, tokens: int) -> Split:
    """The background gets the bus for as long as a layer takes."""
    allowance = _LAYER_SECONDS * (3 + tokens) / 4 / fetch
    return Split(round(share * WHOLE), round(WHOLE * min(max(allowance, _LEAST_ALLOWANCE), MOST_SAVED)))
