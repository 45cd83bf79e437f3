"""Speed and perplexity."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import device as devices
from ..runtime.counters import Counters
from ..runtime.engine import Engine
from ..runtime.forcing import prefill_afresh
from ..runtime.sequence import Logits
from ..runtime.sequence import Sequence as EngineSequence
from ..support.progress import progress

_PROMPT_RUNS = 3


def text_needed(prompts: Sequence[int], decoded: int) -> int:
    """Return how many ids give every part of the benchmark a text of its own."""
    return decoded + max(prompts) + _PROMPT_RUNS * sum(prompts)


class _Timing(NamedTuple):
    tokens: int
    seconds: float
    counts: Counters

    @property
    def speed(self) -> float | None:
        return round(self.tokens / self.seconds, 2) if self.tokens else None

    @property
    def file_rate(self) -> float | None:
        """The experts' gigabytes that were read from the file in each second."""
        return round(self.counts.file_bytes / self.seconds / 1e9, 2) if self.tokens else None


class _Text(EngineSequence):
    """A sequence that is given the tokens of a text in place of those that it would draw, and no drafts."""

    def __init__(self, text: list[int], depth: int) -> None:
        super().__init__(text[:depth], None)
        self._text, self.goal = text, depth  # it pauses once it has run so many tokens

    @property
    def room(self) -> int:
        return 1

    @property
    def is_paused(self) -> bool:
        return len(self.ids) > self.goal

    def draw(self, logits: Logits) -> None:
        self.ids.append(self._text[len(self.ids) % len(self._text)])

    def fail(self, error: Exception) -> None:
        raise error


def benchmark(
    engine: Engine, ids: list[int], prompts: Sequence[int], depth: int, settle: int, decode: int, sequences: int = 1
) -> dict[str, Any]:
    """Follow the protocol of perf/llama_peer.py, and decode after `depth` tokens. A timing ends with the logits.

    The sequences that decode take the first ids. Each prompt takes the next ones, so that no tier has seen them, and
    they wrap round.
    """
    unseen = itertools.cycle(ids)
    texts = [_Text(list(itertools.islice(unseen, depth + settle + decode)), depth) for _ in range(sequences)]
    with progress("Measuring", 4 + _PROMPT_RUNS * len(prompts)) as advance:

        def timed(tokens: int, work: Callable[[], object]) -> _Timing:
            before, began = engine.counters(), time.perf_counter()
            work()
            seconds = time.perf_counter() - began
            advance(1)
            return _Timing(tokens, seconds, engine.counters() - before)

        def prompt(tokens: int) -> _Timing:
            taken = list(itertools.islice(unseen, tokens))
            engine.step()  # the last sequence leaves
            return timed(tokens, lambda: prefill_afresh(engine, taken))

        def reach_goals() -> None:
            while not all(text.is_paused for text in texts):
                engine.step()

        def decoded(steps: int) -> _Timing:
            for text in texts:
                text.goal += steps
            return timed(steps * sequences, reach_goals)

        prompt(max(prompts))  # warm-up
        for text in texts:
            engine.add(text)
        decoded(0)  # their prompts
        first, steady = decoded(settle), decoded(decode)
        for text in texts:
            text.is_dropped = True
        runs = {n: sorted((prompt(n) for _ in range(_PROMPT_RUNS)), key=lambda run: run.seconds) for n in prompts}
    medians, vram = {n: found[_PROMPT_RUNS // 2] for n, found in runs.items()}, devices.used_vram_bytes(engine.device)
    return {
        "device": devices.describe(engine.device),
        "prompt_tok_s": {n: round(n / run.seconds, 1) for n, run in medians.items()},
        "sequences": sequences,
        "decode_tok_s": steady.speed,
        "settle_tok_s": first.speed,
        "decode_hits": round(steady.counts.expert_hits / steady.counts.routes, 4) if decode else None,
        "file_gb_s": {"decode": steady.file_rate} | {str(n): run.file_rate for n, run in medians.items()},
        "vram_mib": None if vram is None else vram >> 20,
    }


def perplexity(engine: Engine, ids: list[int], window: int) -> float:
    """Every token but the first is scored once, in windows that each start afresh."""
    losses = []
    with progress("Scoring", len(ids) - 1) as advance:
        for start in range(0, len(ids) - 1, window):

            def score(first: int, logits: Logits, start: int = start) -> None:
                following = torch.tensor(ids[start + first + 1 : start + first + 1 + len(logits)])
                losses.append(
                    torch.nn.functional.cross_entropy(torch.from_numpy(logits), following, reduction="sum").item()
                )
                advance(len(logits))

            prefill_afresh(engine, ids[start : min(start + window, len(ids) - 1)], score)
    return float(np.exp(math.fsum(losses) / (len(ids) - 1)))
