"""Made-up sequences with pages and state of their own, for the checks of the kernels that look at other tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ..expert_shape import address_of
from ..heads import CACHE_GROUP, RING_PAGE, KeyValueCache, ring_pages
from ..sequences import COUNT, PAGE, PAGES, POSITION, STATE, Region, Run, Sequences, regions_of


@dataclass(frozen=True, eq=False)
class SampleSequences(Sequences):
    """All their blocks lie in one tensor: first each one's state, and then the pages, from the last to the first."""

    memory: torch.Tensor = field(kw_only=True)
    lengths: tuple[int, ...] = field(kw_only=True)  # of the runs
    state_bytes: int = field(kw_only=True)

    @classmethod
    def of(cls, runs: Sequence[tuple[int, int]], state_bytes: int = 0, page_bytes: int = 0) -> SampleSequences:
        """Make sequences on the host from each one's position and rows. One is a chunk. All memory holds NaN."""
        pages = [-(-(start + count) // PAGE) for start, count in runs]
        memory = torch.full((len(runs) * state_bytes + sum(pages) * page_bytes,), 0xFF, dtype=torch.uint8)
        end, entries = address_of(memory) + len(memory), []
        for index, (start, count) in enumerate(runs):
            rows = np.zeros((count, PAGES + max(pages)), np.int64)
            rows[:, POSITION], rows[0, COUNT] = start + np.arange(count), count
            rows[:, STATE] = address_of(memory) + index * state_bytes
            rows[:, PAGES : PAGES + pages[index]] = end - page_bytes * np.arange(1, pages[index] + 1)
            end -= pages[index] * page_bytes
            entries.append(rows if len(runs) > 1 else rows[:1])
        table, lengths = torch.from_numpy(np.concatenate(entries)), tuple(count for _, count in runs)
        return cls(table, PAGE, len(runs) > 1, memory=memory, lengths=lengths, state_bytes=state_bytes)

    def with_states(self, rng: np.random.Generator) -> SampleSequences:
        """Fill the states with random floats."""
        floats = self.memory[: len(self.lengths) * self.state_bytes].view(torch.float32)
        floats.copy_(torch.from_numpy(rng.standard_normal(len(floats), np.float32)))
        return self

    def all_runs(self) -> list[Run]:
        return self.runs(sum(self.lengths))

    def states(self, region: Region) -> torch.Tensor:
        """Return a region of every sequence's state."""
        blocks = self.memory[: len(self.lengths) * self.state_bytes].view(len(self.lengths), -1)
        return blocks[:, region.offset : region.offset + region.size].view(region.dtype).unflatten(1, region.shape)

    def copied_to(self, device: torch.device) -> SampleSequences:
        memory, table = self.memory.to(device, copy=True), self.table.to("cpu", copy=True)
        table[:, STATE:] -= address_of(self.memory)
        table[:, STATE:] += address_of(memory)
        return replace(self, table=table.to(device), memory=memory)


def sample_cache(
    kv_heads: int, size: int, dtype: torch.dtype, is_coded: bool = False, window: int = 0, latent: int = 0
) -> KeyValueCache:
    """Lay out a layer's keys and values as a model's are, behind another layer's."""
    page, count = RING_PAGE if window else PAGE, 1 if latent else 2
    tensors = [((kv_heads, page, size), torch.int8 if is_coded else dtype)] * count
    if is_coded:
        tensors += [((kv_heads, page, size // CACHE_GROUP), dtype)] * count
    regions = [region for region in regions_of(tensors, offset=192) for _ in range(2 // count)]
    return KeyValueCache(*regions, window=window, ring=ring_pages(window) if window else 0, latent=latent)


def sequences_for(cache: KeyValueCache, runs: Sequence[tuple[int, int]]) -> SampleSequences:
    """Make sequences that have room for a cache: in their pages, or for a window in their states."""
    if cache.window:
        return SampleSequences.of(runs, state_bytes=cache.keys.offset + cache.ring * cache.page_bytes)
    return SampleSequences.of(runs, page_bytes=cache.keys.offset + cache.page_bytes)
