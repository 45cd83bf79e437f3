"""Divide some bytes among layers, or among groups of them, in whole experts."""

from __future__ import annotations

import operator
from collections.abc import Sequence


def spread(limits: Sequence[int], sizes: Sequence[int], budget: int, weights: Sequence[int] = ()) -> tuple[int, ...]:
    """Count how many items of each size fit: the same fraction of each limit, and one more where rounding took most.

    Given `weights`, the fractions are in their proportion, until a limit is reached.
    """
    weights, budget = weights or [1] * len(limits), max(budget, 0)
    claims = list(map(operator.mul, limits, weights))
    whole = max(sum(map(operator.mul, claims, sizes)), 1)
    full = [limit if weight * budget >= whole else 0 for limit, weight in zip(limits, weights, strict=True)]
    if any(full):
        left = budget - sum(map(operator.mul, full, sizes))
        return tuple(map(operator.add, full, spread(list(map(operator.sub, limits, full)), sizes, left, weights)))

    counts = [claim * budget // whole for claim in claims]
    left = budget - sum(map(operator.mul, counts, sizes))
    for index in sorted(range(len(limits)), key=lambda index: -(claims[index] * budget % whole)):
        if sizes[index] <= left and counts[index] < limits[index]:
            counts[index], left = counts[index] + 1, left - sizes[index]
    return tuple(counts)
