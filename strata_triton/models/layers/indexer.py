"""The indexer of sparse attention, which chooses the blocks of positions that each token attends to."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...kernels import hybrids
from ...kernels.heads import HeadNorms
from ..batch import ForwardBatch, Mode, concatenated
from ..cache import Cache, CacheFormat, CacheSpec, RowSpec
from ..config import Config
from ..finder import TensorFinder
from .base import Layer, Scratch
from .rope import Rope


class IndexerSizes(NamedTuple):
    ratio: int  # positions in a block
    heads: int
    size: int  # of a head
    top_k: int  # positions that a token attends to, besides its own unfinished block


class Indexer(Layer):
    """It keeps one key for each finished block. Its projections are part of the attention layer's own matmul."""

    scratch = Scratch(scores=4)

    def __init__(self, finder: TensorFinder, config: Config, layer: int, rope: Rope, sizes: IndexerSizes) -> None:
        prefix = f"blk.{layer}.indexer."
        self.projections = [
            finder.one(f"{prefix}q_proj", sizes.heads * sizes.size, config.width),
            finder.one(f"{prefix}k_proj", sizes.size, config.width),
        ]
        self.tensors = [finder.one(f"{prefix}q_norm", sizes.size), finder.one(f"{prefix}k_norm", sizes.size)]
        self._epsilon, self._rope, self._sizes = config.epsilon, rope, sizes

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        ratio, _, size, _ = self._sizes
        return CacheSpec([RowSpec(1, size, form.dtype, ratio)], states=[(hybrids.ring_slots(ratio - 1), size)])

    def load(self, context: int) -> None:
        self._norms = HeadNorms(self.backend.load_floats(*self.tensors), self._epsilon)

    def _operands(self, cache: Cache) -> hybrids.Indexer:
        (block_keys,), (recent_keys,), ratio = cache[self].rows, cache[self].states, self._sizes.ratio
        return hybrids.Indexer(self._norms, block_keys, recent_keys, ratio, self._sizes.top_k // ratio)

    def write_keys(self, projected: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        """Add the batch's keys to the cache, and return its queries."""
        operands, queries = self._operands(cache), []
        for rows, sequences in batch.between_snapshots(projected, cache[self]):
            queries.append(self.backend.kernels.index_tokens(rows, operands, self._rope.values, sequences))
        return concatenated(queries)

    def forward(self, projected: torch.Tensor, batch: ForwardBatch, cache: Cache) -> hybrids.Selection | None:
        """Return each token's blocks, or None while the context is so short that every token attends to all of it."""
        queries, operands = self.write_keys(projected, batch, cache), self._operands(cache)
        if batch.end <= operands.dense_positions:
            return None
        dense_tokens = max(operands.dense_positions - batch.first, 0) if batch.mode is Mode.PREFILL else 0
        return self.backend.kernels.choose_blocks(queries, operands, batch.inputs.sequences, dense_tokens, batch.end)
