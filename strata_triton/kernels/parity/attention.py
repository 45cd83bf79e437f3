"""Checks of attention and its indexer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..gpu import attention, indexer, rope
from ..heads import RING_PAGE, HeadNorms, KeyValueCache, RelativeBias, RopeTable, ring_pages
from ..hybrids import Indexer, Selection, ring_slots
from ..matrices import DECODE_ROWS
from ..reference import indexer as indexer_reference
from ..sequences import PAGE, Region, Sequences
from ..tiles import attention_splits, attention_tile, decode_tile
from .check import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE, Case, Check, moved, normal, paired, strided
from .memory import SampleSequences, sample_cache, sequences_for

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class CachedHeads(Check):
    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype
    coded: bool  # the cache, in 8 bits
    window: int = field(default=0, kw_only=True)
    latent: int = field(default=0, kw_only=True)

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.dtype == torch.float32 else FLOAT16_TOLERANCE

    def _cache(self, rng: np.random.Generator, runs: list[tuple[int, int]]) -> tuple[KeyValueCache, SampleSequences]:
        """Make a cache that is filled up to the runs' ends. Its other places hold NaN, as unwritten ones may."""
        cache = sample_cache(self.kv_heads, self.size, self.dtype, self.coded, self.window, self.latent)
        if self.window:
            cache = replace(cache, ring=ring_pages(self.window + max(count for _, count in runs)))
        sequences = sequences_for(cache, runs)
        for run in sequences.all_runs():
            first = cache.first_seen(run.start)
            cache.write(run, first, *normal(rng, 2, self.kv_heads, run.end - first, self.size))
        return cache, sequences


