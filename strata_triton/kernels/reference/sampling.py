"""Sampling and a draft head's chain in NumPy, which the CPU backend runs too. `gpu/sampling.py` documents them."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from .. import sequences
from ..sampling import (
    BLOCK,
    LEAST_EXPONENT,
    LEAST_TEMPERATURE,
    MASK,
    MIXERS,
    NONE_ALLOWED,
    NOT_FINITE,
    POSITION,
    POSITION_STEP,
    REPLACEMENT,
    SEED_HIGH,
    SEED_LOW,
    SERIES_LIMIT,
    TEMPERATURE,
    TOKEN_PAGE,
    TOP_K,
    TRAIL,
    UNSET,
    Chain,
)

Floats = NDArray[np.float32]
Words = NDArray[np.int32]
Columns = NDArray[np.intp]
_NOISE_RANGE = 26  # the noise lies between -2.9 and 22.9
_PART = 1 << 15  # tokens
_LUCKY = 2.0**-10  # the share of tokens whose noise may exceed the logarithm of its inverse


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, factor in zip((16, 13), MIXERS, strict=True):
        x ^= x >> shift
        x *= np.uint32(factor)
    x ^= x >> 16
    return x


def _hashes(settings: Words, tokens: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Hash the tokens in place, a part at a time: fresh pages and cache misses cost more than the arithmetic."""
    words = settings.view(np.uint32)[:, None]
    first = _mix(words[SEED_LOW] + words[POSITION] * np.uint32(POSITION_STEP))
    second = _mix(words[SEED_HIGH] ^ first)
    for start in range(0, len(tokens), _PART):
        part = tokens[start : start + _PART]
        part += first[0]
        _mix(part)
        part ^= second[0]
        _mix(part)
    return tokens


def _noise(settings: Words, tokens: Columns) -> Floats:
    hashes = _hashes(settings, tokens.astype(np.uint32))
    v = np.minimum((hashes.astype(np.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
    waits, small = -np.log(1 - v), np.flatnonzero(v < SERIES_LIMIT)
    v = v[small]
    waits[small] = v * (1 + v * (1 / 2 + v * (1 / 3 + v / 4)))
    return np.asarray(-np.log(waits))


def _scores(logits: Floats, columns: Columns, settings: Words, pages: Words | None) -> Floats:
    if (temperature := settings.view(np.float32)[TEMPERATURE]) == 0:
        return logits[columns]
    tokens = columns if pages is None else pages[columns // TOKEN_PAGE] * TOKEN_PAGE + columns % TOKEN_PAGE
    return np.asarray(logits[columns] + temperature * _noise(settings, tokens))


def _floor(logits: Floats, peak: np.float32, settings: Words) -> np.float32:
    """Return the least logit that passes the filters, and that any noise could make the winner."""
    (temperature, top_p, log_min_p), top_k = settings.view(np.float32)[:TOP_K], int(settings[TOP_K])
    floor = np.float32(peak + temperature * max(log_min_p, np.float32(-_NOISE_RANGE)))
    if 0 < top_k < len(logits):
        peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), BLOCK))
        if top_k <= len(peaks):  # so many blocks have a token at least this good
            logits = logits[logits >= np.partition(peaks, -top_k)[-top_k]]
        least = np.partition(logits, -top_k)[-top_k]
        logits, floor = logits[logits >= least], max(floor, least)
    if top_p < 1:
        scale = max(temperature, np.float32(LEAST_TEMPERATURE))
        odds = np.exp(np.maximum(logits - peak, LEAST_EXPONENT * scale) / scale)
        total = odds.sum(dtype=np.float64)
        # Tokens under this bound hold less than 1 - top_p together, so they are out without being sorted.
        falling = np.sort(logits[odds >= np.float32(min((1 - top_p) * total / len(odds), 1))])[::-1]
        sums = np.exp((falling - peak) / scale).cumsum(dtype=np.float64)
        floor = max(floor, falling[min(int(np.searchsorted(sums, top_p * total)), len(falling) - 1)])
    return floor


def _contenders(logits: Floats, passes: NDArray[np.bool_], settings: Words) -> Columns:
    """Narrow many tokens down to those with a large noise or a large logit, since only they can win."""
    is_lucky = passes & (_hashes(settings, np.arange(len(logits), dtype=np.uint32)) < np.uint32(_LUCKY * 2**32))
    best = _scores(logits, np.append(np.flatnonzero(is_lucky), logits.argmax()), settings, None).max()
    reach = settings.view(np.float32)[TEMPERATURE] * np.float32(0.1 - np.log(_LUCKY))  # a little more, for rounding
    return np.flatnonzero(is_lucky | (passes & (logits >= best - reach)))


def _sample_row(logits: Floats, settings: Words, masks: Words, pages: Words | None) -> tuple[int, float]:
    if not (np.isfinite(logits.min()) and np.isfinite(peak := logits.max())):
        return NOT_FINITE, 0.0
    if settings[MASK] != UNSET:
        refused = np.unpackbits(~masks[settings[MASK]].view(np.uint8), count=len(logits), bitorder="little")
        np.putmask(logits, refused.view(bool), -np.inf)
        if (peak := logits.max()) == -np.inf:
            return NONE_ALLOWED, 0.0
    passes = logits >= _floor(logits, peak, settings)
    are_many = pages is None and np.count_nonzero(passes) > len(logits) // 8
    columns = _contenders(logits, passes, settings) if are_many else np.flatnonzero(passes)
    scores = _scores(logits, columns, settings, pages)
    column = int(columns[scores.argmax()])
    if pages is None:
        return column, 0.0
    rivals = _scores(logits, np.arange(len(logits)), settings, pages)
    odds = np.exp(rivals - rivals.max())
    return int(pages[column // TOKEN_PAGE]) * TOKEN_PAGE + column % TOKEN_PAGE, float(odds[column] / odds.sum())


def sample(
    logits: torch.Tensor,
    settings: torch.Tensor,
    masks: torch.Tensor,
    out: torch.Tensor,
    pages: torch.Tensor | None = None,
) -> None:
    results, bitmasks, listed = out.numpy(), masks.numpy(), None if pages is None else pages.numpy()
    for row, (values, chosen) in enumerate(zip(logits.numpy(), settings.numpy(), strict=False)):
        token, confidence = _sample_row(values, chosen, bitmasks, listed)
        results[row, 0] = chosen[REPLACEMENT] if token >= 0 and chosen[REPLACEMENT] != UNSET else token
        results.view(np.float32)[row, 1] = confidence


def advance_chain(drawn: torch.Tensor, runs: torch.Tensor, chain: Chain) -> None:
    results = drawn.tolist()
    for index, (first, *drafts) in enumerate(runs.tolist()):
        accepted = 0
        while accepted < len(drafts) and UNSET != drafts[accepted] == results[first + accepted][0]:
            accepted += 1
        position = min(int(chain.table[index, sequences.POSITION]) + accepted + 1, chain.last)
        chain.table[index, sequences.POSITION] = chain.settings[index, POSITION] = position
        chain.trail[index, position % TRAIL] = drawn[first + accepted]
        page, within = divmod(max(results[first + accepted][0], 0), TOKEN_PAGE)
        slot = int(chain.slots[page])
        chain.rows[index] = chain.embeddings[0 if slot == UNSET else slot * TOKEN_PAGE + within]
