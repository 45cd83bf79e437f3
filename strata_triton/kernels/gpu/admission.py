"""Look a decode step's experts up in the cache, and give each miss a slot or leave it to the CPU.

The reference is `reference/admission.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from .. import slot_table as policy
from ..formats.intrinsics import await_inputs
from ..slot_table import TICKS, LayerSlots, Serving, SlotTable
from ..tiles import power_of_two, warps_of
from .barrier import barrier
from .launching import launch, note_call

_SCANNED = 2048  # slots at a time
BUSY, HALF_LIFE, SLOT_BITS, WHOLE, MOST_SAVED = map(
    tl.constexpr, (policy.BUSY, policy.HALF_LIFE, policy.SLOT_BITS, policy.WHOLE, policy.MOST_SAVED)
)
PAGEABLE, ONLY_COPY, KERNELS, SHARED = map(
    tl.constexpr, (policy.PAGEABLE, policy.ONLY_COPY, Serving.KERNELS.value, Serving.SHARED.value)
)
CLOCK, MISSED, COLD, OWED, SAVED, SHARE, ALLOWANCE, ROUNDS = map(tl.constexpr, range(policy.COUNTERS))


@triton.jit(do_not_specialize=range(14, 22))
def _admit_kernel(
    ids: tl.tensor,
    tables: tl.tensor,
    host_pointers: tl.tensor,
    slots: tl.tensor,
    heats: tl.tensor,
    addresses: tl.tensor,
    owners: tl.tensor,
    keys: tl.tensor,
    spares: tl.tensor,
    counters: tl.tensor,
    missed: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    later: tl.tensor,
    tokens: tl.tensor,
    layer: tl.tensor,
    first_slot: tl.tensor,
    end_slot: tl.tensor,
    up_offset: tl.tensor,
    down_offset: tl.tensor,
    ticks: tl.tensor,
    serving: tl.tensor,
    EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    LIST_LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCANNED: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """The kernel runs as one program, with a lane for each of the layer's experts."""
    await_inputs(OVERLAP)
    REACH: tl.constexpr = 8 * HALF_LIFE
    lane = tl.arange(0, BLOCK)
    expert, table = layer * EXPERTS + lane, tables + layer * (3 * STRIDE) + lane
    slot = tl.load(slots + expert, lane < EXPERTS, other=-1).to(tl.int32)
    heat, host_pointer = (
        tl.load(heats + expert, lane < EXPERTS, other=0),
        tl.load(host_pointers + expert, lane < EXPERTS, other=0),
    )
    entry, now = tl.load(table, lane < EXPERTS, other=0), tl.load(counters + CLOCK)
    missed_before, cold_before = tl.load(counters + MISSED), tl.load(counters + COLD)
    owed, saved = tl.load(counters + OWED).to(tl.int32), tl.load(counters + SAVED).to(tl.int32)
    cpu_share = tl.where(serving == SHARED, tl.load(counters + SHARE).to(tl.int32), 0)
    owed = tl.where(tl.load(counters + ROUNDS) != 0, tl.minimum(cpu_share, WHOLE - 1), owed)
    allowance = tl.where(serving == SHARED, tl.load(counters + ALLOWANCE).to(tl.int32), 0)
    routes = tl.zeros((BLOCK,), tl.int32)
    token = 0
    while token < tokens:
        for choice in tl.static_range(TOP_K):
            routes += (lane == tl.load(ids + token * TOP_K + choice)).to(tl.int32)
        token += 1
    absent, arrived = (routes > 0) & (slot < 0), (routes > 0) & (slot >= 0) & (entry == 0)
    entry = tl.load(addresses + slot, arrived, other=0)
    has_address, is_kept = host_pointer >> 2 != 0, host_pointer == ONLY_COPY
    in_ram, served = has_address | (host_pointer == PAGEABLE), absent & (has_address | (serving != KERNELS))
    # One sum gives four counts, of 16 bits each.
    counted = (served & in_ram).to(tl.int64) << 16 | served.to(tl.int64)
    totals = tl.sum(
        tl.where(absent, routes.to(tl.int64) << 48 | tl.where(has_address, 0, 1).to(tl.int64) << 32 | counted, 0), 0
    )
    misses, computable = (totals & 0xFFFF).to(tl.int32), (totals >> 16 & 0xFFFF).to(tl.int32)
    owed, saved = owed + cpu_share * computable, tl.minimum(saved + allowance, MOST_SAVED * WHOLE)
    urgent, following = misses - owed // WHOLE, tl.minimum(owed // WHOLE, saved // WHOLE)
    priority = tl.where(served, tl.where(urgent == misses, 0, BLOCK), BLOCK)  # by heat, as far as that matters
    urgent_by_kernel, following_by_kernel = 0, 0
    follows = lane < 0
    later += layer * (3 * LIST_LENGTH)
    barrier()

    if misses > 0:
        # The layer's earlier copies have landed, so their slots are no longer busy.
        tl.store(keys + slot, tl.where((routes > 0) | is_kept, BUSY, (heat + 1) << SLOT_BITS | slot), slot >= 0)
        if urgent < misses:
            standing = heat * BLOCK + (BLOCK - 1 - lane) + tl.where(in_ram, 0, 1).to(tl.int64) * BUSY
            standing, place = tl.where(served, standing, -1), 0
            while place < urgent + following:
                hottest = standing == tl.max(standing, 0)
                priority, standing = tl.where(hottest, place, priority), tl.where(hottest, -1, standing)
                place += 1
        fetched, follows = priority < urgent, (priority >= urgent) & (priority < urgent + following)
        # Each copy list has those with an address first. So there are four kinds, with 16 bits each.
        kind = (tl.where(follows, 32, 0) + tl.where(has_address, 0, 16)).to(tl.int64)
        ones = (fetched | follows).to(tl.int64) << kind
        kinds = tl.sum(ones, 0)
        urgent_by_kernel, following_by_kernel = (kinds & 0xFFFF).to(tl.int32), (kinds >> 32 & 0xFFFF).to(tl.int32)
        rank = (tl.cumsum(ones, 0) >> kind & 0xFFFF).to(tl.int32) - 1 + tl.where(follows, urgent, 0)
        rank += tl.where(has_address, 0, tl.where(follows, following_by_kernel, urgent_by_kernel))
        rank = tl.where(fetched | follows, rank, -1)
        barrier()
        least, found, done = tl.full((), -1, tl.int64), 0, 0
        while done < urgent + following:
            lanes = tl.full((SCANNED,), BUSY, tl.int64)
            start = first_slot
            while start < end_slot:
                index = start + tl.arange(0, SCANNED)
                key = tl.load(keys + index, index < end_slot, other=-1)
                lanes = tl.minimum(lanes, tl.where(key > least, key, lanes))
                start += SCANNED
            least = tl.min(lanes, 0)
            slot = tl.where(
                (rank == done) & (least < BUSY), (least - (least >> SLOT_BITS << SLOT_BITS)).to(tl.int32), slot
            )
            found += (least < BUSY).to(tl.int32)
            done += 1
        kept = absent & (slot >= 0)
        follows, following = follows & kept, tl.maximum(found - urgent, 0)
        evicted = tl.load(owners + slot, kept, other=-1)
        address = tl.load(addresses + slot, kept, other=0)
        address += tl.load(spares + (rank - found), fetched & (slot < 0), other=0)
        barrier()
        tl.store(missed + 2 + rank, expert, fetched)
        tl.store(sources + rank, host_pointer, fetched)
        tl.store(targets + rank, address, fetched)
        tl.store(later + 2 + (rank - urgent), expert, follows)
        tl.store(later + LIST_LENGTH + (rank - urgent), host_pointer, follows)
        tl.store(later + 2 * LIST_LENGTH + (rank - urgent), address, follows)
        tl.store(slots + evicted, -1, evicted >= 0)
        tl.store(slots + expert, slot, kept)
        tl.store(owners + slot, expert, kept)
        entry = tl.where(fetched, address, entry)

    tl.store(table, entry, absent | arrived)
    tl.store(table + STRIDE, tl.where(entry == 0, 0, entry + up_offset), absent | arrived)
    tl.store(table + 2 * STRIDE, tl.where(entry == 0, 0, entry + down_offset), absent | arrived)
    near = tl.maximum(REACH - tl.abs(heat - now), 0)
    heat = tl.maximum(heat, now) + near * near * near * near // (REACH * REACH * REACH * REACH // HALF_LIFE)
    tl.store(heats + expert, heat, routes > 0)
    tl.store(keys + slot, tl.where(follows | is_kept, BUSY, (heat + 1) << SLOT_BITS | slot), (routes > 0) & (slot >= 0))
    tl.store(missed, urgent_by_kernel)
    tl.store(missed + 1, urgent)
    tl.store(later, tl.minimum(following_by_kernel, following))
    tl.store(later + 1, following)
    tl.store(counters + CLOCK, now + ticks)
    tl.store(counters + MISSED, missed_before + (totals >> 48))
    tl.store(counters + COLD, cold_before + (totals >> 32 & 0xFFFF))
    tl.store(counters + OWED, owed % WHOLE)
    tl.store(counters + SAVED, saved - following * WHOLE)


def admit(ids: torch.Tensor, slot_table: SlotTable, layer_slots: LayerSlots, serving: Serving) -> None:
    """Afterwards the slot table's copy list says what to fetch, and its address tables point to where that will be.

    They hold 0 for the experts that are left to the CPU or left out, and anything for those that the step does not use.
    """
    note_call(admit, ids, slot_table, layer_slots, serving)
    (tokens, top_k), (layers, _, stride) = ids.shape, slot_table.tables.shape
    experts = len(slot_table.slots) // layers
    launch(
        _admit_kernel, (1,),
        ids, *vars(slot_table).values(), tokens, *layer_slots[:-1], TICKS * tokens * layer_slots.is_last, int(serving),
        experts, stride, top_k, slot_table.later.shape[2], power_of_two(experts), _SCANNED,
        num_warps=warps_of(256, ids.device),
    )  # fmt: skip
