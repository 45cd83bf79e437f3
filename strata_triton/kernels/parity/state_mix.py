"""Checks of the kernels of a model that mixes its states, and that convolves and clips its heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..clipped_heads import ClippedHeads, Projections
from ..gpu import clipped_heads, projections, short_convolution, state_mix
from ..gpu.cast import Activations
from ..gpu.dense_rows import stacked_tile
from ..heads import CACHE_GROUP, RING_PAGE, KeyValueCache, ring_pages
from ..hybrids import Convolution, ring_slots
from ..matrices import DECODE_ROWS, pad_to_groups
from ..reference import clipped_heads as heads_reference
from ..reference import state_mix as mix_reference
from ..scaled import Branch
from ..sequences import PAGE, Region, Sequences, regions_of
from ..state_mix import LoopControl, Mix, Slots, States
from ..tiles import uses_fragments
from ..tuning.problems import TOLERANCE
from .activations import random_branch, routing_of
from .check import DECODE_TOKENS, FLOAT16_TOLERANCE, FLOAT32_TOLERANCE, Case, Check, moved, normal, paired
from .memory import SampleSequences
from .weights import RepeatedRows

_HOST = torch.device("cpu")
_STEP = [(PAGE - 2, 5), (0, 2), (1, 1)]  # each sequence's position and rows
_CHUNK = [(PAGE - 2, 69)]  # of several tiles, whose last rows overwrite those that its first read from a ring


def _tokens(runs: Sequence[tuple[int, int]]) -> int:
    return sum(count for _, count in runs)


def _convolution(rng: np.random.Generator, taps: int, channels: int) -> Convolution:
    return Convolution(normal(rng, taps, channels) / taps**0.5, Region(64, (ring_slots(taps - 1), channels)))


@dataclass(frozen=True)
class ConvolveBranch(Check):
    channels: int
    taps: int

    @classmethod
    def of(cls, x: torch.Tensor, convolution: Convolution, sequences: object) -> Check:
        return cls(x.shape[1], len(convolution.taps))

    def __str__(self) -> str:
        return "convolution of a branch"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        convolution = _convolution(rng, self.taps, self.channels)
        sequences = SampleSequences.of(_CHUNK, convolution.ring.end).with_states(rng)
        return paired(
            short_convolution.convolve_branch, mix_reference.convolve_branch, device,
            (normal(rng, _tokens(_CHUNK), self.channels), convolution, sequences),
            lambda out, given: [out, given[2].states(convolution.ring)],
        )  # fmt: skip


@dataclass(frozen=True)
class MixStates(Check):
    width: int
    inputs: int
    dtype: torch.dtype  # of the stored states
    taps: int = 0  # of a step's convolution
    routing: tuple[int, int] = 0, 0
    has_queries: bool = True
    rank: int = 0  # of a loop's control
    is_decode: bool = False  # which only that control depends on
    most: tuple[int, int] = 4, 2  # stored states and messages

    @classmethod
    def of(
        cls, states: States, branch: Branch, convolution: Convolution | None, mix: Mix, slots: Slots,
        sequences: Sequences, chunk: int = 0,
    ) -> Check:  # fmt: skip
        (_, tokens, width), taps = states.stored.shape, len(convolution.taps) if convolution else 0
        control = (mix.control.down.shape[2], (chunk or tokens) <= DECODE_ROWS) if mix.control else (0, False)
        has_queries = mix.queries is not None
        form = states.stored.dtype, taps, routing_of(branch), has_queries
        return cls(width, len(mix.norms), *form, *control, state_mix.most_states(slots))

    def __str__(self) -> str:
        return "mix of states" + " under a loop's control" * bool(self.rank)

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.dtype == torch.float32 else FLOAT16_TOLERANCE

    def _mix(self, rng: np.random.Generator) -> Mix:
        inputs, width, rank, control = self.inputs, self.width, self.rank, None
        if rank:
            down = normal(rng, inputs, 2 * width, rank) / (2 * width) ** 0.5
            up = normal(rng, inputs, 2, width, rank) / rank**0.5
            control = LoopControl(normal(rng, inputs, width), down.to(self.dtype), up.to(self.dtype))
        return Mix(normal(rng, inputs, width) if self.has_queries else None, normal(rng, inputs, width), 0.01, control)

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        """Mix twice: as a loop's pass restarts, and then with a new open state and the most stored ones."""
        runs = _STEP if self.taps or self.is_decode else [(0, 21)]
        tokens, convolution = _tokens(runs), _convolution(rng, self.taps or 1, self.width)
        sequences = SampleSequences.of(runs, convolution.ring.end).with_states(rng)
        states = States(
            normal(rng, sum(self.most) + 3, tokens, self.width).to(self.dtype), normal(rng, tokens, self.width)
        )
        branch, chunk = random_branch(rng, tokens, self.width, *self.routing), 1 if self.is_decode else 64
        arguments = states, branch, convolution if self.taps else None, self._mix(rng), sequences

        def twice(mix_states: Any) -> Any:
            def run(states: States, branch: Branch, taps: Convolution | None, mix: Mix, given: SampleSequences) -> Any:
                stored, messages = self.most
                restart = Slots(stored - 2, 2, messages, 2, messages - 1, True, messages + 1)
                x, inputs = mix_states(states, branch, taps, mix, restart, given, chunk)
                later = Slots(stored, 2, messages, 2, messages)
                y, others = mix_states(replace(states, open=None), branch, taps, mix, later, given, chunk)
                return [x, *inputs, y, *others, states.stored.float(), given.states(convolution.ring)]

            return run

        kernel, reference = twice(state_mix.mix_states), twice(state_mix.mix_states_reference)
        return paired(kernel, reference, device, arguments, lambda results, given: results)


