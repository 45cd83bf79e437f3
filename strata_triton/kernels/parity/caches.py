"""Checks of the kernels around a latent cache and a window's ring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..gpu import latent, window
from ..heads import RING_PAGE, KeyValueCache, RopeTable
from ..matrices import DECODE_ROWS, Matrices
from ..reference import latent as latent_reference
from ..reference import window as window_reference
from ..sequences import PAGE, Region, Sequences
from ..tuning.problems import TOLERANCE
from .attention import CachedHeads
from .check import DECODE_TOKENS, FLOAT16_TOLERANCE, FLOAT32_TOLERANCE, Case, Check, moved, normal, paired
from .memory import SampleSequences
from .weights import RepeatedRows

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class HeadMatmul(Check):
    kind: str
    heads: int
    rows: int  # of a head
    columns: int
    pitch: int
    out_pitch: int
    dtype: torch.dtype  # of the result
    exact: bool
    is_decode: bool

    @classmethod
    def of(cls, x: torch.Tensor, weights: Matrices, out: torch.Tensor, exact: bool, chunk: int = 0) -> Check:
        tokens, heads, pitch = x.shape
        sizes = heads, weights.rows // heads, weights.columns, pitch, out.shape[1] // heads
        return cls(weights.kind.name, *sizes, out.dtype, exact, (chunk or tokens) <= DECODE_ROWS)

    def __str__(self) -> str:
        batch = "decode step" if self.is_decode else "prompt"
        return f"{self.kind} {self.rows} x {self.columns} for each head in a {batch}"

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.exact else TOLERANCE

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        x = normal(rng, DECODE_TOKENS if self.is_decode else 67, self.heads, self.pitch)
        matrix = RepeatedRows([self.kind], (1, self.heads * self.rows, self.columns), rng)
        (weights,) = matrix.on(device)

        def kernels() -> Sequence[torch.Tensor]:
            out = torch.zeros(len(x), self.heads * self.out_pitch, dtype=self.dtype, device=device)
            latent.head_matmul(x.to(device), weights, out, self.exact, int(self.is_decode))
            return [out]

        def reference() -> Sequence[torch.Tensor]:
            results = latent_reference.head_matmul(x.double(), matrix.values()[0][0][matrix.picks])
            return [torch.nn.functional.pad(results, (0, self.out_pitch - self.rows)).flatten(1)]

        return Case(kernels, reference)


@dataclass(frozen=True)
class LatentRope(CachedHeads):
    pitch: int  # of a query head
    stride: int  # of the latents
    offset: int  # of them from an aligned address, in floats

    @classmethod
    def of(
        cls, projected: torch.Tensor, latents: torch.Tensor, rope_table: RopeTable, cache: KeyValueCache, *rest: object
    ) -> Check:
        heads = projected.shape[1], 1, cache.keys.shape[2], cache.dtype, cache.is_coded
        return cls(
            *heads, projected.shape[2], latents.stride(0), int(latents.storage_offset()) % 4, latent=cache.latent
        )

    def __str__(self) -> str:
        return "rotary positions of a latent" + " into 8 bits" * self.coded

    @property
    def tolerance(self) -> float:
        return FLOAT16_TOLERANCE if self.coded else super().tolerance  # a code near a tie may round either way

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        rope_table = RopeTable.build(PAGE + 1, self.size - self.latent, 100.0, True, _HOST)
        cache, sequences = self._cache(rng, [(PAGE - 2, 3), (9, 2)])
        queries = torch.zeros(5, self.heads, self.size, dtype=self.dtype)

        def with_offset_latents(rotate: Any) -> Any:
            return lambda projected, rows, *rest: rotate(projected, rows[:, self.offset :][:, : self.size], *rest)

        def outcome(_: None, given: Sequence[Any]) -> list[torch.Tensor]:
            on_host = moved(given[4], _HOST)
            return [given[5], *(cache.read(run, run.end)[0][:, -9:] for run in on_host.all_runs())]

        arguments = normal(rng, 5, self.heads, self.pitch), normal(rng, 5, self.stride), rope_table, cache, sequences
        sides = map(with_offset_latents, (latent.rotate_and_cache_latent, latent_reference.rotate_and_cache_latent))
        return paired(next(sides), next(sides), device, (*arguments, queries), outcome)


@dataclass(frozen=True)
class CopyWindow(Check):
    page_bytes: int

    @classmethod
    def of(cls, cache: KeyValueCache, *rest: object) -> Check:
        return cls(cache.page_bytes)

    def __str__(self) -> str:
        return "the copy of a window"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        half = (1, RING_PAGE, self.page_bytes // RING_PAGE // 2)
        keys, values = (Region(64 + offset, half, torch.uint8) for offset in (0, self.page_bytes // 2))
        cache = KeyValueCache(keys, values, window=2 * RING_PAGE, ring=3)
        ring = Region(64, (cache.ring, self.page_bytes), torch.uint8)
        sequences = SampleSequences.of([(RING_PAGE + 1, 1)], ring.end).with_states(rng)
        longer = torch.from_numpy(rng.integers(256, size=(5, self.page_bytes), dtype=np.uint8))

        def there_and_back(copy: Any) -> Any:
            def run(sequences: Sequences, longer: torch.Tensor) -> None:
                copy(cache, sequences, longer, False)
                copy(cache, sequences.after(5 * RING_PAGE), longer, True)

            return run

        return paired(
            there_and_back(window.copy_window), there_and_back(window_reference.copy_window), device,
            (sequences, longer), lambda _, given: [given[0].states(ring), given[1]],
        )  # fmt: skip
