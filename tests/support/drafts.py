"""Drafts that are right as often as a test wants."""

import numpy as np

from strata_triton.runtime.drafting.drafters import Offer


class Oracle:
    """Drafts from a known sequence, and spoils each with a chance."""

    is_free = True

    def __init__(self, sequence, wrong=0.0):
        self._sequence, self._wrong, self._rng = sequence, wrong, np.random.default_rng(0)

    def offer(self, ids, position):
        def write(count):
            for at in range(position + 1, position + 1 + count):
                ids[at] = (self._sequence[at % len(self._sequence)] + (self._rng.random() < self._wrong)) % 300

        return Offer("oracle", int(self._rng.integers(1, 9)) if self._wrong else 8, write)


def rig(llm, sequence, wrong=0.0):
    llm._shared.engine._speculator.drafters = [Oracle(sequence, wrong)]
    return llm


def forced(llm, ids, start):
    """The logits after each of ids[start:-1], as windows give them."""
    engine, rows = llm._shared.engine, []
    engine.read(ids[:start])

    def take(logits):
        rows.append(logits.copy())
        return ids[start + len(rows)]

    while (at := start + len(rows)) < len(ids) - 1:
        engine.advance(ids[at], len(ids) - 1 - at, take)
    return np.stack(rows)
