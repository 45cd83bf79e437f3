"""A request as the engine sees it."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .checkpoints import Checkpoint, Role
from .counters import Counters
from .draft_length import Acceptance
from .paging import BlockTable
from .prefix_cache import Marks
from .results import Logprobs
from .sampler import Sampler

Logits = NDArray[np.float32]
OnLogits = Callable[[int, torch.Tensor], None]  # gets a position, and the rows from it on, which it may overwrite


class Sampled(NamedTuple):
    """A token that the device has drawn."""

    token: int
    logprobs: Logprobs | None = None


Row = Sampled | Logits  # what a sequence gets for a position: the first if it has a sampler


@dataclass
class Prefill:
    """The positions that a running sequence has to prefill."""

    start: int
    end: int
    checkpoints: dict[int, Role]  # the positions that should get one
    cached_hidden: torch.Tensor | None  # if the prefix cache had every token: the last one's hidden state


class Sequence(abc.ABC):
    """A subclass says how its tokens are drawn, and where they go."""

    def __init__(self, ids: list[int], marks: Marks | None) -> None:
        """Without `marks`, the prefix cache is not used."""
        self.ids, self.marks = list(ids), marks  # the prompt, and then the tokens drawn so far
        self.prompt_tokens = len(ids)
        self.cached_tokens: int | None = None  # of the prompt, once it has been scheduled
        self.counters = Counters()
        self.is_finished = False
        self.is_dropped = False  # nobody wants its tokens any more; any thread may set this
        self.on_prompt_logits: OnLogits | None = None
        self.sampler: Sampler | None = None  # without one, it gets its logits on the host
        self.has_new_rules = False  # its last token has changed its sampler, so the step's further rows are void
        self.acceptance: Acceptance | None = None  # of its drafts
        self.followed_tokens = 0  # that the draft head's vocabulary has seen

        # The rest is the scheduler's.
        self.table: BlockTable | None = None  # while it runs
        self.prefilling: Prefill | None = None
        self.swapped: Checkpoint | None = None
        self.service = self.service_at_start = 0.0  # the work done for it, in decode steps
        self.has_left = False
        self.runs_alone = False  # it was in a step that failed, and may have been the cause

    @property
    def memory(self) -> BlockTable:
        """The table of a sequence that is running."""
        assert self.table
        return self.table

    @property
    @abc.abstractmethod
    def room(self) -> int:
        """The most tokens that may still be drawn."""

    @property
    def is_paused(self) -> bool:
        """Whether its caller wants no token for the moment."""
        return False

    @property
    def is_ending(self) -> bool:
        """Whether `stop_if_cancelled` would return True."""
        return self.is_finished or self.is_dropped

    @abc.abstractmethod
    def draw(self, row: Row) -> int | None:
        """Append the next token to `ids`, and return it, or None if no more are wanted.

        The device is idle meanwhile, so whatever can wait should be left to `on_step_end`.
        """

    def reusable_tokens(self) -> int | None:
        """Return the most tokens that it may take from the prefix cache now, or None if there is no limit."""
        return None

    def replace_drafts(self, drafts: list[int]) -> list[int]:
        """Return what is to be verified in place of the head's drafts. Only a benchmark changes them."""
        return drafts

    @abc.abstractmethod
    def fail(self, error: Exception) -> None:
        """End with an error from one of this sequence's steps."""

    def stop_if_cancelled(self) -> bool:
        """Finish the sequence if its caller has given up, and return whether it is finished."""
        return self.is_ending

    def on_start(self) -> None:  # noqa: B027 - these three are optional
        """The scheduler calls this when it has given this sequence memory."""

    def on_device_busy(self) -> None:  # noqa: B027
        """The engine calls this after it has launched a step, when work on the host delays nothing."""

    def on_step_end(self, seconds: float) -> None:  # noqa: B027
        """The engine calls this after each of its steps, when the next may be running already.

        If the step has finished the sequence, `counters` is complete.
        """
