"""The prefix cache's checkpoints, from which a sequence can resume, and the choice of which to evict."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import torch

from ..models.layers.base import Ids
from .kv_cache import Page

CHECKPOINTS = 12
_GUARDED_REQUESTS = 3  # this one, a side request, and the turn before it


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(eq=False)
class Checkpoint:
    """All that the model keeps of some tokens."""

    ids: Ids
    pages: list[Page]
    state: torch.Tensor  # the recurrent state after them, on the host
    hidden: torch.Tensor | None  # the last token's final hidden state, if that ended a prompt
    request: int  # the number of the request that made it
    used: int  # and of the last one that began with its tokens
    at_turn: bool  # it is where a next turn would begin, and not at an interval


class Checkpoints:
    """Keeps as many checkpoints as it has host buffers for recurrent `states`."""

    def __init__(self, states: list[torch.Tensor]) -> None:
        self.kept: list[Checkpoint] = []
        self.request = 0
        self._states, self._open_requests = states, deque[int](maxlen=_GUARDED_REQUESTS)

    def begin_request(self, origin: Checkpoint | None) -> None:
        """Number a new request. If it resumes from `origin`, that turn's other checkpoints need no more guarding."""
        if origin and origin.request in self._open_requests:
            self._open_requests.remove(origin.request)
        self.request += 1
        self._open_requests.append(self.request)

    def reserve(self, count: int, spare: Checkpoint | None = None) -> list[torch.Tensor]:
        """Return so many free buffers for states, which stay free until the next call. `spare` is never evicted."""
        while len(self.kept) + count > len(self._states):
            self.kept.remove(min((checkpoint for checkpoint in self.kept if checkpoint is not spare), key=self._worth))
        return [state for state in self._states if all(state is not kept.state for kept in self.kept)][:count]

    def _worth(self, checkpoint: Checkpoint) -> tuple[bool, float]:
        """Rate a checkpoint by the tokens that it saves over the one before it, which covers a long text evenly."""
        earlier = [other.ids for other in self.kept if len(other.ids) < len(checkpoint.ids)]
        earlier.sort(key=len, reverse=True)
        before = next((len(ids) for ids in earlier if shared_length(ids, checkpoint.ids) == len(ids)), 0)
        guarded = checkpoint.at_turn and checkpoint.request in self._open_requests
        return guarded, (len(checkpoint.ids) - before) / (1 + max(self.request - checkpoint.used, 0))

    def add(self, new: Checkpoint) -> None:
        size = len(new.ids)
        self.kept = [old for old in self.kept if not len(old.ids) == size == shared_length(old.ids, new.ids)]
        self.kept.append(new)