@dataclass(frozen=True)
class Rope(CachedHeads):
    pairs: int
    interleaved: bool
    normed: bool
    gated: bool = False
    spare_columns: int = 0
    keys_as_values: bool = False
    norms_values: bool = False

    @classmethod
    def of(
        cls,
        projected: torch.Tensor,
        norms: HeadNorms | None,
        rope_table: RopeTable,
        cache: KeyValueCache,
        sequences: Sequences,
        gated: bool = False,
        keys_as_values: bool = False,
    ) -> Check:
        (kv_heads, _, size), columns = cache.keys.shape, projected.shape[1]
        query_heads = (columns // size - (2 - keys_as_values) * kv_heads) // (1 + gated)
        return cls(
            query_heads, kv_heads, size, cache.dtype, cache.is_coded, rope_table.cos_sin.shape[2],
            rope_table.interleaved, norms is not None, gated, projected.stride(0) - columns, keys_as_values,
            bool(norms and norms.of_values), window=cache.window,
        )  # fmt: skip

    def __str__(self) -> str:
        return "rotary positions" + " into 8 bits" * self.coded

    @property
    def tolerance(self) -> float:
        return FLOAT16_TOLERANCE if self.coded else super().tolerance  # a code near a tie may round either way

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        columns = ((1 + self.gated) * self.heads + (2 - self.keys_as_values) * self.kv_heads) * self.size
        projected = strided(rng, 5, columns, columns + self.spare_columns)
        norms = HeadNorms(normal(rng, 2, self.size), 0.01, self.norms_values) if self.normed else None
        rope_table = RopeTable.build(PAGE + 1, 2 * self.pairs, 100.0, self.interleaved, _HOST)
        cache, sequences = self._cache(rng, [(PAGE - 2, 3), (9, 2)])

        def outcome(queries: torch.Tensor, given: Sequence[Any]) -> list[torch.Tensor]:
            on_host = moved(given[4], _HOST)
            cached = [cache.read(run, run.end, cache.first_seen(run.start)) for run in on_host.all_runs()]
            return [queries, *(part[:, -9:] for parts in cached for part in parts)]

        arguments = projected, norms, rope_table, cache, sequences, self.gated, self.keys_as_values
        return paired(rope.rotate_and_cache, rope.rotate_and_cache_reference, device, arguments, outcome)


@dataclass(frozen=True)
class Attend(CachedHeads):
    is_decode: bool
    gate_stride: int = 0
    ratio: int = 0  # with the budget, for sparse attention
    budget: int = 0
    gate_pitch: int = 2  # in heads
    sink_offset: int | None = None  # of the sinks from an aligned address, in floats
    relative: tuple[int, int] | None = None  # the shape of its table

    @classmethod
    def of(
        cls,
        queries: torch.Tensor,
        cache: KeyValueCache,
        sequences: Sequences,
        scale: float,
        gates: torch.Tensor | None = None,
        selection: Selection | None = None,
        sinks: torch.Tensor | None = None,
        relative: RelativeBias | None = None,
    ) -> Check:
        tokens, heads, size = queries.shape
        stride, pitch = (0, 2) if gates is None else (gates.stride(0), gates.stride(1) // size)
        sparse = (selection.ratio, selection.blocks.shape[1]) if selection else (0, 0)
        return cls(
            heads, cache.keys.shape[0], size, queries.dtype, cache.is_coded, sequences.is_decode(tokens), stride,
            *sparse, pitch, None if sinks is None else int(sinks.storage_offset()) % 4,
            (len(relative.table), relative.table.shape[1]) if relative else None, window=cache.window,
            latent=cache.latent,
        )  # fmt: skip

    def __str__(self) -> str:
        kinds = {"sparse": self.ratio, "gated": self.gate_stride, "windowed": self.window, "latent": self.latent}
        words = "".join(f"{kind} " for kind, is_so in kinds.items() if is_so)
        return f"{words}attention in a {'decode step' if self.is_decode else 'prompt'}" + " on 8 bits" * self.coded

    def _lengths(self, device: torch.device) -> tuple[int, int]:
        """Return the tokens, and the positions before them: enough for every loop to come round again."""
        exact, reach = self.dtype == torch.float32, self.window + (self.relative[0] if self.relative else 0)
        if self.ratio:
            return 3 if self.is_decode else DECODE_ROWS + 1, (self.budget + 7) * self.ratio + 1
        if self.is_decode:
            return 3, max(attention_splits(device) * decode_tile(device, self.size, exact).keys, reach + 2 * RING_PAGE)
        tile = attention_tile(device, self.size, exact)
        return tile.queries + 3, PAGE - tile.keys + reach

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        (tokens, earlier), selection, gates, relative = self._lengths(device), None, None, None
        if self.ratio:
            blocks = [np.sort(rng.permutation(self.budget + 7)[: self.budget]) for _ in range(3)]
            selection = Selection(torch.from_numpy(np.array(blocks, np.int32)), self.ratio)
        if self.gate_stride:
            gates = strided(rng, tokens, self.gate_pitch * self.heads * self.size, self.gate_stride)
            gates = gates.unflatten(1, (-1, self.size))[:, self.gate_pitch - 1 :: self.gate_pitch]
        sinks = None if self.sink_offset is None else 3 + normal(rng, tokens, self.sink_offset + self.heads)
        if self.relative:
            table = normal(rng, *self.relative) / self.relative[1] ** 0.5
            relative = RelativeBias(
                normal(rng, tokens, self.heads, self.relative[1]).to(self.dtype), table.to(self.dtype)
            )
        queries = normal(rng, tokens, self.heads, self.size).to(self.dtype)
        cache, sequences = self._cache(rng, [(earlier + 5, 2), (3, 1)] if self.is_decode else [(earlier + 5, tokens)])

        def with_offset_sinks(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            return lambda *given: attend(
                *given[:6], None if sinks is None else given[6][:, self.sink_offset :], given[7]
            )

        arguments = queries, cache, sequences, self.size**-0.5, gates, selection, sinks, relative
        return paired(
            with_offset_sinks(attention.attend), with_offset_sinks(attention.attend_reference), device, arguments
        )


@dataclass(frozen=True)
class _Indexing(Check):
    heads: int
    size: int
    dtype: torch.dtype
    ratio: int

    def _indexer(
        self, rng: np.random.Generator, runs: list[tuple[int, int]], budget: int
    ) -> tuple[Indexer, SampleSequences]:
        """Its keys are small integers, so scores are exact in any order of summing, and often equal."""
        keys = Region(64, (1, -(-PAGE // self.ratio), self.size), self.dtype)
        ring = Region(128, (ring_slots(self.ratio - 1), self.size))
        sequences = SampleSequences.of(runs, ring.end, keys.end).with_states(rng)
        for run in sequences.all_runs():
            run.write(keys, 0, normal(rng, 1, run.end // self.ratio, self.size).round(), self.ratio)
        return Indexer(HeadNorms(normal(rng, 2, self.size), 0.01), keys, ring, self.ratio, budget), sequences


@dataclass(frozen=True)
class IndexTokens(_Indexing):
    pairs: int
    stride: int

    @classmethod
    def of(cls, projected: torch.Tensor, layer_indexer: Indexer, rope_table: RopeTable, sequences: Sequences) -> Check:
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
        projected = strided(rng, DECODE_ROWS + 3, (self.heads + 1) * self.size, self.stride)
        rope_table = RopeTable.build(PAGE + DECODE_ROWS, 2 * self.pairs, 100.0, False, _HOST)
        layer, sequences = self._indexer(rng, [(PAGE - 3, DECODE_ROWS), (3 * self.ratio - 1, 3)], 1)

        def outcome(queries: torch.Tensor, given: Sequence[Any]) -> list[torch.Tensor]:
            runs = (on_host := moved(given[3], _HOST)).all_runs()
            keys = [run.read(layer.keys, run.end // self.ratio, self.ratio)[:, -4:] for run in runs]
            return [queries, *keys, on_host.states(layer.ring)]

        arguments = projected, layer, rope_table, sequences
        return paired(indexer.index_tokens, indexer_reference.index_tokens, device, arguments, outcome)


@dataclass(frozen=True)
class ChooseBlocks(_Indexing):
    budget: int
    is_decode: bool

    @classmethod
    def of(cls, queries: torch.Tensor, layer_indexer: Indexer, sequences: Sequences, *rest: object) -> Check:
        tokens, heads, size = queries.shape
        return cls(heads, size, queries.dtype, layer_indexer.ratio, layer_indexer.budget, sequences.is_decode(tokens))

    def __str__(self) -> str:
        return f"the choice of blocks in a {'decode step' if self.is_decode else 'prompt'}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        (tokens, dense), start = (3, 0) if self.is_decode else (DECODE_ROWS + 1, 5), 9 * self.budget * self.ratio
        runs = [(start, 2), (2 * self.budget * self.ratio, 1)] if self.is_decode else [(start, tokens)]
        queries = normal(rng, tokens, self.heads, self.size).round().to(self.dtype)
        arguments = queries, *self._indexer(rng, runs, self.budget), dense, start + 9 * self.ratio
        return paired(
            indexer.choose_blocks, indexer_reference.choose_blocks, device, arguments, lambda chosen, _: [chosen.blocks]
        )