@dataclass(frozen=True)
class ClipHeads(Check):
    heads: int
    kv_heads: int
    size: int
    rank: int
    taps: int
    dtype: torch.dtype
    coded: bool  # the cache, in 8 bits
    has_window: bool
    has_token_taps: bool
    is_decode: bool

    @classmethod
    def of(
        cls, projected: Projections, heads: ClippedHeads, cache: KeyValueCache, sequences: Sequences, history: object
    ) -> Check:
        (count, rank), (kv_heads, _, size), (tokens, columns) = (
            heads.relative_scales.shape, cache.keys.shape, projected.keys.shape
        )  # fmt: skip
        form = cache.dtype, cache.is_coded, cache.window > 0, columns > kv_heads * size, sequences.is_decode(tokens)
        return cls(count, kv_heads, size, rank, heads.taps.shape[1], *form)

    def __str__(self) -> str:
        return "clipped heads" + " into 8 bits" * self.coded

    @property
    def tolerance(self) -> float:
        is_exact = self.dtype == torch.float32 and not self.coded  # a code near a tie may round either way
        return FLOAT32_TOLERANCE if is_exact else FLOAT16_TOLERANCE

    def _cache(self, ring: Region, runs: list[tuple[int, int]]) -> tuple[KeyValueCache, SampleSequences]:
        page = RING_PAGE if self.has_window else PAGE
        tensors = [((self.kv_heads, page, self.size), torch.int8 if self.coded else self.dtype)] * 2
        tensors += [((self.kv_heads, page, self.size // CACHE_GROUP), self.dtype)] * (2 * self.coded)
        keys, values, *scales = regions_of(tensors, ring.end)
        cache = KeyValueCache(keys, values, scales[0], scales[1]) if scales else KeyValueCache(keys, values)
        if not self.has_window:
            return cache, SampleSequences.of(runs, ring.end, ring.end + cache.page_bytes)
        cache = replace(cache, window=70, ring=ring_pages(70))
        return cache, SampleSequences.of(runs, ring.end + cache.ring * cache.page_bytes)

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        runs, channels = _STEP if self.is_decode else _CHUNK, self.kv_heads * self.size
        ring, tokens = Region(64, (2, ring_slots(self.taps - 1), channels)), _tokens(runs)
        cache, sequences = self._cache(ring, runs)
        sequences.states(ring).copy_(normal(rng, len(runs), *ring.shape))
        scales = normal(rng, self.heads, self.size), normal(rng, self.heads, self.rank)
        taps = normal(rng, 2, self.taps, channels) / self.taps**0.5
        clips = self.size**0.5, self.rank**0.5  # about half of the queries are longer
        heads = ClippedHeads(*scales, *clips, 0.3, 2.0, taps, 0.2, ring, 0.01)
        queries = normal(rng, tokens, self.heads * (2 * self.size + self.rank + 1))
        keys, values = normal(rng, 2, tokens, channels + self.has_token_taps * self.kv_heads * self.taps)

        def through(clip_and_cache: Any) -> Any:
            return lambda heads, given, *projected: clip_and_cache(Projections(*projected), heads, cache, given, given)

        def outcome(results: Sequence[torch.Tensor], given: Sequence[Any]) -> list[torch.Tensor]:
            on_host = moved(given[1], _HOST)
            cached = zip(*(cache.read(run, run.end, run.start) for run in on_host.all_runs()), strict=True)
            return [*results, on_host.states(ring), *(torch.cat(parts, 1) for parts in cached)]

        kernel, reference = through(clipped_heads.clip_and_cache), through(heads_reference.clip_and_cache)
        return paired(kernel, reference, device, (heads, sequences, queries, keys, values), outcome)


@dataclass(frozen=True)
class Projected(Check):
    parts: tuple[tuple[str, int, int, int], ...]  # each one's type and rows, and its result's stride and misalignment
    columns: int
    exact: bool

    @classmethod
    def of(cls, given: Sequence[projections.Projection], exact: bool) -> Check:
        parts = [(part.kind.name, part.rows, out.stride(0), int(out.storage_offset()) % 4) for _, part, out in given]
        in_float32 = not stacked_tile([part for _, part, _ in given], exact).takes_fragments
        return cls(tuple(parts), given[0].weights.columns, in_float32)

    def __str__(self) -> str:
        return f"dense {', '.join(f'{name} {rows}' for name, rows, *_ in self.parts)} x {self.columns}"

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.exact else TOLERANCE

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        inputs = normal(rng, len(self.parts), DECODE_TOKENS, self.columns)
        drawn = [RepeatedRows([name], (1, rows, self.columns), rng) for name, rows, *_ in self.parts]

        def kernels() -> Sequence[torch.Tensor]:
            given = []
            for x, matrix, (_, rows, stride, offset) in zip(inputs, drawn, self.parts, strict=True):
                out = torch.full((len(x), stride), torch.nan, dtype=torch.float32, device=device)
                rows_in = Activations(pad_to_groups(x).to(device, copy=True))
                given.append(projections.Projection(rows_in, matrix.on(device)[0], out[:, offset : offset + rows]))
            projections.project_together(given, self.exact)
            return [projection.out for projection in given]

        return Case(kernels, lambda: [matrix.times(x) for matrix, x in zip(drawn, inputs, strict=True)])


STATE_MIX_CHECK_OF: dict[object, type[Check]] = {
    short_convolution.convolve_branch: ConvolveBranch,
    state_mix.mix_states: MixStates,
    clipped_heads.clip_and_cache: ClipHeads,
    projections.project_together: Projected,
}


def state_mix_checks(
    width: int,
    heads: tuple[int, int, int],
    routing: tuple[int, int],
    device: torch.device,
    dtype: torch.dtype = torch.float16,
) -> list[Check]:
    """Return a check of each of these kernels in a decode step and in a prefill chunk."""
    rank, inner, channels = min(width // 8, 64), 2 * heads[0] * heads[2], heads[1] * heads[2]
    parts = ("Q8_0", inner, inner + 8, 0), ("Q8_0", channels, channels, 0), ("BF16", 8, inner + 8, 0)
    return [
        Projected(parts, width, dtype == torch.float32 or not uses_fragments(device)),
        ConvolveBranch(width, 4),
        MixStates(width, 1, dtype),
        MixStates(width, 3, dtype, 4, routing),
        MixStates(width, 3, dtype, 4, routing, rank=rank, is_decode=True),
        MixStates(width, 1, dtype, rank=rank),
        ClipHeads(*heads, 16, 4, dtype, coded=False, has_window=True, has_token_taps=False, is_decode=False),
        ClipHeads(*heads, 16, 4, dtype, coded=True, has_window=False, has_token_taps=True, is_decode=True),
    ]
