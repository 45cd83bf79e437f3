"""Look a window's experts up in the cache, and give each miss a slot, with no host read. The twin is in `plain`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..directory import HALF_LIFE, SLOT_BITS, TICKS, Directory, Place
from ..formats.intrinsics import await_inputs
from ..tiles import power_of_two, warps_of
from .launching import launch
from .watching import watched

_SCANNED = 2048  # slots at a time


@triton.jit(do_not_specialize=range(13, 20))
def _admit_kernel(
    ids: tl.tensor,
    tables: tl.tensor,
    homes: tl.tensor,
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
    tokens: tl.tensor,
    layer: tl.tensor,
    first_slot: tl.tensor,
    end_slot: tl.tensor,
    up_offset: tl.tensor,
    down_offset: tl.tensor,
    ticks: tl.tensor,
    EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr,
    USED: tl.constexpr,
    HALF_LIFE: tl.constexpr,
    SLOT_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    SCANNED: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """One program, with a lane for each of the layer's experts."""
    await_inputs(OVERLAP)
    BUSY: tl.constexpr = 1 << 62
    REACH: tl.constexpr = 8 * HALF_LIFE
    own = tl.arange(0, BLOCK)
    expert = layer * EXPERTS + own
    slot = tl.load(slots + expert, own < EXPERTS, other=-1).to(tl.int32)
    heat, home = tl.load(heats + expert, own < EXPERTS, other=0), tl.load(homes + expert, own < EXPERTS, other=0)
    now, earlier = tl.load(counters), tl.load(counters + 1)
    routes = tl.zeros((BLOCK,), tl.int32)
    token = 0
    while token < tokens:
        for turn in tl.static_range(USED):
            routes += (own == tl.load(ids + token * USED + turn)).to(tl.int32)
        token += 1
    absent = (routes > 0) & (slot < 0)
    totals = tl.sum(tl.where(absent, routes << 16 | 1, 0), 0)
    misses = totals & 0xFFFF
    tl.debug_barrier()

    if misses > 0:
        tl.store(keys + slot, BUSY, (routes > 0) & (slot >= 0))
        rank = tl.cumsum(absent.to(tl.int32), 0) - 1
        tl.debug_barrier()
        least, found, done = tl.full((), -1, tl.int64), 0, 0
        while done < misses:
            lanes = tl.full((SCANNED,), BUSY, tl.int64)
            start = first_slot
            while start < end_slot:
                index = start + tl.arange(0, SCANNED)
                key = tl.load(keys + index, index < end_slot, other=-1)
                lanes = tl.minimum(lanes, tl.where(key > least, key, lanes))
                start += SCANNED
            least = tl.min(lanes, 0)
            slot = tl.where(absent & (rank == done) & (least < BUSY), (least & (1 << SLOT_BITS) - 1).to(tl.int32), slot)
            found += (least < BUSY).to(tl.int32)
            done += 1
        kept = absent & (slot >= 0)
        evicted = tl.load(owners + slot, kept, other=-1)
        address = tl.load(addresses + slot, kept, other=0)
        address += tl.load(spares + (rank - found), absent & (slot < 0), other=0)
        tl.debug_barrier()
        tl.store(missed + 2 + rank, expert, absent)
        tl.store(sources + rank, home, absent)
        tl.store(targets + rank, address, absent)
        tl.store(slots + evicted, -1, evicted >= 0)
        tl.store(slots + expert, slot, kept)
        tl.store(owners + slot, expert, kept)
        table = tables + layer * (3 * STRIDE) + own
        tl.store(table, address, absent)
        tl.store(table + STRIDE, address + up_offset, absent)
        tl.store(table + 2 * STRIDE, address + down_offset, absent)

    near = tl.maximum(REACH - tl.abs(heat - now), 0)
    heat = tl.maximum(heat, now) + near * near * near * near // (REACH * REACH * REACH * REACH // HALF_LIFE)
    tl.store(heats + expert, heat, routes > 0)
    tl.store(keys + slot, (heat + 1) << SLOT_BITS | slot, (routes > 0) & (slot >= 0))
    tl.store(missed, misses)
    tl.store(counters, now + ticks)
    tl.store(counters + 1, earlier + (totals >> 16))


@watched
def admit(ids: torch.Tensor, directory: Directory, place: Place) -> None:
    """Afterwards the directory's orders say what to fetch, and its tables point to where that will be."""
    (tokens, used), (layers, _, stride) = ids.shape, directory.tables.shape
    experts = len(directory.slots) // layers
    launch(
        _admit_kernel, (1,),
        ids, *vars(directory).values(), tokens, *place[:-1], TICKS * tokens * place.is_last,
        experts, stride, used, HALF_LIFE, SLOT_BITS, power_of_two(experts), _SCANNED,
        num_warps=warps_of(256, ids.device),
    )  # fmt: skip
