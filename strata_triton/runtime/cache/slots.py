"""The cache's memory, and its books while the host has them: from a prompt's first chunk to its end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of, addresses_in
from ...kernels.slot_table import ABSENT, FIRST_TICK, Integers, LayerSlots, SlotTable, copy_list_length, slot_keys
from ...models.layers import Target
from ...support.sizes import GIB, MIB
from ..plan import Plan

_KEPT_SLAB_BYTES, _LENT_SLAB_BYTES = GIB, 128 * MIB


class Books(NamedTuple):
    """[layers, experts]. They hold at every line: a slot is cleared before it is overwritten, and entered after."""

    slots: Integers
    heats: Integers


def listed(copy_list: Integers) -> tuple[Integers, Integers]:
    """The experts and the targets in a copy of a window's orders."""
    missed, _, targets = copy_list
    return missed[2 : 2 + missed[0]], targets[: missed[0]]


class Slots:
    """Slabs that each hold slots of all the pools. The last ones are small, and are freed to make room for a prompt."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._backend, device = target.backend, target.device
        config, shapes, counts = plan.needs.config, plan.needs.shapes, [pool.slots for pool in plan.pools]
        self._device, self._pools, self._ends = device, plan.pools, np.cumsum([0, *counts])
        self._sizes = np.repeat([pool.slot_bytes for pool in plan.pools], counts).astype(np.int64)
        self._offsets_in_slot = np.array([[part.slot_offset for part in shape.parts] for shape in shapes])
        self._pool_of = {layer: index for index, pool in enumerate(plan.pools) for layer in pool.layers}
        self.places = []
        for layer, (_, up, down) in enumerate(self._offsets_in_slot.tolist()):
            first, end = self._range(self._pool_of[layer])
            self.places.append(LayerSlots(layer, first, end, up, down, is_last=layer == config.layers - 1))
        self._cut_slabs(plan.borrowed_bytes, min(devices.largest_allocation(device), _KEPT_SLAB_BYTES))
        self._slabs: list[torch.Tensor] = []
        self._spares = torch.empty(plan.spare_slots, plan.needs.largest_expert, dtype=torch.uint8, device=device)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        # An array without elements would have no address to hand to a kernel.
        experts, slots = config.blocks * config.experts, len(self._sizes) + 1
        self._last_window = zeros(3, copy_list_length(config.experts, config.top_k))
        missed, sources, targets = self._last_window
        self.slot_table = SlotTable(
            tables=zeros(config.blocks, 3, config.experts + config.experts % 2),
            host_pointers=zeros(experts), slots=zeros(experts), heats=zeros(experts),
            addresses=zeros(slots), owners=zeros(slots), keys=zeros(slots),
            spares=zeros(plan.spare_slots + 1), counters=zeros(4), missed=missed, sources=sources, targets=targets,
            later=zeros(config.blocks, *self._last_window.shape),
        )  # fmt: skip
        self.slot_table.spares[:-1] = torch.from_numpy(addresses_in(self._spares))
        self._shape, self._layers = (config.blocks, config.experts), config.layers
        self.clear()

    def _range(self, pool: int) -> tuple[int, int]:
        return int(self._ends[pool]), int(self._ends[pool + 1])

    def _cut_slabs(self, lendable: int, largest: int) -> None:
        """From the last slots backwards, taking from each pool in proportion."""
        depths = np.concatenate([(np.arange(pool.slots) + 0.5) / max(pool.slots, 1) for pool in self._pools])
        self._slab_of, self._offsets = np.zeros((2, len(depths)), np.int64)
        sizes, cut, small = [0], 0, min(_LENT_SLAB_BYTES, lendable // 8)
        for slot in np.argsort(-depths, kind="stable").tolist():
            size = int(self._sizes[slot])
            if sizes[-1] and sizes[-1] + size > (small if cut < lendable else largest):
                cut += sizes[-1]
                sizes.append(0)
            self._slab_of[slot], self._offsets[slot] = len(sizes) - 1, sizes[-1]
            sizes[-1] += size
        self._slab_sizes, self._slab_of = sizes[::-1], len(sizes) - 1 - self._slab_of

    def clear(self) -> None:
        self._books: Books | None = Books(np.full(self._shape, ABSENT), np.zeros(self._shape, np.int64))
        self.slot_table.counters.copy_(torch.tensor([FIRST_TICK, 0, 0, 0]))

    @property
    def books(self) -> Books:
        """From here until `hand_over`, the device must not look anything up."""
        if self._books is None:
            kept = self.slot_table.slots, self.slot_table.heats
            self._books = Books(*(tensor.to("cpu", copy=True).numpy().reshape(self._shape) for tensor in kept))
        return self._books

    def last_misses(self) -> tuple[Integers, Integers]:
        """The experts that the last window lacked, counted through the layers, and the addresses given to them."""
        return listed(self._last_window.to("cpu", copy=True).numpy())

    def drop_unsure(self) -> None:
        """After a failure, the experts that were last given slots may never have arrived."""
        for copy_list in torch.cat([self._last_window[None], self.slot_table.later]).cpu().numpy():
            self.books.slots.flat[listed(copy_list)[0]] = ABSENT

    def addresses(self, slots: Integers) -> Integers:
        """0 for one that is lent."""
        starts = np.zeros(len(self._slab_sizes), np.int64)
        starts[: len(self._slabs)] = [address_of(slab) for slab in self._slabs]
        return np.where(self._slab_of[slots] < len(self._slabs), starts[self._slab_of[slots]] + self._offsets[slots], 0)

    def _empty(self, pool: int, slabs: int) -> Integers:
        first, end = self._range(pool)
        taken, empty = self.books.slots[list(self._pools[pool].layers)], self._slab_of[first:end] < slabs
        empty[taken[taken != ABSENT] - first] = False
        return first + np.flatnonzero(empty)

    def vacancies(self, layer: int) -> Integers:
        """The layer's share of the empty slots, if the pool's later layers are still to have theirs."""
        pool = self._pool_of[layer]
        empty, waiting = (
            self._empty(pool, len(self._slabs)),
            sum(layer <= other < self._layers for other in self._pools[pool].layers),
        )
        return empty[: -(-len(empty) // waiting)]

    def lend(self, size: int) -> int:
        """Free slabs of at least `size`, and return their bytes. The coldest experts leave, and warmer ones move."""
        slabs = len(self._slabs)
        while slabs and sum(self._slab_sizes[slabs:]) < size:
            slabs -= 1
        if not (lent := sum(self._slab_sizes[slabs : len(self._slabs)])):
            return 0
        slots, heats = (numbers.reshape(-1) for numbers in self.books)
        for pool in range(len(self._pools)):
            first, end = self._range(pool)
            held = np.flatnonzero((first <= slots) & (slots < end))
            held, room = held[np.argsort(-heats[held], kind="stable")], np.sum(self._slab_of[first:end] < slabs)
            slots[held[room:]] = ABSENT
            movers = held[:room][self._slab_of[slots[held[:room]]] >= slabs]
            places = self._empty(pool, slabs)[: len(movers)]
            packed = CopyList.packed(self.addresses(slots[movers]), self.addresses(places))
            self._backend.copy_experts(
                CopyList(*devices.send(packed, self._device)), self._pools[pool].slot_bytes, False
            )
            slots[movers] = places
        del self._slabs[slabs:]
        return lent

    def take_back(self) -> None:
        """Allocate the slabs that are lent, or that have not been made yet. Their slots are empty."""
        if len(self._slabs) < len(self._slab_sizes):
            devices.release_cached(self._device)
        for size in self._slab_sizes[len(self._slabs) :]:
            self._slabs.append(torch.empty(size, dtype=torch.uint8, device=self._device))

    def hand_over(self) -> None:
        """Give the books back to the device."""
        if self._books is None:
            return
        self.take_back()
        (slots, heats), every = (numbers.reshape(-1) for numbers in self._books), np.arange(len(self._sizes))
        held, owners, addresses = np.flatnonzero(slots != ABSENT), np.full(len(every), ABSENT), self.addresses(every)
        owners[slots[held]] = held
        tables, (layers, experts) = np.zeros(self.slot_table.tables.shape, np.int64), np.divmod(held, self._shape[1])
        tables[layers, :, experts] = addresses[slots[held], None] + self._offsets_in_slot[layers]
        keys, own = slot_keys(np.where(owners == ABSENT, ABSENT, heats[owners]), every), self.slot_table
        for tensor, numbers in [
            (own.tables, tables), (own.slots, slots), (own.heats, heats),
            (own.addresses, addresses), (own.owners, owners), (own.keys, keys),
        ]:  # fmt: skip
            tensor[: len(numbers)].copy_(torch.from_numpy(numbers))
        own.missed.zero_()
        own.later.zero_()
        self._books = None
