"""The expert cache: slots in device memory, and the slot table that says which expert is in which.

The device keeps the table by itself while it decodes. The host takes it from a prompt's first chunk to its end.
Layers whose experts have one size share a pool of slots. An expert's heat counts its recent uses, and the coldest is
evicted first. A copy list names the experts that a look-up has missed, and the slots that it has given them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of, addresses_in
from ...kernels.slot_table import (
    ABSENT,
    BUSY,
    COUNTERS,
    FIRST_TICK,
    ONLY_COPY,
    Integers,
    LayerSlots,
    SlotTable,
    copy_list_length,
    slot_keys,
)
from ...models.layers.base import Backend
from ...support.sizes import GIB
from ..planner.placement import Mask
from ..planner.plan import LENT_SLAB_BYTES, Plan
from .store import ExpertStore

_KEPT_SLAB_BYTES = GIB
_WARMEST_NEWCOMER = 1 << 16  # far colder than any expert that decode or a profile has asked for
_ONLY_IN_SLOT, _UNPUBLISHED = ABSENT - 1, ABSENT - 2  # in place of an expert's buffer in RAM


class HostTable(NamedTuple):
    """Each expert's slot and heat, by layer. A slot is entered only once it is written, so a failure does no harm."""

    slots: Integers
    heats: Integers


def unpack_copy_list(copy_list: Integers, cold_only: bool = False) -> tuple[Integers, Integers]:
    """Return the experts in a layer's copy list, as layer * experts + expert, and the addresses of their slots."""
    missed, _, targets = copy_list
    listed = slice(missed[0] if cold_only else 0, missed[1])
    return missed[2:][listed].copy(), targets[listed].copy()


