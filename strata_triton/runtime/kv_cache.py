"""The KV cache and the recurrent state on the device, and the host swap that their pages can move to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from .. import device as devices
from ..kernels.hybrids import DraftUpdates
from ..models.cache import CacheFormat, CacheSpec, LayerCache
from ..models.layers.base import Backend, Layer
from ..options import LoadOptions

PAGE = 256  # positions
SWAP_BYTES = 256 << 20


def cache_specs(model: Layer, options: LoadOptions) -> dict[Layer, CacheSpec]:
    """Ask each of a model's layers what it keeps of a sequence."""
    form = CacheFormat(torch.float32 if options.precision == "exact" else torch.float16, options.kv == "int8")
    return {layer: spec for layer in model.walk() if (spec := layer.cache_spec(form)) is not None}


class KVCache:
    """Holds one sequence. It needs no clearing for the next, since kernels ignore what lies before position 0."""

    def __init__(self, specs: Mapping[Layer, CacheSpec], context: int, backend: Backend) -> None:
        self.context, self._backend = context, backend
        floats = sum(sum(spec.state_floats) for spec in specs.values())
        self.state = torch.zeros(floats, dtype=torch.float32, device=backend.device)  # all layers', for one copy
        self.rows: list[tuple[torch.Tensor, int]] = []  # all layers', each with its positions for a row
        self.layers: dict[object, LayerCache] = {}  # what a forward pass is given

        logs = [spec.draft_updates for spec in specs.values() if spec.draft_updates]
        updates = self.state.new_zeros((len(logs), *logs[0]) if logs else (0,))
        logged_states, end = list[int](), 0
        for layer, spec in specs.items():
            first, states, rows = end, [], []
            for shape, room in zip(spec.states, spec.state_floats, strict=True):
                states.append(self.state[end : end + math.prod(shape)].view(shape))
                end += room
            for heads, size, dtype, ratio in spec.rows:
                rows.append(self.state.new_empty(heads, max(context // ratio, 1), size, dtype=dtype))
                self.rows.append((rows[-1], ratio))
            log = updates[len(logged_states)] if spec.draft_updates else updates[:0]
            if spec.draft_updates:
                logged_states.append(int(states[-1].storage_offset()))
            self.layers[layer] = LayerCache(rows, states, log, self.state[first:end], slice(first, end))
        self._updates = DraftUpdates(self.state, updates.new_tensor(logged_states, dtype=torch.int64), updates)

    def accept_drafts(self, count: int) -> None:
        """Apply the first drafts of the last verify batch to the recurrent state. Rejected rows get overwritten."""
        if count and len(self._updates.offsets):
            self._backend.kernels.accept_drafts(self._updates, count)


@dataclass(eq=False)
class Page:
    """The rows that one or more sequences have at one range of positions."""

    slot: int | None = None  # in the host swap; None while the page is in the KV cache


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class HostSwap:
    """Slots in host memory, for pages that must leave the KV cache before another sequence overwrites them."""

    def __init__(self, cache: KVCache) -> None:
        self._rows = cache.rows
        sizes = [len(tensor) * -(-PAGE // ratio) * tensor.shape[2] * tensor.itemsize for tensor, ratio in cache.rows]
        self._sizes = [size + -size % 16 for size in sizes]
        self.slots = min(max(SWAP_BYTES // max(sum(self._sizes), 1), 2), 4 * pages_for(cache.context))
        self._bytes = devices.host_buffer((self.slots, sum(self._sizes)), torch.uint8, cache.state.device)

    def _pairs(self, index: int, slot: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each layer's rows of the cache's page `index`, with their place in a slot."""
        for (tensor, ratio), room in zip(self._rows, self._bytes[slot].split(self._sizes), strict=True):
            cached = tensor[:, index * PAGE // ratio : (index + 1) * PAGE // ratio]
            yield cached, room[: cached.nbytes].view(cached.dtype).view(cached.shape)

    def swap_out(self, index: int, slot: int) -> None:
        for cached, swapped in self._pairs(index, slot):
            swapped.copy_(cached, non_blocking=True)

    def swap_in(self, index: int, slot: int) -> None:
        for cached, swapped in self._pairs(index, slot):
            cached.copy_(swapped, non_blocking=True)
