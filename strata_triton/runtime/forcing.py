"""Teacher forcing: the caller chooses the tokens and gets the logits. It serves `logits`, perplexity and tests."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable

import numpy as np
import torch

from .. import device as devices
from ..kernels import startup
from .counters import Throughput
from .engine import Engine
from .prefix_cache import Marks
from .sequence import Logits, Row, Sequence

RunUntil = Callable[[Callable[[], object]], None]  # steps an engine until a condition holds
_TRIAL_TOKENS = 48  # enough for the kernels of long prompts


class ForcedSequence(Sequence):
    """It keeps its memory until it is closed, or another needs that. Logits last until the engine's next step."""

    def __init__(
        self, engine: Engine, ids: list[int], turn: int | None = None, run_until: RunUntil | None = None
    ) -> None:
        """Without `run_until` it steps the engine itself, so the caller must have that to itself."""
        engine.check_length(len(ids))
        super().__init__(ids, None if turn is None else Marks(turn))
        self._engine = weakref.proxy(engine)  # it holds this sequence, and must not wait for the collector
        self._run_until, self._script, self._is_due = run_until, list[int](), False
        self._rows, self._errors = list[Logits](), list[Exception]()

    def prefill(self, on_prompt_logits: Callable[[int, Logits], None] | None = None) -> Logits:
        """Run the prompt, and return the logits after its last token."""
        if on_prompt_logits:
            self.on_prompt_logits = lambda first, logits: on_prompt_logits(first, logits.cpu().numpy())
        self._is_due = True
        self._engine.add(self)
        try:
            return self._run()[0]
        finally:
            self.on_prompt_logits = None  # the engine must not keep the caller's data

    def decode(self, token: int, *following: int) -> list[Logits]:
        """Run one decode step. Return the logits after `token`, and after each draft that matches `following`."""
        self._engine.check_length(len(self.ids) + 1)
        self.ids.append(token)
        self._script, self._is_due = list(following), True
        return self._run()

    def _run(self) -> list[Logits]:
        self._rows = []
        try:
            if self._run_until:
                self._run_until(lambda: not self._is_due)
            while self._is_due:
                self._engine.step()
        except BaseException:
            self.close()
            raise
        if self._errors:
            raise self._errors.pop()
        rows, self._rows = self._rows, []
        return rows

    def close(self) -> None:
        self.is_dropped = True

    @property
    def is_paused(self) -> bool:
        return not self._is_due

    def on_step_end(self, seconds: float) -> None:
        if self._rows:
            del self.ids[self.memory.length if self.table else len(self.ids) :]  # the next call gives that token
            self._is_due = False

    @property
    def room(self) -> int:
        return 1 + len(self._script)

    def draw(self, row: Row) -> int | None:
        assert isinstance(row, np.ndarray)
        self._rows.append(row)
        if not self._script:
            return None
        self.ids.append(self._script.pop(0))
        return self.ids[-1]

    def fail(self, error: Exception) -> None:
        self._errors.append(error)
        self._is_due = False


def prefill_afresh(
    engine: Engine,
    ids: list[int],
    on_prompt_logits: Callable[[int, Logits], None] | None = None,
    run_until: RunUntil | None = None,
) -> Logits:
    """Run a prompt from an empty context, keep nothing of it, and return the logits after its last token."""
    with contextlib.closing(ForcedSequence(engine, ids, run_until=run_until)) as sequence:
        return sequence.prefill(on_prompt_logits)


def all_logits(engine: Engine, ids: list[int], run_until: RunUntil) -> torch.Tensor:
    """Return the logits after every token, from an empty context."""
    engine.check_length(len(ids))
    with devices.using(torch.device("cpu")):  # it reports a lack of memory as our error
        out = np.empty((len(ids), engine.plan.needs.config.vocabulary), np.float32)
    prefill_afresh(engine, ids, lambda first, logits: np.copyto(out[first : first + len(logits)], logits), run_until)
    return torch.from_numpy(out)


def compile_on_the_cpu(engine: Engine) -> None:
    """Run a short prompt and a decode step, with progress, and forget them. The caller has the engine to itself.

    numba compiles a kernel at its first call, which would otherwise stall the first reply.
    """
    experts = engine.runner.experts
    ids = [0] * min(_TRIAL_TOKENS, engine.plan.context - 1)  # one token needs few experts from the disk
    if not ids or not startup.compiles_late(engine.device):
        return
    with startup.showing_late_compiles(), experts.in_trials():
        with contextlib.closing(ForcedSequence(engine, ids)) as sequence:
            sequence.prefill()
            sequence.decode(0)
        engine.step()  # it removes the sequence
    with engine.runner.on_device():
        experts.reset()
    engine.throughput = Throughput()
