"""Choose the next token. It runs on the host, so a seed draws the same numbers on every device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..options import Sampling
from .results import Logprobs

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
_RUN = 512  # tokens that are summed or searched together


class Sampler:
    """Applies the bias and the penalties, the temperature, then top-k, top-p and min-p, in transformers' order."""

    def __init__(self, options: Sampling, prompt: Sequence[int]) -> None:
        self._options = options
        self._random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self._seen = set(prompt if options.repetition_penalty != 1 else ())
        self._replied: Counter[int] = Counter()
        self._scratch = np.empty(0, np.float32)
        self._biased = np.fromiter(options.logit_bias, np.intp)
        self._bias = np.fromiter(options.logit_bias.values(), np.float32)

    def sample(self, logits: Floats, allowed: Ids | None = None) -> int:
        """Draw a token, from among those that a grammar has `allowed` if any are given."""
        if len(self._scratch) != len(logits):  # all work is in place: fresh pages cost more than the arithmetic
            self._scratch = np.empty_like(logits)
        np.copyto(self._scratch, logits)
        logits = self._scratch
        self._penalize(logits)
        if allowed is not None:
            logits = logits[allowed]
        if self._options.temperature == 0:
            token = int(logits.argmax())
        else:
            ids, odds = self._candidates(logits)
            token = int(ids[self._draw(odds)])
        token = token if allowed is None else int(allowed[token])
        self._seen.add(token)
        self._replied[token] += 1
        return token

    def _penalize(self, logits: Floats) -> None:
        options = self._options
        if options.logit_bias:
            logits[self._biased] += self._bias
        if (factor := options.repetition_penalty) != 1:
            ids = np.fromiter(self._seen, np.intp)
            logits[ids] *= np.where(logits[ids] > 0, 1 / factor, factor)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._replied.values(), np.float32)
            logits[np.fromiter(self._replied, np.intp)] -= options.presence_penalty + options.frequency_penalty * counts

    def _candidates(self, logits: Floats) -> tuple[Ids | range, Floats]:
        """Return the tokens that pass the filters, and their odds, of which the best is 1."""
        options = self._options
        ids: Ids | range = range(len(logits))
        if 0 < options.top_k < len(logits):
            ids = _best(logits, options.top_k)
            logits = logits[ids]
        logits -= logits.max()
        with np.errstate(over="ignore"):
            logits *= np.float32(1 / max(options.temperature, 1e-30))
        odds = np.exp(logits, out=logits)
        if options.top_p == 1 and options.min_p == 0:
            return ids, odds
        # Tokens under this floor hold less than 1 - top_p together, so they are out without being sorted.
        total = odds.sum(dtype=np.float64)
        floor = min(max((1 - options.top_p) * total / len(odds), options.min_p), 1.0)
        kept = np.flatnonzero(odds >= np.float32(floor))
        if options.top_p < 1:
            falling = np.sort(odds[kept])[::-1]  # several times faster than sorting the ids
            last = min(int(np.searchsorted(falling.cumsum(dtype=np.float64), options.top_p * total)), len(kept) - 1)
            kept = np.flatnonzero(odds >= falling[last])
        return kept if isinstance(ids, range) else ids[kept], odds[kept]

    def _draw(self, odds: Floats) -> int:
        """Pick a run, then a token in it: one running sum over a whole vocabulary would take a millisecond."""
        start = _RUN * self._pick(np.add.reduceat(odds, np.arange(0, len(odds), _RUN)))
        return start + self._pick(odds[start : start + _RUN])

    def _pick(self, odds: Floats) -> int:
        sums = odds.cumsum(dtype=np.float64)
        return int(np.searchsorted(sums, (1 - self._random.random()) * sums[-1]))


def logprobs_of(logits: Floats, token: int, alternatives: int) -> Logprobs:
    """Compute a token's log-probability and the best alternatives', before any penalty, temperature or filter."""
    peak = logits.max()
    total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    best = _best(logits, min(alternatives, len(logits))).tolist() if alternatives else []
    return Logprobs(token, float(logits[token]) - total, {other: float(logits[other]) - total for other in best})


def _best(logits: Floats, count: int) -> Ids:
    """Return the `count` best tokens, with ties going to the lower id as they do in argmax."""
    peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), _RUN))
    bounds = peaks if count <= len(peaks) else logits  # `count` runs have a token at least this good
    contenders = np.flatnonzero(logits >= np.partition(bounds, -count)[-count])
    return contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
