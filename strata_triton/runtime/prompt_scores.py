"""The log-probabilities of prompts. The latest are kept, since a reused start of a prompt gives no logits."""

from __future__ import annotations

import numpy as np
import torch

from .. import device as devices
from .checkpoints import shared_length
from .results import Logprobs

_KEPT_PROMPTS, _KEPT_TOKENS = 256, 1 << 18  # with 20 alternatives, a token takes 168 bytes


class PromptScores:
    """Row i scores the token after position i. The first rows are `known`."""

    def __init__(self, ids: list[int], alternatives: int) -> None:
        self.ids, self.alternatives, self.known = np.array(ids, np.int32), alternatives, 0
        self._chosen = np.empty(len(ids) - 1, np.float32)
        self._best = np.empty((len(ids) - 1, alternatives), np.float32)
        self._best_tokens = np.empty((len(ids) - 1, alternatives), np.int32)

    @property
    def is_whole(self) -> bool:
        return self.known == len(self._chosen)

    def add(self, first: int, logits: torch.Tensor) -> None:
        """Score the rows from a position on. This overwrites the logits, as the plan has no room for a copy."""
        rows = slice(first, min(first + len(logits), len(self._chosen)))
        if rows.stop <= first:
            return
        logits = logits[: rows.stop - first]
        logits -= logits.amax(1, keepdim=True)
        tokens = devices.send(self.ids[first + 1 : rows.stop + 1, None].astype(np.int64), logits.device)
        chosen, (best, best_tokens) = logits.gather(1, tokens), logits.topk(self.alternatives)
        log_sums = logits.exp_().sum(1, keepdim=True).log_()
        self._chosen[rows], self._best[rows] = (chosen - log_sums)[:, 0].cpu().numpy(), (best - log_sums).cpu().numpy()
        self._best_tokens[rows], self.known = best_tokens.cpu().numpy(), max(self.known, rows.stop)

    def learn_from(self, other: PromptScores) -> None:
        """Take the rows that another prompt has in common with this one."""
        rows, count = min(shared_length(self.ids, other.ids) - 1, other.known), self.alternatives
        if rows > self.known and other.alternatives >= count:
            self._chosen[:rows], self._best[:rows] = other._chosen[:rows], other._best[:rows, :count]
            self._best_tokens[:rows], self.known = other._best_tokens[:rows, :count], rows

    def listed(self) -> list[Logprobs]:
        columns = self.ids[1:], self._chosen, self._best_tokens, self._best
        return [
            Logprobs(token, chosen, dict(zip(best_tokens, best, strict=True)))
            for token, chosen, best_tokens, best in zip(*(column.tolist() for column in columns), strict=True)
        ]


class ScoreCache:
    """Only the thread that steps the engine may use it."""

    def __init__(self) -> None:
        self._kept: list[PromptScores] = []

    def share(self, scores: PromptScores) -> None:
        """Give a prompt the rows that others know, and let later ones have the rows that it will know."""
        self._kept = [other for other in self._kept if other is not scores][-_KEPT_PROMPTS + 1 :]
        for other in self._kept:
            scores.learn_from(other)
        while sum(len(other.ids) for other in self._kept) > _KEPT_TOKENS:
            del self._kept[0]
        self._kept.append(scores)
