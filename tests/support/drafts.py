"""Drafts that are right as often as a test wants."""

import numpy as np

from strata_triton.runtime.drafters import Drafter, Proposal
from tests.support.internals import Stepper, set_drafters


class Oracle(Drafter):
    """Drafts from a known sequence, and spoils each with a chance."""

    def __init__(self, sequence, wrong=0.0):
        self._sequence, self._wrong, self._rng = sequence, wrong, np.random.default_rng(0)

    def propose(self, last):
        count = int(self._rng.integers(1, 9)) if self._wrong else 8
        right = np.take(self._sequence, range(last.end, last.end + count), mode="wrap")
        return Proposal("oracle", np.where(self._rng.random(count) < self._wrong, (right + 1) % 300, right).tolist())


def rig(llm, sequence, wrong=0.0):
    set_drafters(llm, [Oracle(sequence, wrong)])
    return llm


def forced(llm, ids, start):
    """The logits after each of ids[start:-1], as verify batches give them."""
    stepper, rows = Stepper(llm), []
    stepper.prefill(ids[:start])
    while (at := start + len(rows)) < len(ids) - 1:
        rows += [row.copy() for row in stepper.sequence.decode(*ids[at:-1])]
    return np.stack(rows)
