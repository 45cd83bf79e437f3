"""Speed and perplexity."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import device as devices
from ..api import Listener, Model
from ..options import Sampling
from ..runtime.counters import Counters
from ..runtime.engine import Engine
from ..runtime.forcing import prefill_afresh
from ..runtime.output import Reply
from ..runtime.prompt_scores import ScoreCache
from ..runtime.sequence import Logits
from ..support.errors import ArgumentError
from ..support.progress import progress

SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.95, seed=0)
_STRETCH = 32  # tokens, in each of which the drafts' chance is met, so that short runs compare
_TOPICS = 1024  # in the benchmark's models, ids so far apart are words of one topic, and so plausible drafts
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


class _Text(Reply):
    """A reply that is sampled and detokenized as any other, but whose tokens are then replaced by those of a text."""

    def __init__(self, llm: Model, text: list[int], depth: int, acceptance: float | None) -> None:
        request = llm.make_request(text[:depth], SAMPLING)._replace(marks=None)
        self.listener, self._script = Listener(), text
        self.goal = depth + 1  # it pauses at this length
        context = llm.context + 1  # its last token is never run
        super().__init__(request, llm.tokenizer, context, self.listener, ScoreCache())
        self.sampler.script, self._end_tokens = text, frozenset()
        self._guesses = None if acceptance is None else _guesses(text, acceptance, llm.vocabulary)

    @property
    def room(self) -> int:
        return self.goal - len(self.ids)

    @property
    def is_paused(self) -> bool:
        return len(self.ids) >= self.goal

    def replace_drafts(self, drafts: list[int]) -> list[int]:
        if self._guesses is None:
            return drafts
        replaced, is_right = [], True
        for position in range(len(self.ids), len(self.ids) + len(drafts)):
            is_right = is_right and self._guesses.is_right[position]
            replaced.append(self._script[position] if is_right else self._guesses.tokens[position])
        return replaced


class _Guesses(NamedTuple):
    """What takes the place of the head's drafts, by position."""

    is_right: list[bool]  # if the drafts before it were
    tokens: list[int]  # otherwise


def _guesses(text: list[int], chance: float, vocabulary: int) -> _Guesses:
    """A wrong draft has experts of its own. One from nearby in the text would fetch the very ones that come next."""
    rng, is_right = np.random.default_rng(text[:_STRETCH]), list[bool]()
    for first in range(0, len(text), _STRETCH):
        count = round(chance * (first + _STRETCH)) - round(chance * first)
        is_right += (rng.permutation(_STRETCH) < count).tolist()
    others = (text + _TOPICS * rng.integers(1, 32, len(text))) % vocabulary
    return _Guesses(is_right, np.where(others == text, (others + 1) % vocabulary, others).tolist())


@contextlib.contextmanager
def _only_the_head(engine: Engine) -> Iterator[None]:
    """Keep the n-grams out, since they would add accepted drafts to those of a set chance."""
    if engine.speculator.chain is None:
        raise ArgumentError("--draft-acceptance replaces the drafts of an MTP head, but none is loaded; leave it out")
    drafters, engine.speculator.drafters = engine.speculator.drafters, []
    try:
        yield
    finally:
        engine.speculator.drafters = drafters


def _timed(engine: Engine, tokens: int, work: Callable[[], object]) -> _Timing:
    before, began = engine.counters(), time.perf_counter()
    work()
    return _Timing(tokens, time.perf_counter() - began, engine.counters() - before)


def decode_speed(
    llm: Model, texts: Sequence[list[int]], depth: int, settle: int, decode: int, acceptance: float | None = None
) -> dict[str, Any]:
    """Read `depth` tokens of each text, and then time two stretches of decoding as `Model.stream` does it.

    Given an `acceptance`, the head runs, but its drafts are replaced so that each is accepted with that chance.
    """
    engine = llm.engine
    replies = [_Text(llm, [*text, text[0]], depth, acceptance) for text in texts]

    def read_to_goals() -> None:
        for reply in replies:
            while not reply.is_paused or reply.listener.has_news():
                llm.run_until(reply.listener.has_news)
                reply.listener.next_chunk()

    def decoded(steps: int) -> _Timing:
        for reply in replies:
            reply.goal += steps
        return _timed(engine, steps * len(replies), read_to_goals)

    with contextlib.nullcontext() if acceptance is None else _only_the_head(engine):
        try:
            for reply in replies:
                engine.add(reply)
            decoded(0)  # their prompts
            first, steady = decoded(settle), decoded(decode)
        finally:
            for reply in replies:
                reply.is_dropped = True
    return {
        "sequences": len(texts),
        "decode_tok_s": steady.speed,
        "settle_tok_s": first.speed,
        "decode_hits": round(steady.counts.expert_hits / steady.counts.routes, 4) if steady.counts.routes else None,
        "drafted": steady.counts.drafted,
        "accepted": steady.counts.accepted,
        "draft_acceptance": acceptance,
        "file_gb_s": {"decode": steady.file_rate},
    }


def benchmark(
    llm: Model,
    ids: list[int],
    prompts: Sequence[int],
    depth: int,
    settle: int,
    decode: int,
    sequences: int = 1,
    acceptance: float | None = None,
) -> dict[str, Any]:
    """Follow the protocol of perf/llama_peer.py, and decode after `depth` tokens. A prompt's time ends with its logits.

    The sequences that decode take the first ids. Each prompt takes the next ones, so that no tier has seen them, and
    they wrap round.
    """
    engine, unseen = llm.engine, itertools.cycle(ids)
    texts = [list(itertools.islice(unseen, depth + settle + decode)) for _ in range(sequences)]
    with progress("Measuring", 2 + _PROMPT_RUNS * len(prompts)) as advance:

        def prompt(tokens: int) -> _Timing:
            taken = list(itertools.islice(unseen, tokens))
            engine.step()  # the last sequence leaves
            timing = _timed(engine, tokens, lambda: prefill_afresh(engine, taken))
            advance(1)
            return timing

        prompt(max(prompts))  # warm-up
        decoding = decode_speed(llm, texts, depth, settle, decode, acceptance)
        advance(1)
        runs = {n: sorted((prompt(n) for _ in range(_PROMPT_RUNS)), key=lambda run: run.seconds) for n in prompts}
    medians, vram = {n: found[_PROMPT_RUNS // 2] for n, found in runs.items()}, devices.used_vram_bytes(engine.device)
    decoding["file_gb_s"] |= {str(n): run.file_rate for n, run in medians.items()}
    return {
        "device": devices.describe(engine.device),
        "prompt_tok_s": {n: round(n / run.seconds, 1) for n, run in medians.items()},
        **decoding,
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
