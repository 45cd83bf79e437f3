"""The expert cache: slots in device memory, and the slot table that says which expert is in which.

The device keeps the table by itself while it decodes. The host takes it from a prompt's first chunk to its end.
Layers whose experts have one size share a pool of slots. An expert's heat counts its recent uses, and the coldest is
evicted first. A copy list names the experts that a look-up has missed, and the slots that it has given them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of, addresses_in
from ...kernels.slot_table import ABSENT, FIRST_TICK, Integers, LayerSlots, SlotTable, copy_list_length, slot_keys
from ...models.layers.base import Backend
from ...support.sizes import GIB, MIB
from ..planner.plan import Plan

_KEPT_SLAB_BYTES, _LENT_SLAB_BYTES = GIB, 128 * MIB


class HostTable(NamedTuple):
    """Each expert's slot and heat, by layer. A slot is entered only once it is written, so a failure does no harm."""

    slots: Integers
    heats: Integers


def unpack_copy_list(copy_list: Integers) -> tuple[Integers, Integers]:
    """Return the experts in a layer's copy list, as layer * experts + expert, and the addresses of their slots."""
    missed, _, targets = copy_list
    return missed[2 : 2 + missed[0]], targets[: missed[0]]


class ExpertCache:
    """The slots lie in a few large allocations, the slabs. The last are small, so that a prompt can borrow them."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        self._kernels, device = backend.kernels, backend.device
        config, shapes, counts = plan.needs.config, plan.needs.shapes, [pool.slots for pool in plan.pools]
        self._device, self._pools, self._ends = device, plan.pools, np.cumsum([0, *counts])
        self._sizes = np.repeat([pool.slot_bytes for pool in plan.pools], counts).astype(np.int64)
        self._offsets_in_slot = np.array([[part.slot_offset for part in shape.parts] for shape in shapes])
        self._pool_of = {layer: index for index, pool in enumerate(plan.pools) for layer in pool.layers}
        self.layer_slots = []
        for layer, (_, up, down) in enumerate(self._offsets_in_slot.tolist()):
            first, end = self._range(self._pool_of[layer])
            self.layer_slots.append(
                LayerSlots(layer, first, end, up, down, is_last=layer == plan.needs.model_layers - 1)
            )
        self._divide_into_slabs(plan.borrowed_bytes, min(devices.largest_allocation(device), _KEPT_SLAB_BYTES))
        self._slabs: list[torch.Tensor] = []
        self._spares = torch.empty(plan.spare_slots, plan.needs.largest_expert, dtype=torch.uint8, device=device)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        # An array without elements would have no address to hand to a kernel.
        experts, slots = len(shapes) * config.experts, len(self._sizes) + 1
        self._last_copy_list = zeros(3, copy_list_length(config.experts, config.top_k))
        missed, sources, targets = self._last_copy_list
        self.table = SlotTable(
            tables=zeros(len(shapes), 3, config.experts + config.experts % 2),
            host_pointers=zeros(experts), slots=zeros(experts), heats=zeros(experts),
            addresses=zeros(slots), owners=zeros(slots), keys=zeros(slots),
            spares=zeros(plan.spare_slots + 1), counters=zeros(4), missed=missed, sources=sources, targets=targets,
            later=zeros(len(shapes), *self._last_copy_list.shape),
        )  # fmt: skip
        self.table.spares[:-1] = torch.from_numpy(addresses_in(self._spares))
        tables = self.table.tables[:, :, : config.experts]
        self.matrices = [shape.matrices(table) for shape, table in zip(shapes, tables, strict=True)]  # for the kernels
        self._shape, self._layers = (len(shapes), config.experts), plan.needs.model_layers
        self.clear()

    def _range(self, pool: int) -> tuple[int, int]:
        return int(self._ends[pool]), int(self._ends[pool + 1])

    def _divide_into_slabs(self, lendable: int, largest: int) -> None:
        """Assign the slots to slabs, from the last backwards, and from each pool in proportion."""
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
        """Empty the cache. The host then has the table."""
        self._on_host: HostTable | None = HostTable(np.full(self._shape, ABSENT), np.zeros(self._shape, np.int64))
        self.table.counters.copy_(torch.tensor([FIRST_TICK, 0, 0, 0]))

    def assign(self, ranking: Integers) -> None:
        """Empty the cache, and give its slots to the first experts of a ranking. The caller must copy them in."""
        self.clear()
        slots, heats = self.on_host
        heats.flat[ranking] = FIRST_TICK - 1 - np.arange(len(ranking))
        for index, pool in enumerate(self._pools):
            best = ranking[np.isin(ranking // self._shape[1], pool.layers)][: pool.slots]
            slots.flat[best] = self._range(index)[0] + np.arange(len(best))

    @property
    def on_host(self) -> HostTable:
        """The table, which the host now has. Until `hand_to_device`, the device must not look anything up."""
        if self._on_host is None:
            kept = self.table.slots, self.table.heats
            self._on_host = HostTable(*(tensor.to("cpu", copy=True).numpy().reshape(self._shape) for tensor in kept))
        return self._on_host

    def last_misses(self) -> tuple[Integers, Integers]:
        """Wait for the device, and unpack the copy list of the last layer that it has looked up."""
        return unpack_copy_list(self._last_copy_list.to("cpu", copy=True).numpy())

    def drop_unsure(self) -> None:
        """Forget the experts that were last given slots, since after a failure they may never have arrived."""
        for copy_list in torch.cat([self._last_copy_list[None], self.table.later]).cpu().numpy():
            self.on_host.slots.flat[unpack_copy_list(copy_list)[0]] = ABSENT

    def addresses(self, slots: Integers) -> Integers:
        """Return the slots' addresses. That of a slot which is lent is 0."""
        starts = np.zeros(len(self._slab_sizes), np.int64)
        starts[: len(self._slabs)] = [address_of(slab) for slab in self._slabs]
        return np.where(self._slab_of[slots] < len(self._slabs), starts[self._slab_of[slots]] + self._offsets[slots], 0)

    def _empty(self, pool: int, slabs: int) -> Integers:
        """List a pool's empty slots in the first `slabs`."""
        first, end = self._range(pool)
        taken, empty = self.on_host.slots[list(self._pools[pool].layers)], self._slab_of[first:end] < slabs
        empty[taken[taken != ABSENT] - first] = False
        return first + np.flatnonzero(empty)

    def vacancies(self, layer: int) -> Integers:
        """Return a layer's fair part of its pool's empty slots, where the later layers are still to have theirs."""
        pool = self._pool_of[layer]
        empty = self._empty(pool, len(self._slabs))
        waiting = sum(layer <= other < self._layers for other in self._pools[pool].layers)
        return empty[: -(-len(empty) // waiting)]

    def lend(self, size: int) -> int:
        """Free slabs of at least `size`, and return their bytes. The coldest experts leave, and warmer ones move."""
        slabs = len(self._slabs)
        while slabs and sum(self._slab_sizes[slabs:]) < size:
            slabs -= 1
        if not (lent := sum(self._slab_sizes[slabs : len(self._slabs)])):
            return 0
        slots, heats = (numbers.reshape(-1) for numbers in self.on_host)
        for pool in range(len(self._pools)):
            first, end = self._range(pool)
            held = np.flatnonzero((first <= slots) & (slots < end))
            held, room = held[np.argsort(-heats[held], kind="stable")], np.sum(self._slab_of[first:end] < slabs)
            slots[held[room:]] = ABSENT
            movers = held[:room][self._slab_of[slots[held[:room]]] >= slabs]
            places = self._empty(pool, slabs)[: len(movers)]
            packed = CopyList.packed(self.addresses(slots[movers]), self.addresses(places))
            self._kernels.copy_experts(
                CopyList(*devices.send(packed, self._device)), self._pools[pool].slot_bytes, False
            )
            slots[movers] = places
        del self._slabs[slabs:]
        return lent

    def _allocate_slabs(self) -> None:
        """Allocate the slabs that are lent, or that have not been made yet. Their slots are empty."""
        if len(self._slabs) < len(self._slab_sizes):
            devices.release_cached(self._device)
        for size in self._slab_sizes[len(self._slabs) :]:
            self._slabs.append(torch.empty(size, dtype=torch.uint8, device=self._device))

    def hand_to_device(self) -> None:
        """Take back the slabs that are lent, and upload the table, if the host has it."""
        if self._on_host is None:
            return
        self._allocate_slabs()
        (slots, heats), every = (numbers.reshape(-1) for numbers in self._on_host), np.arange(len(self._sizes))
        held, owners, addresses = np.flatnonzero(slots != ABSENT), np.full(len(every), ABSENT), self.addresses(every)
        owners[slots[held]] = held
        tables, (layers, experts) = np.zeros(self.table.tables.shape, np.int64), np.divmod(held, self._shape[1])
        tables[layers, :, experts] = addresses[slots[held], None] + self._offsets_in_slot[layers]
        keys, table = slot_keys(np.where(owners == ABSENT, ABSENT, heats[owners]), every), self.table
        for tensor, numbers in [
            (table.tables, tables), (table.slots, slots), (table.heats, heats),
            (table.addresses, addresses), (table.owners, owners), (table.keys, keys),
        ]:  # fmt: skip
            tensor[: len(numbers)].copy_(torch.from_numpy(numbers))
        table.missed.zero_()
        table.later.zero_()
        self._on_host = None
