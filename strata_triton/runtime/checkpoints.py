"""The prefix cache's checkpoints, from which a sequence can resume, and the choice of which to evict."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..device import HostPages
from ..models.layers.base import Ids
from .kv_cache import Page

_EXTRA_ODDS = 1 / 8  # that a request resumes from an extra checkpoint, over those for the others


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def resumable_length(kept: Ids, ids: Ids, shared: int, is_recurrent: bool, has_hidden: bool = False) -> int:
    """Return the position from which a checkpoint of the tokens `kept` lets `ids` go on. They share so many."""
    if shared == len(kept) and (shared < len(ids) or has_hidden):
        return shared
    return 0 if is_recurrent else min(shared, len(ids) - 1)  # keys and values alone can be cut anywhere


class Role(enum.IntEnum):
    """Why a checkpoint is kept, from the weakest reason to the strongest."""

    EXTRA = enum.auto()  # it saves a few tokens over another one, or serves an edit
    TURN = enum.auto()  # a conversation's next turn will begin here
    SHARED = enum.auto()  # several conversations do
    SWAPPED = enum.auto()  # an unfinished sequence goes on from here


@dataclass(eq=False)
class Checkpoint:
    """All that the model keeps of some tokens."""

    ids: Ids
    pages: list[Page]
    role: Role
    parent: Checkpoint | None  # the last one before it that its sequence had
    state: HostPages | None = None  # the recurrent state after the tokens, if the model has any
    hidden: torch.Tensor | None = None  # the last token's final hidden state, on the host, if that ended a prompt
    used: int = 0  # the number of the last request that made it or resumed from it
    is_private: bool = False  # only the sequence that made it may resume from it


class Match(NamedTuple):
    """The best way to begin a prompt."""

    position: int = 0
    origin: Checkpoint | None = None
    branch: int = 0  # the longest start that the prompt shares with any checkpoint


class Checkpoints:
    """Their memory is the prefix cache's to free, once they are no longer `kept`."""

    def __init__(self, is_recurrent: bool) -> None:
        self.kept: list[Checkpoint] = []
        self.request, self._is_recurrent = 0, is_recurrent

    def find(self, ids: Ids) -> Match:
        """Find the checkpoint that saves the most tokens. Of equal ones, it is the newest."""
        best = Match()
        for kept in reversed(self.kept):
            shared = 0 if kept.is_private else shared_length(kept.ids, ids)
            position = resumable_length(kept.ids, ids, shared, self._is_recurrent, kept.hidden is not None)
            best = best._replace(branch=max(best.branch, shared))
            if position > best.position:
                best = Match(position, kept, best.branch)
        return best

    def worth(self, checkpoint: Checkpoint) -> float:
        """Rate a checkpoint by the tokens that it is likely to save, over its age."""
        if checkpoint.role is Role.SWAPPED:
            return math.inf
        saved: float = len(checkpoint.ids)
        if checkpoint.role is Role.EXTRA:  # so a long text stays covered evenly
            saved = _EXTRA_ODDS * (saved - (len(checkpoint.parent.ids) if checkpoint.parent else 0))
        return saved / (1 + self.request - checkpoint.used)

    def add(self, new: Checkpoint) -> None:
        """Keep a checkpoint, in place of one of the same tokens. A new turn makes the earlier turns extra."""
        new.used = self.request
        if new.role is not Role.SWAPPED:
            for old in [old for old in self.kept if old.role is not Role.SWAPPED and _begins_with(new.ids, old.ids)]:
                if len(old.ids) == len(new.ids):
                    new.role, new.hidden = max(new.role, old.role), old.hidden if new.hidden is None else new.hidden
                elif new.role is Role.TURN and old.role is Role.TURN:
                    old.role = Role.EXTRA
                if len(old.ids) == len(new.ids) or not (self._is_recurrent or old.hidden is not None):
                    self.remove(old)
        while new.parent and new.parent not in self.kept:
            new.parent = new.parent.parent
        self.kept.append(new)

    def remove(self, checkpoint: Checkpoint) -> None:
        self.kept = [kept for kept in self.kept if kept is not checkpoint]
        for kept in self.kept:
            if kept.parent is checkpoint:
                kept.parent = checkpoint.parent


def _begins_with(ids: Ids, start: Ids) -> bool:
    return len(start) <= len(ids) and ids[len(start) - 1] == start[-1] and shared_length(ids, start) == len(start)
