"""Checks of attention and its indexer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..gpu import attention, indexer, rope
from ..heads import CACHE_GROUP, HeadNorms, KeyValueCache, RopeTable
from ..hybrids import Indexer, Selection, ring_slots
from ..matrices import DECODE_ROWS
from ..reference import indexer as indexer_reference
from ..tiles import attention_splits, attention_tile, decode_tile
from .check import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE, Case, Check, moved, normal, paired, position, strided

_TOKENS = 5
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class _Heads(Check):
    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype
    coded: bool  # the cache, in 8 bits

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.dtype == torch.float32 else FLOAT16_TOLERANCE

    def _cache(self, rng: np.random.Generator, context: int) -> KeyValueCache:
        shape = (2, self.kv_heads, context, self.size)
        parts = [*torch.empty(shape, dtype=torch.int8 if self.coded else self.dtype)]
        if self.coded:
            parts += torch.empty(*shape[:3], self.size // CACHE_GROUP, dtype=self.dtype)
        cache = KeyValueCache(*parts)
        cache.write(0, *normal(rng, *shape))
        return cache


@dataclass(frozen=True)
class Rope(_Heads):
    pairs: int
    interleaved: bool
    normed: bool
    gated: bool = False
    spare_columns: int = 0

    @classmethod
    def of(
        cls,
        projected: torch.Tensor,
        norms: HeadNorms | None,
        rope_table: RopeTable,
        cache: KeyValueCache,
        start: object,
        gated: bool = False,
    ) -> Check:
        (kv_heads, _, size), columns = cache.keys.shape, projected.shape[1]
        heads = (columns // size - 2 * kv_heads) // (1 + gated), kv_heads, size, cache.dtype, cache.is_coded
        rope_shape = rope_table.cos_sin.shape[2], rope_table.interleaved
        return cls(*heads, *rope_shape, norms is not None, gated, projected.stride(0) - columns)

    def __str__(self) -> str:
        return "rotary positions" + " into 8 bits" * self.coded

    @property
    def tolerance(self) -> float:
        return FLOAT16_TOLERANCE if self.coded else super().tolerance  # a code near a tie may round either way

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        columns, context = ((1 + self.gated) * self.heads + 2 * self.kv_heads) * self.size, 16
        projected = strided(rng, _TOKENS, columns, columns + self.spare_columns)
        norms = HeadNorms(normal(rng, 2, self.size), 0.01) if self.normed else None
        rope_table = RopeTable.build(context, 2 * self.pairs, 100.0, self.interleaved, _HOST)
        arguments = projected, norms, rope_table, self._cache(rng, context), position(9), self.gated
        return paired(
            rope.rotate_and_cache, rope.rotate_and_cache_reference, device, arguments,
            lambda queries, given: [queries, *moved(given[3], _HOST).read(slice(context))],
        )  # fmt: skip


@dataclass(frozen=True)
class Attend(_Heads):
    window: bool
    gate_stride: int = 0
    ratio: int = 0  # with the budget, for sparse attention
    budget: int = 0

    @classmethod
    def of(
        cls,
        queries: torch.Tensor,
        cache: KeyValueCache,
        start: object,
        scale: float,
        gates: torch.Tensor | None = None,
        selection: Selection | None = None,
    ) -> Check:
        (tokens, heads, size), stride = queries.shape, 0 if gates is None else gates.stride(0)
        sparse = (selection.ratio, selection.blocks.shape[1]) if selection else (0, 0)
        return cls(heads, len(cache.keys), size, queries.dtype, cache.is_coded, tokens <= DECODE_ROWS, stride, *sparse)

    def __str__(self) -> str:
        kinds = "sparse " * bool(self.ratio) + "gated " * bool(self.gate_stride)
        return f"{kinds}attention in a {'window' if self.window else 'prompt'}" + " on 8 bits" * self.coded

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        tile = (decode_tile if self.window else attention_tile)(device, self.size, self.dtype == torch.float32)
        # Enough for every loop to come round again.
        tokens, earlier = (
            (2, attention_splits(device) * tile.keys) if self.window else (tile.queries + 3, 2 * tile.keys)
        )
        selection, gates = None, None
        if self.ratio:
            tokens, earlier = 2 if self.window else DECODE_ROWS + 1, (self.budget + 7) * self.ratio + 1
            blocks = [np.sort(rng.permutation(self.budget + 7)[: self.budget]) for _ in range(2)]
            selection = Selection(torch.from_numpy(np.array(blocks, np.int32)), self.ratio)
        if self.gate_stride:
            gates = strided(rng, tokens, 2 * self.heads * self.size, self.gate_stride).unflatten(1, (-1, self.size))
            gates = gates[:, 1::2]
        queries, cache = (
            normal(rng, tokens, self.heads, self.size).to(self.dtype),
            self._cache(rng, earlier + tokens + 9),
        )
        for part in cache:
            if part is not None and part.is_floating_point():
                part[:, -4:] = torch.nan  # as unwritten places may be
        arguments = queries, cache, position(earlier + 5), self.size**-0.5, gates, selection
        return paired(attention.attend, attention.attend_reference, device, arguments)


@dataclass(frozen=True)
class _Indexing(Check):
    heads: int
    size: int
    dtype: torch.dtype
    ratio: int

    def _indexer(self, rng: np.random.Generator, blocks: int, budget: int) -> Indexer:
        """Its keys are small integers, so scores are exact in any order of summing, and often equal."""
        keys = normal(rng, 1, blocks, self.size).round().to(self.dtype)
        ring = normal(rng, ring_slots(self.ratio - 1), self.size)
        return Indexer(HeadNorms(normal(rng, 2, self.size), 0.01), keys, ring, self.ratio, budget)


@dataclass(frozen=True)
class IndexTokens(_Indexing):
    pairs: int
    stride: int

    @classmethod
    def of(cls, projected: torch.Tensor, layer_indexer: Indexer, rope_table: RopeTable, start: object) -> Check:
        size, pairs = layer_indexer.keys.shape[2], rope_table.cos_sin.shape[2]
        return cls(
            projected.shape[1] // size - 1,
            size,
            layer_indexer.keys.dtype,
            layer_indexer.ratio,
            pairs,
            projected.stride(0),
        )

    def __str__(self) -> str:
        return "the indexer's queries and keys"

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.dtype == torch.float32 else FLOAT16_TOLERANCE

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        projected = strided(rng, 5 * self.ratio + 2, (self.heads + 1) * self.size, self.stride)
        rope_table = RopeTable.build(10 * self.ratio, 2 * self.pairs, 100.0, False, _HOST)
        arguments = projected, self._indexer(rng, 10, 1), rope_table, position(3 * self.ratio - 1)
        return paired(
            indexer.index_tokens, indexer_reference.index_tokens, device, arguments,
            lambda queries, given: [queries, given[1].keys, given[1].ring],
        )  # fmt: skip


@dataclass(frozen=True)
class ChooseBlocks(_Indexing):
    budget: int
    window: bool

    @classmethod
    def of(cls, queries: torch.Tensor, layer_indexer: Indexer, *rest: object) -> Check:
        tokens, heads, size = queries.shape
        return cls(heads, size, queries.dtype, layer_indexer.ratio, layer_indexer.budget, tokens <= DECODE_ROWS)

    def __str__(self) -> str:
        return f"the choice of blocks in a {'window' if self.window else 'prompt'}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        (tokens, skipped), blocks = (2, 0) if self.window else (DECODE_ROWS + 1, 5), 9 * self.budget
        queries, end = normal(rng, tokens, self.heads, self.size).round().to(self.dtype), (blocks + 9) * self.ratio
        arguments = queries, self._indexer(rng, blocks + 9, self.budget), position(blocks * self.ratio), skipped, end
        return paired(
            indexer.choose_blocks, indexer_reference.choose_blocks, device, arguments, lambda chosen, _: [chosen.blocks]
        )
