"""What one reply asks of the sampler: its settings, its bias and penalties, and its grammar.

The order is transformers': the bias and the penalties, the temperature, then top-k, top-p and min-p.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.sampling import LEAST_EXPONENT, MASK, REPLACEMENT, SEED_HIGH, SEED_LOW, SETTINGS, TOP_K, UNSET
from ..options import Filters, Sampling
from ..text.matcher import GrammarMatcher

_MOST_TEMPERATURE = 1e30  # the noise that it scales must stay finite


def settings_of(options: Sampling, seed: int = 0) -> NDArray[np.int32]:
    """Return a row of the kernels' settings, which still lacks its position."""
    row, filters = np.zeros(SETTINGS, np.int32), Filters().overridden_by(options)
    log_min_p = math.log(filters.min_p) if filters.min_p else LEAST_EXPONENT
    row.view(np.float32)[:TOP_K] = min(filters.temperature, _MOST_TEMPERATURE), filters.top_p, log_min_p
    row[TOP_K] = filters.top_k if filters.top_k < 1 << 24 else 0  # no vocabulary is so large
    # The hash adds the position to the seed, so seeds that are near each other must be scattered first.
    row[SEED_LOW : SEED_HIGH + 1] = np.random.SeedSequence(seed % 2**64).generate_state(2).view(np.int32)
    row[MASK] = row[REPLACEMENT] = UNSET
    return row


GREEDY = settings_of(Sampling(temperature=0))


class Edits(NamedTuple):
    """Changes to a few of a row's logits. No token is listed twice."""

    tokens: NDArray[np.int64]
    values: NDArray[np.float32]  # [tokens, 3]: what is added, the repetition penalty, and what is then subtracted


class Sampler:
    """It reads the reply's tokens only when it is asked for a step's edits, which is while the device works."""

    def __init__(self, options: Sampling, prompt_tokens: int, matcher: GrammarMatcher | None = None) -> None:
        seed = int(np.random.default_rng(None).integers(2**63)) if options.seed is None else options.seed
        self.options, self.matcher, self.settings = options, matcher, settings_of(options, seed)
        self.script: Sequence[int] = ()  # by position, the tokens to put in place of those drawn
        self._repetition_penalty = Filters().overridden_by(options).repetition_penalty
        self._repeats = self._repetition_penalty != 1
        self._penalizes = bool(self._repeats or options.presence_penalty or options.frequency_penalty)
        self._prompt_tokens, self._counted = prompt_tokens, 0  # the edits reflect so many tokens
        self._replied: Counter[int] = Counter()
        self._places = {token: place for place, token in enumerate(options.logit_bias)}
        values = np.array([(bias, 1, 0) for bias in options.logit_bias.values()], np.float32).reshape(-1, 3)
        self._edits = Edits(np.fromiter(options.logit_bias, np.int64), values)

    def force(self, position: int, tokens: Sequence[int]) -> None:
        """Put these tokens in place of those that will be drawn from a position on."""
        self.script = [UNSET] * position + list(tokens)

    def edits(self, ids: Sequence[int], drafts: Sequence[int]) -> list[Edits]:
        """Return the edits for the token after `ids`, and for the one after each draft. Empty if there are none."""
        if not self._penalizes:
            return [self._edits] * (1 + len(drafts)) if self._places else []
        seen = dict.fromkeys(ids[self._counted : self._prompt_tokens] if self._repeats else (), 0)
        for token in ids[max(self._counted, self._prompt_tokens) :]:
            self._replied[token] += 1
            seen[token] = self._replied[token]
        self._edits, new_places = self._with_uses(seen)
        self._places.update(new_places)
        self._counted, rows, guessed = len(ids), [self._edits], dict[int, int]()
        for draft in drafts:
            guessed[draft] = guessed.get(draft, self._replied[draft]) + 1
            rows.append(self._with_uses(guessed)[0])
        return rows

    def _with_uses(self, uses: dict[int, int]) -> tuple[Edits, dict[int, int]]:
        """Return a copy of the edits in which tokens have been used so often in the reply, and its new places."""
        new = [token for token in uses if token not in self._places]
        places = {token: place for place, token in enumerate(new, len(self._places))}
        tokens = np.concatenate([self._edits.tokens, np.array(new, np.int64)])
        values = np.concatenate([self._edits.values, np.empty((len(new), 3), np.float32)])
        if uses:
            changed = [places[token] if token in places else self._places[token] for token in uses]
            values[changed] = [self._values(token, count) for token, count in uses.items()]
        return Edits(tokens, values), places

    def _values(self, token: int, uses: int) -> tuple[float, float, float]:
        options = self.options
        bias = options.logit_bias.get(token, 0.0)
        penalty = options.presence_penalty + options.frequency_penalty * uses if uses else 0.0
        # Without a factor between them the two are one sum, which takes the device a single kernel.
        return (bias, self._repetition_penalty, penalty) if self._repeats else (bias - penalty, 1.0, 0.0)
