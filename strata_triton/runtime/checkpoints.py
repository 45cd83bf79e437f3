"""A bounded set of places that a sequence can go on from, and the choice of which to give up."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import torch

from ..models.lookup import Ids
from .pages import Page

CHECKPOINTS = 12
_GUARDED_REQUESTS = 3  # this one, a side request, and the turn before it


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(eq=False)
class Checkpoint:
    ids: Ids
    pages: list[Page]
    state: torch.Tensor  # the recurrent state after them, on the host
    hidden: torch.Tensor | None  # the last token's final state, if that ended a prompt
    request: int  # that made it
    used: int  # the last request that it was a start of
    at_turn: bool  # it is where a next turn would begin, and not at an interval


class Checkpoints:
    def __init__(self, states: list[torch.Tensor]) -> None:
        self.kept: list[Checkpoint] = []
        self.request = 0
        self._states, self._open_requests = states, deque[int](maxlen=_GUARDED_REQUESTS)

    def begin_request(self, origin: Checkpoint | None) -> None:
        """A request that goes on from `origin` settles which of that turn's checkpoints was the useful one."""
        if origin and origin.request in self._open_requests:
            self._open_requests.remove(origin.request)
        self.request += 1
        self._open_requests.append(self.request)

    def reserve(self, count: int, spare: Checkpoint | None = None) -> list[torch.Tensor]:
        """Room for as many states, until the next call."""
        while len(self.kept) + count > len(self._states):
            self.kept.remove(min((checkpoint for checkpoint in self.kept if checkpoint is not spare), key=self._worth))
        return [state for state in self._states if all(state is not kept.state for kept in self.kept)][:count]

    def _worth(self, checkpoint: Checkpoint) -> tuple[bool, float]:
        """The tokens that it saves over the one before it, less with age. That leaves a long text evenly covered."""
        earlier = [other.ids for other in self.kept if len(other.ids) < len(checkpoint.ids)]
        earlier.sort(key=len, reverse=True)
        before = next((len(ids) for ids in earlier if shared_length(ids, checkpoint.ids) == len(ids)), 0)
        guarded = checkpoint.at_turn and checkpoint.request in self._open_requests
        return guarded, (len(checkpoint.ids) - before) / (1 + max(self.request - checkpoint.used, 0))

    def add(self, new: Checkpoint) -> None:
        size = len(new.ids)
        self.kept = [old for old in self.kept if not len(old.ids) == size == shared_length(old.ids, new.ids)]
        self.kept.append(new)
