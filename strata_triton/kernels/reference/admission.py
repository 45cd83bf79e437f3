"""Look a decode step's experts up in the cache, and give each miss a slot or leave it to the CPU."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from .. import slot_table as policy
from ..slot_table import (
    ABSENT,
    BUSY,
    MOST_SAVED,
    PAGEABLE,
    TICKS,
    WHOLE,
    Integers,
    LayerSlots,
    Serving,
    SlotTable,
    is_address,
    slot_keys,
    warmed,
)


def _write_copy_list(
    copy_list: Iterable[Integers], experts: Integers, host_pointers: Integers, addresses: Integers
) -> None:
    (missed, sources, targets), count = copy_list, len(experts)
    missed[2 : 2 + count], sources[:count], targets[:count] = experts, host_pointers[experts], addresses
    missed[:2] = np.count_nonzero(is_address(host_pointers[experts])), count


def admit(ids: torch.Tensor, slot_table: SlotTable, layer_slots: LayerSlots, serving: Serving) -> None:
    """The misses are listed before they are entered, so that an interrupt at any line can be undone."""
    tables, host_pointers, slots, heats, addresses, owners, keys, spares, counters, missed, sources, targets, later = (
        tensor.numpy() for tensor in vars(slot_table).values()
    )

    def in_list_order(experts: Integers) -> Integers:
        return experts[np.lexsort((experts, ~is_address(host_pointers[experts])))]

    def renew_keys(held: Integers, busy: Integers) -> None:
        keys[slots[held]] = np.where(
            np.isin(held, busy), BUSY, slot_keys(heats[held], slots[held], host_pointers[held])
        )

    each = len(slots) // len(tables)
    first, table = layer_slots.layer * each, tables[layer_slots.layer]
    experts, routes = np.unique(ids[ids >= 0].numpy().astype(np.int64) + first, return_counts=True)
    absent, offsets = slots[experts] == ABSENT, np.array([[0], [layer_slots.up_offset], [layer_slots.down_offset]])
    arrived = experts[~absent & (table[0, experts - first] == 0)]
    table[:, arrived - first] = addresses[slots[arrived]] + offsets

    is_cold = absent & ~is_address(host_pointers[experts])
    served = experts[absent & ~is_cold if serving == Serving.KERNELS else absent]
    computable = is_address(host_pointers[served]) | (host_pointers[served] == PAGEABLE)
    hottest = served[np.lexsort((-heats[served], computable))]
    share, allowance = counters[[policy.SHARE, policy.ALLOWANCE]] * (serving == Serving.SHARED)
    owed = min(share, WHOLE - 1) if counters[policy.ROUNDS] else counters[policy.OWED]
    computed, remainder = divmod(owed + share * computable.sum(), WHOLE)
    saved, urgent = min(counters[policy.SAVED] + allowance, MOST_SAVED * WHOLE), len(hottest) - computed
    misses, following = in_list_order(hottest[:urgent]), in_list_order(hottest[urgent:][: saved // WHOLE])
    pool = np.arange(layer_slots.first_slot, layer_slots.end_slot) if len(hottest) else slots[:0]
    if len(hottest):  # the layer's earlier copies have landed
        renew_keys(first + np.flatnonzero(slots[first : first + each] != ABSENT), busy=experts)
    free = pool[keys[pool] < BUSY]
    victims = free[np.argsort(keys[free])[: len(misses) + len(following)]]
    following, found = following[: max(len(victims) - len(misses), 0)], addresses[victims]
    found = np.concatenate([found, spares[: max(len(misses) - len(victims), 0)]])

    _write_copy_list((missed, sources, targets), misses, host_pointers, found[: len(misses)])
    _write_copy_list(later[layer_slots.layer], following, host_pointers, found[len(misses) :])
    admitted = np.concatenate([misses, following])[: len(victims)]
    slots[owners[victims][owners[victims] != ABSENT]] = ABSENT
    slots[admitted], owners[victims] = victims, admitted
    table[:, experts[absent] - first] = 0
    table[:, misses - first] = found[: len(misses)] + offsets

    heats[experts] = warmed(heats[experts], counters[policy.CLOCK])
    renew_keys(experts[slots[experts] != ABSENT], busy=following)
    counters[: policy.OWED] += (TICKS * len(ids) * layer_slots.is_last, routes[absent].sum(), is_cold.sum())
    counters[[policy.OWED, policy.SAVED]] = remainder, saved - WHOLE * len(following)
