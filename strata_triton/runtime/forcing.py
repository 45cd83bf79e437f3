"""Teacher forcing: the caller chooses the tokens and gets the logits. It serves `logits`, perplexity and benchmarks."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np
import torch

from .. import device as devices
from .engine import Engine
from .scheduler import Logits, Sequence


class ForcedSequence(Sequence):
    """It steps the engine itself, so the caller must have that to itself. Logits last until the engine's next step."""

    def __init__(self, engine: Engine, ids: list[int], turn: int | None = None) -> None:
        engine.check_length(len(ids))
        super().__init__(ids, turn)
        # The engine remembers its last sequence, and must not wait for the collector.
        self._engine = weakref.proxy(engine)
        self._fed, self._script = len(ids), list[int]()
        self._rows, self._errors = list[Logits](), list[Exception]()

    def prefill(self, on_prompt_logits: Callable[[int, Logits], None] | None = None) -> Logits:
        """Run the prompt, and return the logits after its last token."""
        self.on_prompt_logits = on_prompt_logits
        try:
            return self._run()[0]
        finally:
            self.on_prompt_logits = None  # the engine remembers its last sequence, but must not keep the caller's data

    def decode(self, token: int, *following: int) -> list[Logits]:
        """Run one decode step. Return the logits after `token`, and after each draft that matches `following`."""
        self._engine.check_length(self._fed + 1)
        self.ids[self._fed :], self._script = [token], list(following)
        rows = self._run()
        self._fed += len(rows)
        return rows

    def _run(self) -> list[Logits]:
        self._rows = []
        self._engine.add(self)
        try:
            while not (self._rows or self._errors):
                self._engine.step()
        finally:
            self._engine.remove(self)
        if self._errors:
            raise self._errors.pop()
        rows, self._rows = self._rows, []
        return rows

    @property
    def room(self) -> int:
        return 1 + len(self._script)

    def draw(self, logits: Logits) -> int | None:
        self._rows.append(logits)
        if not self._script:
            return None
        self.ids.append(self._script.pop(0))
        return self.ids[-1]

    def fail(self, error: Exception) -> None:
        self._errors.append(error)


def all_logits(engine: Engine, ids: list[int]) -> torch.Tensor:
    """Return the logits after every token, from an empty context."""
    sequence = ForcedSequence(engine, ids)
    with devices.using(torch.device("cpu")):  # it reports a lack of memory as our error
        out = np.empty((len(ids), engine.plan.needs.config.vocabulary), np.float32)
    sequence.prefill(lambda first, logits: np.copyto(out[first : first + len(logits)], logits))
    return torch.from_numpy(out)
