"""Look a window's experts up in the cache, and give each miss a slot."""

from __future__ import annotations

import numpy as np
import torch

from ..directory import ABSENT, TICKS, Directory, Place, slot_keys, warmed


def admit(ids: torch.Tensor, directory: Directory, place: Place) -> None:
    """The misses are listed before they are entered, so that an interrupt at any line can be undone."""
    tables, homes, slots, heats, addresses, owners, keys, spares, counters, missed, sources, targets = (
        tensor.numpy() for tensor in vars(directory).values()
    )
    first = place.layer * (len(slots) // len(tables))
    experts, routes = np.unique(ids.numpy().astype(np.int64) + first, return_counts=True)
    absent = slots[experts] == ABSENT
    misses, pool = experts[absent], np.arange(place.first_slot, place.end_slot)
    free = pool[~np.isin(pool, slots[experts])] if len(misses) else pool[:0]
    victims = free[np.argsort(keys[free])[: len(misses)]]
    found = np.concatenate([addresses[victims], spares[: len(misses) - len(victims)]])

    missed[2 : 2 + len(misses)], sources[: len(misses)], targets[: len(misses)] = misses, homes[misses], found
    missed[0] = len(misses)
    slots[owners[victims][owners[victims] != ABSENT]] = ABSENT
    slots[misses[: len(victims)]], owners[victims] = victims, misses[: len(victims)]
    tables[place.layer][:, misses - first] = found + np.array([[0], [place.up_offset], [place.down_offset]])

    heats[experts] = warmed(heats[experts], counters[0])
    kept = experts[slots[experts] != ABSENT]
    keys[slots[kept]] = slot_keys(heats[kept], slots[kept])
    counters += (TICKS * len(ids) * place.is_last, routes[absent].sum())
