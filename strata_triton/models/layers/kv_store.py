"""Where an attention layer keeps its keys and values: in the sequence's pages, or for a window in a ring."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ...kernels.heads import CACHE_GROUP, RING_PAGE, KeyValueCache, ring_pages
from ...kernels.sequences import Sequences, regions_of
from ...support.errors import ArgumentError
from ..batch import ForwardBatch
from ..cache import Cache, CacheFormat, CacheSpec, RowSpec, Shape, StateSpec
from .base import Layer, Scratch


class KeyValueStore(Layer):
    """A ring lies in the recurrent state, so the prefix cache and swapping treat it as they do a delta net's."""

    def __init__(self, heads: int, size: int, window: int = 0, states: Sequence[Shape] = (), latent: int = 0) -> None:
        """The `states` are further rings of the layer's, and come first in its cache. `latent` is `KeyValueCache`'s."""
        self._heads, self._size, self._window, self._states, self._latent = heads, size, window, states, latent
        if window:
            self.scratch = Scratch(mixer=2 * 4 * heads * size)

    def _row_specs(self, form: CacheFormat) -> list[RowSpec]:
        heads, size, count = self._heads, self._size, 1 if self._latent else 2
        if not form.int8:
            return [RowSpec(heads, size, form.dtype)] * count
        if size % CACHE_GROUP or self._latent % CACHE_GROUP:
            raise ArgumentError(
                f"kv 'int8' needs heads of a multiple of {CACHE_GROUP}, but these have {size}; use kv 'f16'"
            )
        return [RowSpec(heads, size, torch.int8)] * count + [RowSpec(heads, size // CACHE_GROUP, form.dtype)] * count

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        rows = self._row_specs(form)
        if not self._window:
            return CacheSpec(rows, self._states, only_rings=True)
        first_page = [StateSpec((heads, RING_PAGE, size), dtype) for heads, size, dtype, _ in rows]
        other_pages = StateSpec((ring_pages(self._window) - 1, regions_of(first_page)[-1].end), torch.uint8)
        return CacheSpec(states=[*self._states, *first_page, other_pages], only_rings=True)

    def _kv(self, cache: Cache) -> KeyValueCache:
        rows, states, _ = cache[self]
        if self._window:
            page = states[len(self._states) : -1]
            return KeyValueCache(*page, window=self._window, ring=ring_pages(self._window))
        if self._latent:
            return KeyValueCache(*(region for region in rows for _ in range(2)), latent=self._latent)
        return KeyValueCache(*rows)

    def parts(self, batch: ForwardBatch, cache: Cache) -> Iterator[tuple[slice, KeyValueCache, Sequences]]:
        """Yield the rows of an unpadded batch in parts, each with the cache that it must write and attend to."""
        kv = self._kv(cache)
        if not cache[self].states:
            yield slice(None), kv, batch.inputs.sequences
            return
        for rows, sequences in batch.rows_between_snapshots(cache[self]):
            tokens = rows.stop - rows.start
            if not kv.window or sequences.is_step or kv.window + tokens - 1 <= kv.ring * RING_PAGE:
                yield rows, kv, sequences
                continue
            # The chunk would overwrite keys that its first tokens need, so it works in a longer ring.
            pages = ring_pages(kv.window + tokens)
            longer = torch.empty(pages, kv.page_bytes, dtype=torch.uint8, device=self.backend.device)
            self.backend.kernels.copy_window(kv, sequences, longer, False)
            yield rows, replace(kv, ring=pages), sequences.with_state_at(longer, -kv.keys.offset)
            self.backend.kernels.copy_window(kv, sequences.after(tokens), longer, True)
