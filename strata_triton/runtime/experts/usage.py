"""How often each expert has been used in the long run, which decides who stays in RAM.

The cache's heats forget within a few hundred tokens. That suits VRAM, but most of RAM's experts are used more rarely.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ...kernels.slot_table import FIRST_TICK, HALF_LIFE, TICKS, Integers
from ..planner.needs import Needs

Floats = NDArray[np.float64]

_MEMORY = 16384  # tokens, after which a use counts for 1 / e
_UNSEEN = 0.5  # uses that every expert is credited with, so that a layer that has not run yet counts as even
_RANKED_TOKENS = 512  # that a profile without counts is worth
_RECENT = 128 * TICKS


class Usage:
    """`uses` is [layers, experts], and counts routes of prompts and of decode steps alike."""

    def __init__(self, needs: Needs, ranking: Integers, uses: Floats | None) -> None:
        """It starts from an earlier run's `uses`, or else from made-up ones that fall along the `ranking`."""
        self._top_k, shape = needs.config.top_k, (needs.layers, needs.config.experts)
        self.uses = np.zeros(shape)
        self._weights = np.array(needs.passes)[:, None] / max(needs.passes, default=1)  # a looped layer has more routes
        if uses is not None:
            self.uses[: len(uses)] = uses[: needs.layers]
        elif len(ranking):
            falling = np.linspace(1, 0, len(ranking) + 1)[:-1] ** 2
            self.uses.flat[ranking] = 3 * falling * _RANKED_TOKENS * self._top_k / needs.config.experts
        self.has_news = False  # something has run since the start
        self.restart()

    def restart(self) -> None:
        """Go on with a cache that has just been emptied."""
        self._heats, self._now = np.zeros(self.uses.shape, np.int64), FIRST_TICK

    def _add(self, layers: int | slice, counts: Floats | Integers) -> None:
        tokens = counts.sum(-1, keepdims=True) / self._top_k
        self.uses[layers] = self.uses[layers] * np.exp(-tokens / _MEMORY) + counts
        self.has_news = True

    def note_prompt(self, layer: int, loads: Integers) -> None:
        """Count one layer's routes in a prefill chunk."""
        self._add(layer, loads)

    def note_heats(self, heats: Integers, now: int) -> None:
        """Count the routes of the decode steps since the last call, by how far they have warmed each expert."""
        used = np.flatnonzero((heats != self._heats) & (heats >= FIRST_TICK))
        if len(used):
            after, before = (np.exp2((values.flat[used] - now) / HALF_LIFE) for values in (heats, self._heats))
            counts = np.zeros(self.uses.shape)
            counts.flat[used] = np.maximum(after - before, 1)
            self._add(slice(None), counts)
        self._heats, self._now = heats.copy(), now

    def shares(self, layers: int | slice = slice(None)) -> Floats:
        """Return the part of its layer's routes that each expert is expected to take."""
        uses = self.uses[layers] + _UNSEEN
        return uses / uses.sum(-1, keepdims=True)  # type: ignore[no-any-return]

    def worth(self, layers: int | slice = slice(None)) -> Floats:
        """Rate experts for RAM: by their share, plus 1 if decode has just used them, so no prompt drives those out."""
        is_recent = self._heats[layers] >= max(self._now - _RECENT, FIRST_TICK)
        return self.shares(layers) * self._weights[layers] + is_recent

    def ranking(self) -> Integers:
        """Rank the experts that have been used, as layer * experts + expert."""
        rates = self.shares() * self._weights * (self.uses > 0)
        return np.argsort(-rates, None, kind="stable")[: np.count_nonzero(self.uses)]