class ExpertCache:
    """The slots lie in a few large allocations, the slabs. The last are small, so that they can be lent.

    The KV cache borrows the very last for as long as it needs them, and a prompt's buffers those before.
    """

    def __init__(self, plan: Plan, backend: Backend, store: ExpertStore) -> None:
        self._kernels, device = backend.kernels, backend.device
        config, shapes, counts = plan.needs.config, plan.needs.shapes, [pool.slots for pool in plan.pools]
        self._device, self._pools, self._ends = device, plan.pools, np.cumsum([0, *counts])
        self._sizes = np.repeat([pool.slot_bytes for pool in plan.pools], counts).astype(np.int64)
        self._offsets_in_slot = np.array([[part.slot_offset for part in shape.parts] for shape in shapes])
        self._pool_of = plan.pool_of_layers
        self.layer_slots, self._visits = [], plan.needs.visits
        last = min(reversed(self._visits), key=plan.needs.passes.__getitem__)  # a looped one would count a token again
        for layer, (_, up, down) in enumerate(self._offsets_in_slot.tolist()):
            first, end = self._range(self._pool_of[layer])
            self.layer_slots.append(LayerSlots(layer, first, end, up, down, is_last=layer == last))
        group_loan = plan.loan_for(plan.prefill, False, plan.group_size(all_logits=False))
        self._divide_into_slabs(
            max(plan.borrowed_bytes, group_loan) + plan.kv_loan,
            min(devices.largest_allocation(device), _KEPT_SLAB_BYTES),
        )
        self._slabs: list[torch.Tensor] = []
        self._usable = len(self._slab_sizes)  # the slabs that the KV cache leaves
        self._spares = torch.empty(plan.spare_slots, plan.needs.largest_expert, dtype=torch.uint8, device=device)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        # An array without elements would have no address to hand to a kernel.
        experts, slots = len(shapes) * config.experts, len(self._sizes) + 1
        self.last_copy_list = zeros(3, copy_list_length(config.experts, config.top_k, plan.step_rows))
        missed, sources, targets = self.last_copy_list
        self.table = SlotTable(
            tables=zeros(len(shapes), 3, config.experts + config.experts % 2),
            host_pointers=zeros(experts), slots=zeros(experts), heats=zeros(experts),
            addresses=zeros(slots), owners=zeros(slots), keys=zeros(slots),
            spares=zeros(plan.spare_slots + 1), counters=zeros(COUNTERS), missed=missed, sources=sources,
            targets=targets, later=zeros(len(shapes), *self.last_copy_list.shape),
        )  # fmt: skip
        self.table.spares[:-1] = torch.from_numpy(addresses_in(self._spares))
        tables = self.table.tables[:, :, : config.experts]
        self.matrices = [store.matrices(layer, table) for layer, table in enumerate(tables)]  # for the kernels
        self._shape = len(shapes), config.experts
        # The device's host pointers, and where each expert was when its own was made.
        self._store, self._pointers, self._places = store, np.zeros(experts, np.int64), np.full(experts, _UNPUBLISHED)
        self.clear()

    def _range(self, pool: int) -> tuple[int, int]:
        return int(self._ends[pool]), int(self._ends[pool + 1])

    def _divide_into_slabs(self, lendable: int, largest: int) -> None:
        """Assign the slots to slabs, from the last backwards, and from each pool in proportion."""
        depths = np.concatenate([(np.arange(pool.slots) + 0.5) / max(pool.slots, 1) for pool in self._pools])
        self._slab_of, self._offsets = np.zeros((2, len(depths)), np.int64)
        sizes, cut, small = [0], 0, min(LENT_SLAB_BYTES, lendable // 8)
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
        self._last_seen: HostTable = self._on_host
        self.table.counters.copy_(torch.tensor([FIRST_TICK] + [0] * (COUNTERS - 1)))

    def assign(self, ranking: Integers) -> None:
        """Empty the cache, and give its slots to the first experts of a ranking. The caller must copy them in."""
        self.clear()
        slots, heats = self.on_host
        heats.flat[ranking] = FIRST_TICK - 1 - np.arange(len(ranking))
        for index, pool in enumerate(self._pools):
            best = ranking[np.isin(ranking // self._shape[1], pool.layers)][: self.usable_slots(index)]
            slots.flat[best] = self._range(index)[0] + np.arange(len(best))

    @property
    def on_host(self) -> HostTable:
        """The table, which the host now has. Until `hand_to_device`, the device must not look anything up."""
        self._on_host = self.snapshot()
        return self._on_host

    def snapshot(self) -> HostTable:
        """Return the table as it is now. If the device has it, wait for the device, which keeps it."""
        kept = self.table.slots, self.table.heats
        copies = (part.to("cpu", copy=True).numpy().reshape(self._shape) for part in kept)
        self._last_seen = self._on_host or HostTable(*copies)
        return self._last_seen

    def last_held(self) -> Mask:
        """Mark the experts that had a slot when the host last had the table or a snapshot. Any thread may ask."""
        return self._last_seen.slots != ABSENT

    def drop_unsure(self) -> None:
        """Forget the experts that were last given slots, since after a failure they may never have arrived."""
        for copy_list in torch.cat([self.last_copy_list[None], self.table.later]).cpu().numpy():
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

    def with_vacancies_filled(self, visit: int, loads: Integers) -> Integers:
        """Return the slots of a visit's layer, with its busiest missing experts in its part of the pool's empty ones.

        A looped layer takes the parts of all its passes in the first, so that those find the experts there.
        """
        layer = self._visits[visit]
        pool, slots = self._pool_of[layer], self.on_host.slots[layer].copy()
        empty, missing = self._empty(pool, len(self._slabs)), np.flatnonzero((loads > 0) & (slots == ABSENT))
        met = set(self._visits[:visit])
        if waiting := [other for other in self._visits if self._pool_of[other] == pool and other not in met]:
            empty = empty[: -(-len(empty) * waiting.count(layer) // len(waiting))]
        empty = empty[: len(missing)]
        slots[missing[np.argsort(-loads[missing], kind="stable")[: len(empty)]]] = empty
        return slots

    def enter(self, layer: int, experts: Integers, slots: Integers, loads: Integers, tokens: int) -> None:
        """Enter those of a prompt's experts that have been copied to `slots`, which has all of the layer's."""
        table, staying = self.on_host, experts[slots[experts] != ABSENT]
        table.slots[layer, staying] = slots[staying]
        table.heats[layer, staying] = np.maximum(
            table.heats[layer, staying], _WARMEST_NEWCOMER * loads[staying] // tokens
        )

    def usable_slots(self, pool: int) -> int:
        """Count a pool's slots that the KV cache has not borrowed."""
        return int(np.count_nonzero(self._slab_of[slice(*self._range(pool))] < self._usable))

    @property
    def withheld_bytes(self) -> int:
        """The size of the slabs that the KV cache has borrowed."""
        return sum(self._slab_sizes[self._usable :])

    def loan_for(self, size: int) -> int:
        """Return the bytes of the last slabs that hold so many, or of all."""
        return next(
            (total for total in itertools.accumulate([0, *self._slab_sizes[::-1]]) if total >= size),
            sum(self._slab_sizes),
        )

    def withhold(self, size: int) -> None:
        """Leave the KV cache the `loan_for` so many bytes. Slabs that it did not have yet must have been lent."""
        self._on_host = self.snapshot()
        self._usable = len(self._slab_sizes)
        while self._usable and self.withheld_bytes < size:
            self._usable -= 1

    def _slabs_left(self, size: int) -> int:
        slabs = len(self._slabs)
        while slabs and sum(self._slab_sizes[slabs : self._usable]) < size:
            slabs -= 1
        return slabs

    def _staying_and_leaving(self, pool: int, slabs: int) -> list[Integers]:
        """Divide a pool's experts into the hottest, which the first `slabs` have room for, and the others."""
        (first, end), (slots, heats) = self._range(pool), (numbers.reshape(-1) for numbers in self.on_host)
        held = np.flatnonzero((first <= slots) & (slots < end))
        return np.split(held[np.argsort(-heats[held], kind="stable")], [int(np.sum(self._slab_of[first:end] < slabs))])

    def evicted_by(self, size: int) -> Integers:
        """Return the experts that `lend` would evict."""
        if (slabs := self._slabs_left(size)) == len(self._slabs):
            return np.zeros(0, np.int64)
        return np.concatenate([self._staying_and_leaving(pool, slabs)[1] for pool in range(len(self._pools))])

    def lend(self, size: int) -> int:
        """Free slabs of at least `size`, and return their bytes. The coldest experts leave, and warmer ones move."""
        slabs, slots = self._slabs_left(size), self.on_host.slots.reshape(-1)
        if not (lent := sum(self._slab_sizes[slabs : len(self._slabs)])):
            return 0
        for pool in range(len(self._pools)):
            staying, leaving = self._staying_and_leaving(pool, slabs)
            slots[leaving] = ABSENT
            movers = staying[self._slab_of[slots[staying]] >= slabs]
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
        if len(self._slabs) < self._usable:
            devices.release_cached(self._device)
        for size in self._slab_sizes[len(self._slabs) : self._usable]:
            self._slabs.append(torch.empty(size, dtype=torch.uint8, device=self._device))

    def bring_back(self, experts: Integers, deliver: Callable[[int, Integers, Integers], None]) -> None:
        """Take back the slabs that are lent, and have experts that `lend` evicted delivered to empty slots."""
        self._allocate_slabs()
        slots, (layers, within) = self.on_host.slots, np.divmod(np.sort(experts), self._shape[1])
        for layer in np.unique(layers).tolist():
            empty, wanted = self._empty(self._pool_of[layer], len(self._slabs)), within[layers == layer]
            wanted = wanted[slots[layer, wanted] == ABSENT][: len(empty)]
            deliver(layer, wanted, self.addresses(empty[: len(wanted)]))
            slots[layer, wanted] = empty[: len(wanted)]

    def _renew_pointers(self, slots: Integers) -> Integers:
        """Ask the store for the host pointers of the experts that have moved since the last time, and return those."""
        buffers = self._store.ram.buffer_of.reshape(-1)
        places = buffers - ((buffers == ABSENT) & (slots != ABSENT)) * (ABSENT - _ONLY_IN_SLOT)
        moved = np.flatnonzero(places != self._places)
        self._places[moved] = _UNPUBLISHED
        pointers, is_guarded = self._store.publish(moved)
        self._pointers[moved] = np.where(is_guarded & (slots[moved] != ABSENT), ONLY_COPY, pointers)
        self._places = places
        return moved

    def upload_pointers(self, table: HostTable) -> None:
        """Tell the device what has moved in the store, and so which slots it may evict. `table` must be current."""
        slots, heats = (numbers.reshape(-1) for numbers in table)
        moved = self._renew_pointers(slots)
        slots, pointers = slots[moved], self._pointers[moved]
        places = np.where(slots == ABSENT, len(self._sizes), slots)  # the last key is no slot's
        numbers = devices.send(
            np.stack([moved, pointers, places, slot_keys(heats[moved], slots, pointers)]), self._device
        )
        self.table.host_pointers.index_copy_(0, numbers[0], numbers[1])
        self.table.keys.index_copy_(0, numbers[2], numbers[3])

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
        self._renew_pointers(slots)
        keys = slot_keys(
            np.where(owners == ABSENT, ABSENT, heats[owners]), every, self._pointers[owners] * (owners != ABSENT)
        )
        keys[self._slab_of >= self._usable], table = BUSY, self.table
        for tensor, numbers in [
            (table.tables, tables), (table.slots, slots), (table.heats, heats), (table.keys, keys),
            (table.addresses, addresses), (table.owners, owners), (table.host_pointers, self._pointers),
        ]:  # fmt: skip
            tensor[: len(numbers)].copy_(torch.from_numpy(numbers))
        table.missed.zero_()
        table.later.zero_()
        self._on_host = None
