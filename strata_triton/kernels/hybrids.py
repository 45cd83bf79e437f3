"""The arguments of the hybrid architectures' kernels, on both backends. Tensors are float32 unless noted."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .heads import HeadNorms
from .matrices import DECODE_ROWS, Matrices
from .sequences import Region

DELTA_CHUNK = 32  # tokens; a multiple of those that the delta rule takes together in a prompt, on any card


def ring_slots(reach: int) -> int:
    """A ring holds position p in row p % slots. A verify batch must not overwrite the `reach` rows before it."""
    return reach + DECODE_ROWS


def update_shape(heads: int, size: int) -> tuple[int, int]:
    """A head's update is key | correction | fade, and turns its state into state * fade + outer(key, correction)."""
    return heads, 2 * size + 4


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution of each channel by itself. Rows before position 0 are zeros, whatever the ring holds."""

    taps: torch.Tensor  # [taps, channels], the oldest first
    ring: Region  # [slots, channels]: the latest inputs
    dilation: int = 1


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """A gated delta net between its two projections. Its input's columns are q | k | v | z | b | a."""

    convolution: Convolution  # of q | k | v
    rates: torch.Tensor  # [2, value heads]: A and dt
    norm: torch.Tensor  # [size]
    epsilon: float
    silu_gate: bool  # otherwise a sigmoid
    state: Region  # [value heads, key size, value size]; it counts as zeros at position 0
    updates: torch.Tensor  # [rows, *update_shape]: what a step's drafts would do, at their rows less one
    grouped: bool = False  # neighbouring value heads share a key head; otherwise they take the key heads in turn

    @property
    def run(self) -> int:
        """The number of neighbouring value heads that take one key head."""
        return self.state.shape[0] // self.key_heads if self.grouped else 1

    @property
    def key_heads(self) -> int:
        heads, size, _ = self.state.shape
        return (self.convolution.taps.shape[1] // size - heads) // 2


@dataclass(frozen=True, eq=False)
class DraftUpdates:
    """The pending updates of all a model's delta nets, for the drafts that turn out to be accepted."""

    offsets: torch.Tensor  # int64 [layers]: the floats before each one's region of a sequence's state
    updates: torch.Tensor  # [layers, rows, *update_shape]


@dataclass(frozen=True, eq=False)
class Joining:
    """Pairs each token's embedding with the state of the token before it, for a draft head."""

    norms: torch.Tensor  # [1 + streams, width]: the embedding's, then each residual stream's
    epsilon: float
    ring: Region  # [slots, streams * width]: the latest states


@dataclass(frozen=True, eq=False)
class Indexer:
    """The indexer, which chooses the blocks of positions that sparse attention reads."""

    norms: HeadNorms
    keys: Region  # [1, blocks, size] in the cache's precision, of the blocks that are finished in a page
    ring: Region  # [slots, size]: the latest raw keys
    ratio: int  # positions in a block
    budget: int  # blocks that a token reads

    @property
    def dense_positions(self) -> int:
        """Up to this position, a token reads every position."""
        return (self.budget + 1) * self.ratio - 1


@dataclass(frozen=True, eq=False)
class Selection:
    """The blocks that a chunk's last tokens read, besides their unfinished one. Earlier tokens read everything."""

    blocks: torch.Tensor  # int32 [tokens, budget], ascending; a row holds anything if the budget covers all blocks
    ratio: int


@dataclass(frozen=True, eq=False)
class HyperState:
    """The residual streams of a hyper-connection. The next read writes the last branch in, which saves a pass."""

    values: torch.Tensor  # [tokens, streams, width]
    injections: torch.Tensor  # [tokens, streams], strided: the logits of that write


@dataclass(frozen=True, eq=False)
class Connection:
    """The weights of one hyper-connection."""

    norm: torch.Tensor  # [streams, width]
    epsilon: float
    down: list[Matrices]  # stacked: the low rank's rows, then one for each stream's injection (none at the output)
    up: Matrices
