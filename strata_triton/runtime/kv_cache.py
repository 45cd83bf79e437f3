"""The device's pages of keys and values, and its slots of recurrent state. Both are allocated as they are needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..kernels.expert_shape import address_of
from ..kernels.hybrids import DraftUpdates
from ..kernels.sequences import PAGE, Region, regions_of
from ..models.cache import CacheFormat, CacheSpec, LayerCache, StateSpec
from ..models.layers.base import Backend, Layer
from ..options import LoadOptions
from ..support.sizes import MIB

_EXTENT_BYTES, _EXTENT_PAGES = 32 * MIB, 8  # pages are allocated together, up to the first of these limits


def cache_specs(model: Layer, options: LoadOptions) -> dict[Layer, CacheSpec]:
    """Ask each of a model's layers what it keeps of a sequence."""
    form = CacheFormat(torch.float32 if options.precision == "exact" else torch.float16, options.kv == "int8")
    return {layer: spec for layer in model.walk() if (spec := layer.cache_spec(form)) is not None}


class CacheLayout(NamedTuple):
    """Where each layer's tensors lie in a page and in a sequence's state, and the sizes that follow."""

    page: int  # positions in one
    rows: tuple[list[Region], ...]  # for each layer
    states: tuple[list[Region], ...]
    page_bytes: int
    state_bytes: int

    @classmethod
    def of(cls, specs: Iterable[CacheSpec]) -> CacheLayout:
        rows, states, page_bytes, state_bytes = [], [], 0, 0
        for spec in specs:
            shapes = [((heads, -(-PAGE // ratio), size), dtype) for heads, size, dtype, ratio in spec.rows]
            rows.append(regions_of(shapes, page_bytes))
            typed = [state if isinstance(state, StateSpec) else (state, torch.float32) for state in spec.states]
            states.append(regions_of(typed, state_bytes))
            page_bytes = rows[-1][-1].end if spec.rows else page_bytes
            state_bytes = states[-1][-1].end if spec.states else state_bytes
        return cls(PAGE, tuple(rows), tuple(states), max(page_bytes, 64), state_bytes)

    @property
    def extent(self) -> int:
        """The pages in one allocation."""
        return min(-(-_EXTENT_BYTES // self.page_bytes), _EXTENT_PAGES)

    def pages_for(self, positions: int) -> int:
        return -(-positions // self.page)

    def bytes_for(self, pages: int, states: int) -> int:
        return (pages + -pages % self.extent) * self.page_bytes + states * self.state_bytes

    def bytes_for_context(self, positions: int) -> int:
        """Return the size of one sequence. While it starts, it also needs the page that it takes a copy of."""
        return self.bytes_for(self.pages_for(positions) + 1, 1)


@dataclass(eq=False)
class Page:
    """The rows that one or more sequences have at one range of positions. It may be on the device and on the host."""

    slot: int | None = None  # in the KV cache
    host: devices.HostPages | None = None


class KVCache:
    """No memory needs clearing for the next sequence, since kernels ignore what lies before position 0."""

    def __init__(
        self,
        specs: Mapping[Layer, CacheSpec],
        layout: CacheLayout,
        drafts: int,
        backend: Backend,
        on_resize: Callable[[int], None],
    ) -> None:
        """A step has up to so many `drafts`. `on_resize` is told the size before it grows, and after it has shrunk."""
        self.layout, self._backend, self.device, self._on_resize = layout, backend, backend.device, on_resize
        self._extents: list[torch.Tensor] = []  # each [pages, bytes]
        self.states: list[torch.Tensor] = []  # as bytes
        self.layers: dict[object, LayerCache] = {}  # what a forward pass is given

        logs = [spec.draft_updates for spec in specs.values() if spec.draft_updates]
        updates, offsets = torch.zeros((len(logs), drafts, *logs[0]) if logs else (0,), device=self.device), list[int]()
        for (layer, spec), rows, states in zip(specs.items(), layout.rows, layout.states, strict=True):
            self.layers[layer] = LayerCache(rows, states, updates[len(offsets)] if spec.draft_updates else updates[:0])
            if spec.draft_updates:
                offsets.append(states[-1].offset // 4)
        self._updates = DraftUpdates(updates.new_tensor(offsets, dtype=torch.int64), updates)

    @property
    def slots(self) -> int:
        """The number of pages that there is room for now."""
        return len(self._extents) * self.layout.extent

    @property
    def size(self) -> int:
        return self.layout.bytes_for(self.slots, len(self.states))

    def grow(self, pages: int, states: int) -> None:
        """Allocate until there is room for so many pages and states."""
        pages, states, layout = max(pages, self.slots), max(states, len(self.states)), self.layout
        if (pages, states) == (self.slots, len(self.states)):
            return
        self._on_resize(layout.bytes_for(pages, states))
        devices.release_cached(self.device)  # or a block that a prompt has freed would be cut, and could never go
        with devices.using(self.device):
            while self.slots < pages:
                self._extents.append(
                    torch.empty(layout.extent, layout.page_bytes, dtype=torch.uint8, device=self.device)
                )
            while len(self.states) < states:
                self.states.append(torch.zeros(layout.state_bytes, dtype=torch.uint8, device=self.device))

    def shrink(self, pages: int, states: list[torch.Tensor]) -> None:
        """Keep only the slots for so many pages, and these states."""
        del self._extents[-(-pages // self.layout.extent) :]
        self.states = states
        devices.release_cached(self.device)
        self._on_resize(self.size)

    def page(self, slot: int | None) -> torch.Tensor:
        """Return the bytes of a slot."""
        assert slot is not None
        return self._extents[slot // self.layout.extent][slot % self.layout.extent]

    def addresses(self, state: torch.Tensor, slots: list[int]) -> NDArray[np.int64]:
        """List a sequence's addresses for the kernels."""
        extents, within = np.divmod(np.array(slots, np.int64), self.layout.extent)
        starts = np.array([address_of(extent) for extent in self._extents], np.int64)
        return np.append(np.int64(address_of(state)), starts[extents] + within * self.layout.page_bytes)

    def trial_addresses(self) -> NDArray[np.int64]:
        """List the addresses of a sequence in the first slot, for short runs before any other has started."""
        return self.addresses(self.states[0], [0])

    def accept_drafts(self, state: torch.Tensor, row: int, count: int) -> None:
        """Apply the first drafts after a sequence's row of the last step to its state. Other rows get overwritten."""
        if count and len(self._updates.offsets):
            self._backend.kernels.accept_drafts(state.view(torch.float32), self._updates, row, count)
