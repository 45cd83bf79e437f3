"""What a forward pass is told: the batch, the state that goes from block to block, and how to reach the experts."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from ..device import EAGER, GraphBreaks
from ..kernels.matrices import DECODE_ROWS
from ..kernels.scaled import Branch
from ..kernels.sequences import Sequences
from ..kernels.slot_table import Serving
from .cache import LayerCache
from .finder import FileTensor

Operation = Callable[..., torch.Tensor]
Residual = TypeVar("Residual")


class Mode(enum.Enum):
    """The kind of work that a batch is. The scheduler sets it, and it chooses the kernels and the executor."""

    PREFILL = enum.auto()  # a chunk of a prompt, through the GEMMs
    SHORT_PREFILL = enum.auto()  # up to DECODE_ROWS tokens of a prompt, through the decode kernels
    DECODE = enum.auto()  # of each of some replies, its last token and then any drafts to verify

    @classmethod
    def of_chunk(cls, tokens: int) -> Mode:
        """Return the mode of a prefill chunk of so many tokens."""
        return cls.PREFILL if tokens > DECODE_ROWS else cls.SHORT_PREFILL


class Inputs(NamedTuple):
    """A batch's tokens as the model reads them. The tensors are views of one buffer, which takes one copy."""

    sequences: Sequences
    rows: Mapping[FileTensor, torch.Tensor]  # by embedding table: the tokens' rows, as the file's bytes
    tokens: int


class Snapshot(NamedTuple):
    """A point in a batch, or at its end, at which the recurrent state is copied to the host for the prefix cache."""

    tokens: int  # of the batch, before that point
    state: torch.Tensor  # the bytes of the sequence's whole state
    copy: torch.Tensor  # the host's buffer for them


class Routes(NamedTuple):
    """The work of one layer's routed experts. A route is one token's use of one expert."""

    layer: int
    x: torch.Tensor  # [tokens, width]
    ids: torch.Tensor  # [tokens, top_k]
    weights: torch.Tensor  # [tokens, top_k]
    chunk: int  # the kernels are chosen as for this many tokens, of which `x` may be a part


class Pending(Protocol):
    """Work that has been submitted, and whose result is not needed yet."""

    def wait(self) -> torch.Tensor:
        """Return the result, which later work on the device may read. It is called once."""


def wait_for_branch(pending: Pending) -> Branch:
    """As `wait`, for a reader that can sum the experts' rows itself. An executor offers them as `wait_for_rows`."""
    branch: Branch = getattr(pending, "wait_for_rows", pending.wait)()
    return branch


class Ready(NamedTuple):
    """A pending result that needs no more work."""

    result: torch.Tensor

    def wait(self) -> torch.Tensor:
        return self.result


class Executor(Protocol):
    """Computes routed experts, wherever their weights are."""

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        """Start the work. Its result is the weighted sum of each token's experts, as [tokens, width]."""


@dataclass(frozen=True)
class ForwardBatch:
    """A chunk of one sequence, or a decode step of several, with the attention metadata. The runner makes it.

    Kernels read the positions from `inputs`. The host knows only bounds, since one graph serves every position.
    """

    mode: Mode
    inputs: Inputs
    first: int  # no token is before this position
    end: int  # and none is at this one or past it
    experts: Executor
    snapshots: Sequence[Snapshot] = ()
    serving: Serving = Serving.HOST  # of the expert cache's misses, if the batch takes the decode kernels
    chunk: int = 0  # if not 0, kernels are chosen as for so many tokens: a micro-batch's whole chunk, or 1 in a step
    micro_batch: int | None = None  # its number, if it is a part of a decode step
    breaks: GraphBreaks = EAGER
    padding: Callable[[Operation, int], Operation] | None = None  # set while a padded batch is captured; see `unpadded`
    on_routes: Callable[[Routes, ForwardBatch], None] | None = None  # sees each layer's routes, for an expert profile

    def unpadded(self, operation: Operation, columns: int) -> Operation:
        """Wrap an operation that must not see padding, such as one that writes the cache. It returns so many columns.

        In a padded graph the operation is a graph break: it gets the real batch, and the real rows of its tensors.
        """
        return self.padding(operation, columns) if self.padding else operation

    def rows_between_snapshots(self, cache: LayerCache, tokens: int = 0) -> Iterator[tuple[slice, Sequences]]:
        """Yield the batch's real rows in parts, each with its metadata, and copy the layer's state to each snapshot.

        Only the recurrence stops at a snapshot, so one costs no further pass over the weights.
        """
        done, sequences, place = 0, self.inputs.sequences, slice(cache.states[0].offset, cache.states[-1].end)
        tokens = tokens or (self.inputs.tokens if sequences.is_step else self.end - self.first)
        for snapshot in self.snapshots:
            yield slice(done, snapshot.tokens), sequences.after(done)
            snapshot.copy[place].copy_(snapshot.state[place], non_blocking=True)
            done = snapshot.tokens
        if done < tokens:
            yield slice(done, tokens), sequences.after(done)

    def between_snapshots(self, x: torch.Tensor, cache: LayerCache) -> Iterator[tuple[torch.Tensor, Sequences]]:
        """Do as `rows_between_snapshots`, but yield those rows of `x`."""
        for rows, sequences in self.rows_between_snapshots(cache, len(x)):
            yield (x if rows.stop - rows.start == len(x) else x[rows]), sequences


def concatenated(runs: Sequence[torch.Tensor]) -> torch.Tensor:
    """As `torch.cat`, but without a copy if there is only one."""
    return runs[0] if len(runs) == 1 else torch.cat(list(runs))


@dataclass
class State(Generic[Residual]):
    """What a block hands to the next: the residual, and its last branch, which has not been added to that yet."""

    residual: Residual
    pending: Pending | None

    def take_pending(self) -> Pending:
        """Remove the last branch, so that its buffers are freed as soon as it has been waited for."""
        assert self.pending is not None
        pending, self.pending = self.pending, None
        return pending
