"""The arguments of the attention kernels, on both backends: the KV cache, the RoPE table, norms and biases."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch

from .sequences import PAGES, STATE, Region, Run

CACHE_GROUP = 32
RING_PAGE = 64  # positions in a page of a window's ring; no tile of keys is longer


def ring_pages(positions: int) -> int:
    """Count the pages that so many consecutive positions may touch."""
    return -(-positions // RING_PAGE) + 1


@dataclass(frozen=True)
class KeyValueCache:
    """One layer's keys and values in a page, each [KV heads, positions, head size]. Unwritten places hold anything.

    With a window, the pages are not the sequence's. They are a *ring* in its state, and the regions are the first's.
    """

    keys: Region
    values: Region
    # For int8 codes: a factor for every CACHE_GROUP of them, in the precision that attention works in.
    key_scales: Region | None = None
    value_scales: Region | None = None
    _: KW_ONLY
    window: int = 0  # positions that a token attends to, with its own
    ring: int = 0  # pages
    latent: int = 0  # if not 0, the values are so many first columns of the keys, and share their regions

    @property
    def value_size(self) -> int:
        return self.latent or self.values.shape[2]

    @property
    def page_bytes(self) -> int:
        """The size of this layer's part of a page."""
        return (self.value_scales or self.values).end - self.keys.offset

    @property
    def is_coded(self) -> bool:
        return self.key_scales is not None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that attention works in."""
        return (self.key_scales or self.keys).dtype

    @property
    def operands(self) -> tuple[int, ...]:
        """The keys' offset, and the distances from there to the other three, which are alike in all layers or 0."""
        others = self.values, self.key_scales, self.value_scales
        return self.keys.offset, *(region.offset - self.keys.offset if region else 0 for region in others)

    @property
    def paging(self) -> tuple[int, int, int]:
        """The positions in a page, and for a window the ring's pages and their size, as `page_address` takes them."""
        return self.keys.shape[1], self.ring, self.page_bytes if self.window else 0

    def first_seen(self, position: int) -> int:
        """Return the first position that the token at `position` attends to."""
        return max(position + 1 - self.window, 0) if self.window else 0

    def paged(self, run: Run) -> Run:
        """Return the run with the pages that hold this layer's rows: the sequence's own, or the ring's in turn."""
        if not self.window:
            return run
        pages = run.entry[STATE] + np.arange(-(-run.end // RING_PAGE)) % self.ring * self.page_bytes
        return run._replace(entry=np.concatenate([run.entry[:PAGES], pages]), page=RING_PAGE)

    def _with_scales(self) -> list[tuple[Region, Region | None]]:
        return [(self.keys, self.key_scales), (self.values, self.value_scales)][: 1 if self.latent else 2]

    def read(self, run: Run, end: int, first: int = 0) -> list[torch.Tensor]:
        """Return a sequence's keys and values in a range as float32 [KV heads, positions, head size]."""
        parts, run = [], self.paged(run)
        for cached, scales in self._with_scales():
            rows = run.read(cached, end, first=first).float()
            if scales:
                rows *= run.read(scales, end, first=first).float().repeat_interleave(CACHE_GROUP, 2)
            parts.append(rows)
        return [parts[0], parts[0][:, :, : self.latent]] if self.latent else parts

    def write(self, run: Run, start: int, *keys_and_values: torch.Tensor) -> None:
        """Store float32 keys and values from position `start` on. A latent cache needs only the keys."""
        run = self.paged(run)
        for heads, (cached, scales) in zip(keys_and_values, self._with_scales(), strict=False):
            if scales:
                groups = heads.unflatten(2, (-1, CACHE_GROUP))
                run.write(scales, start, steps := groups.abs().amax(3) / 127)
                heads = (groups / steps.clamp_min(1e-32)[..., None]).round().flatten(2)
            run.write(cached, start, heads)


@dataclass(frozen=True, eq=False)
class RopeTable:
    cos_sin: torch.Tensor  # float32 [context, 2, pairs]: cosines and sines; later dimensions stay as they are
    interleaved: bool  # pairs are (2j, 2j + 1) rather than (j, j + pairs)

    @staticmethod
    def build(
        context: int,
        dimensions: int,
        base: float,
        interleaved: bool,
        device: torch.device,
        multipliers: torch.Tensor | float = 1.0,
        gain: float = 1.0,
    ) -> RopeTable:
        """The `multipliers` are those of each pair's frequency, and the `gain` is that of the cosines and sines."""
        frequencies = multipliers * base ** -(torch.arange(0, dimensions, 2, dtype=torch.float64) / dimensions)
        angles = torch.arange(context, dtype=torch.float64)[:, None] * frequencies
        cosines, sines = (gain * angles.cos()).float(), (gain * angles.sin()).float()
        return RopeTable(torch.stack([cosines, sines], dim=1).to(device), interleaved)


@dataclass(frozen=True, eq=False)
class HeadNorms:
    weights: torch.Tensor  # float32 [2, head size]: for queries, then for keys
    epsilon: float
    of_values: bool = False  # these are normalised too, without a weight


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """A term of the scaled scores that depends on a key's distance from the token. It is 0 past the table's rows."""

    queries: torch.Tensor  # [tokens, heads, rank], in the dtype that attention works in
    table: torch.Tensor  # [distances, rank], likewise

    def between(self, rows: slice, positions: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Return float32 [heads, tokens, keys] on the host, for some tokens at these positions."""
        distances = positions[:, None] - keys
        by_distance = torch.nn.functional.pad(self.queries[rows].float() @ self.table.float().T, (0, 1))
        index = distances.where((distances >= 0) & (distances < len(self.table)), len(self.table))
        return by_distance.transpose(0, 1).gather(2, index.expand(self.queries.shape[1], -1, -1))
