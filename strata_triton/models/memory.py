"""What a model remembers of a sequence: rows for each position, and recurrent state, which cannot be cut back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from ..kernels.heads import CACHE_GROUP, KeyValueCache
from ..kernels.hybrids import DraftUpdates, ring_slots, updates_shape
from ..support.errors import ArgumentError
from .config import Config

Shape = tuple[int, ...]


class Rows(NamedTuple):
    tensor: torch.Tensor  # [heads, rows, size]
    ratio: int  # row r is written at position (r + 1) * ratio - 1


class Carried(NamedTuple):
    """One operation's recurrent state."""

    tensors: list[torch.Tensor]
    whole: torch.Tensor  # flat, around them
    place: slice  # of that, in all the state


@dataclass(frozen=True)
class Footprint:
    """The memory's shapes, before any of it exists."""

    config: Config
    exact: bool
    coded: bool  # keys and values in 8 bits

    def __post_init__(self) -> None:
        if self.coded and self.config.head_size % CACHE_GROUP:
            raise ArgumentError(
                f"kv 'int8' needs heads of a multiple of {CACHE_GROUP}, but these have {self.config.head_size}; "
                "use kv 'f16'"
            )

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.exact else torch.float16

    @property
    def key_value_rows(self) -> list[tuple[int, torch.dtype]]:
        """The size and type of a row, for each field of a `KeyValueCache`."""
        size = self.config.head_size
        return (
            [(size, torch.int8)] * 2 + [(size // CACHE_GROUP, self.dtype)] * 2
            if self.coded
            else [(size, self.dtype)] * 2
        )

    def mixer_state(self, layer: int) -> list[Shape]:
        config, delta, indexer = self.config, self.config.delta, self.config.indexer
        if delta and config.is_recurrent(layer):
            return [(ring_slots(delta.taps - 1), delta.channels), (delta.heads, delta.size, delta.size)]
        ratio = config.block_ratio(layer)
        return [(ring_slots(ratio - 1), indexer.size)] if indexer and ratio else []

    def ngram_state(self) -> list[Shape]:
        hashing, streams = self.config.ngrams, self.config.streams
        if not (hashing and streams):
            return []
        return [(ring_slots((hashing.taps - 1) * len(hashing.multipliers)), streams.count * self.config.width)]

    def head_state(self) -> list[Shape]:
        config = self.config
        return [(ring_slots(1), config.width * (config.streams.count if config.streams else 1))] * config.has_head

    def recurrent_floats(self) -> int:
        shapes = [shape for layer in range(self.config.blocks) for shape in self.mixer_state(layer)]
        return sum(map(_aligned, shapes + self.ngram_state() + self.head_state()))

    def drafts_shape(self) -> Shape:
        """Of what the delta nets put aside for a window's drafts."""
        delta = self.config.delta
        return (len(delta.layers), *updates_shape(delta.heads, delta.size)) if delta else (0,)

    def bytes_for(self, context: int) -> int:
        config, indexer = self.config, self.config.indexer
        attending = sum(not config.is_recurrent(layer) for layer in range(config.blocks))
        per_token = attending * config.kv_heads * sum(size * dtype.itemsize for size, dtype in self.key_value_rows)
        block_keys = sum(context // ratio * indexer.size for ratio in indexer.ratios.values()) if indexer else 0
        return context * per_token + block_keys * self.dtype.itemsize + 4 * self.recurrent_floats()


def _aligned(shape: Shape) -> int:
    return math.prod(shape) + -math.prod(shape) % 16


class Memory:
    """Layers take their parts of it. It needs no clearing: kernels ignore what lies before position 0."""

    def __init__(self, footprint: Footprint, context: int, device: torch.device) -> None:
        self.footprint, self.context, self._taken = footprint, context, 0
        self.recurrent = torch.zeros(footprint.recurrent_floats(), dtype=torch.float32, device=device)
        self.rows: list[Rows] = []
        updates = self.recurrent.new_zeros(footprint.drafts_shape())
        self.drafted, self._nets = (
            DraftUpdates(self.recurrent, updates.new_zeros(len(updates), dtype=torch.int64), updates),
            0,
        )

    def take_rows(self, heads: int, size: int, dtype: torch.dtype, ratio: int = 1) -> torch.Tensor:
        tensor = self.recurrent.new_empty(heads, max(self.context // ratio, 1), size, dtype=dtype)
        self.rows.append(Rows(tensor, ratio))
        return tensor

    def take_cache(self) -> KeyValueCache:
        heads = self.footprint.config.kv_heads
        return KeyValueCache(*(self.take_rows(heads, *row) for row in self.footprint.key_value_rows))

    def take_state(self, shapes: Sequence[Shape]) -> Carried:
        first, tensors = self._taken, []
        for shape in shapes:
            tensors.append(self.recurrent[self._taken : self._taken + math.prod(shape)].view(shape))
            self._taken += _aligned(shape)
        return Carried(tensors, self.recurrent[first : self._taken], slice(first, self._taken))

    def take_updates(self, state: torch.Tensor) -> torch.Tensor:
        """Room for the drafts of the delta net that has this state."""
        self.drafted.offsets[self._nets], self._nets = int(state.storage_offset()), self._nets + 1
        return self.drafted.updates[self._nets - 1]


class Mark(NamedTuple):
    """A place inside a span at which the recurrent state is to be kept."""

    tokens: int  # of the span, before it
    start: torch.Tensor  # its position, as the span's
    kept: torch.Tensor  # shaped like all the state


Work = Callable[[], None]
# Needs the real tokens: [tokens, columns], their span, and any further rows of theirs -> [tokens, other columns].
Operation = Callable[..., torch.Tensor]


class Sequencer(Protocol):
    """Layers run through it whatever looks at other tokens. All else that they do treats each token by itself."""

    @property
    def decodes(self) -> bool:
        """Whether the tokens are a reply's: one that is certain, and then any drafts."""

    def apply(self, operation: Operation, x: torch.Tensor, columns: int, *more: torch.Tensor) -> torch.Tensor: ...

    def pause(self, work: Callable[[Span], None]) -> None:
        """For work of the host's, which no graph can hold."""

    def beside(self, queued: Work, host: Callable[[Work], None]) -> None:
        """A pause in which the device has work too. `host` gets that, to start when it sees fit."""


class Span(NamedTuple):
    """Tokens that go through the model together."""

    start: torch.Tensor  # int32 on the device: the first one's position
    first: int  # no token is before this position, and none at or past `end`; a graph knows no more than that
    end: int
    marks: Sequence[Mark] = ()
    decodes: bool = False

    def apply(self, operation: Operation, x: torch.Tensor, columns: int, *more: torch.Tensor) -> torch.Tensor:
        return operation(x, self, *more)

    def pause(self, work: Callable[[Span], None]) -> None:
        work(self)

    def beside(self, queued: Work, host: Callable[[Work], None]) -> None:
        host(queued)

    def carry(
        self, state: Carried, operation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], x: torch.Tensor
    ) -> torch.Tensor:
        """operation(x, start), stopped at each mark. The rest of the model need not stop, so a mark costs no pass."""
        if not self.marks:
            return operation(x, self.start)
        results, done, start = [], 0, self.start
        for mark in self.marks:
            results.append(operation(x[done : mark.tokens], start))
            mark.kept[state.place].copy_(state.whole, non_blocking=True)
            done, start = mark.tokens, mark.start
        return torch.cat([*results, operation(x[done:], start)])
