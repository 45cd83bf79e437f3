"""A plan: where everything goes, and the bytes that this takes on each card and on the host."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ...kernels.slot_table import MOST_SAVED
from ...support.sizes import MIB
from .machine import Machine
from .needs import LONGEST_GRAPH, RING_ENTRIES, Needs

_DECODE_BYTES = 64 * MIB  # for decode's activations, and the rounding of torch's allocator


class Pool(NamedTuple):
    """Slots of the expert cache for all the layers whose experts have one size, so that no slot has room to spare."""

    slot_bytes: int
    layers: tuple[int, ...]
    slots: int


@dataclass(frozen=True)
class CardPlan:
    """What a further card holds."""

    role: str  # "peer" or "helper"
    machine: Machine
    budget: int
    driver_bytes: int
    buffer_bytes: int
    exchange_bytes: int = 0
    expert_bytes: int = 0
    experts: tuple[int, ...] = ()  # how many of each layer's

    @property
    def device_parts(self) -> dict[str, int]:
        exchange = {"exchange buffers": self.exchange_bytes} if self.role == "peer" else {}
        return {"driver": self.driver_bytes, "buffers": self.buffer_bytes, **exchange, "experts": self.expert_bytes}

    @property
    def device_bytes(self) -> int:
        return sum(self.device_parts.values())

    @property
    def room(self) -> int:
        return self.budget - self.device_bytes


@dataclass(frozen=True)
class Plan:
    """The planner's choices. Its properties add up the bytes that follow from them."""

    needs: Needs
    machine: Machine
    context: int
    prefill: int
    budget: int  # the bytes that may be used on the main device
    reserve: int  # and those that stay free beside them
    library_bytes: int = 0  # for the vendor's GEMM
    short_read: int = 0  # prompts of up to so many tokens take the decode kernels
    pools: tuple[Pool, ...] = ()  # none if all the experts are resident
    borrowed_bytes: int = 0  # the most of the slots that a prompt takes for its buffers
    pinned_experts: int = 0  # how many, from the first layer on, without the peer's
    lacks_ram: bool = False  # RAM is too small to pin as many as the options allow
    headroom: int = 0  # the RAM that stays free
    spec: int = 1  # tokens in the longest verify batch
    may_use_cpu: bool = False  # the CPU may compute some of decode's misses
    cards: tuple[CardPlan, ...] = ()  # the peer, if any, and then the helpers
    kept: tuple[int, ...] = ()  # beside other cards, how many of each layer's experts the main one starts with
    peer_prefills: bool = False  # the peer takes part in prefill too
    maps_tables: bool = False  # the embedding tables are read at the load, so that no prompt waits for the disk

    @property
    def peer(self) -> CardPlan | None:
        return next((card for card in self.cards if card.role == "peer"), None)

    @property
    def splits_chunks(self) -> bool:
        """Whether chunks may be split for the peer. Not on numba, where nothing overlaps and the bits would change."""
        return self.peer_prefills and self.machine.repacked

    @property
    def helpers(self) -> list[CardPlan]:
        return [card for card in self.cards if card.role == "helper"]

    @property
    def cache_bytes(self) -> int:
        return self.needs.cache_bytes(self.context)

    @property
    def weight_bytes(self) -> int:
        """The size of all weights but the routed experts."""
        return self.needs.dense_bytes + self.needs.draft_bytes

    @property
    def expert_bytes(self) -> int:
        """The size of the routed experts on the main device."""
        if self.pools:
            return sum(pool.slots * pool.slot_bytes for pool in self.pools)
        return self.needs.slot_bytes(self.kept or self.main_experts)

    @property
    def spare_slots(self) -> int:
        """Slots outside the pools, for the experts of a decode step that a very small pool has no room for."""
        busy = MOST_SAVED if self.may_use_cpu else 0  # each other layer's background copies may hold so many slots
        free = [max(pool.slots - busy * (len(pool.layers) - 1), 0) for pool in self.pools]
        return max([0, *(self.needs.step_experts - slots for slots in free)])

    def prompt_bytes(self, tokens: int, all_logits: bool = True) -> int:
        """Return the size of all the buffers of a prefill chunk."""
        size = self.needs.chunk_bytes(tokens, self.context, self.machine.on_gpu, in_one_block=bool(self.pools))
        if self.peer_prefills:
            size += 2 * sum(self.needs.exchange_bytes(tokens))  # micro-batches are joined in a second copy
        if all_logits:
            size += self.needs.logit_bytes(tokens)
        return size + (self.needs.ring_bytes(tokens) if self.pools else 0)

    def loan_for(self, tokens: int, all_logits: bool) -> int:
        """Return the bytes of the expert cache that a prefill chunk borrows for its buffers."""
        return max(self.prompt_bytes(tokens, all_logits) - self.prompt_bytes(self.prefill) + self.borrowed_bytes, 0)

    @property
    def buffer_bytes(self) -> int:
        """The size of the buffers, without what prefill borrows from the expert cache."""
        needs, size = self.needs, self.prompt_bytes(self.prefill) - self.borrowed_bytes
        if self.machine.on_gpu:
            size += _DECODE_BYTES + needs.verify_bytes(self.spec)
            size += needs.chunk_bytes(min(self.prefill, LONGEST_GRAPH), 0, on_gpu=False)
        if self.pools:
            size += self.spare_slots * needs.largest_expert + needs.staging_bytes
        if self.pools and self.may_use_cpu:
            size += needs.largest_expert  # the staging buffer of the background copies
        return size

    @property
    def device_parts(self) -> dict[str, int]:
        return {
            "dense weights": self.needs.dense_bytes,
            "KV cache and state": self.cache_bytes,
            "draft head": self.needs.draft_bytes,
            "driver": self.machine.driver_bytes + self.library_bytes,
            "buffers": self.buffer_bytes,
            "experts": self.expert_bytes,
        }

    @property
    def device_bytes(self) -> int:
        return sum(self.device_parts.values())

    @property
    def mapped_bytes(self) -> int:
        """The part of `device_bytes` that the CPU uses where it lies in the mapped file."""
        if self.machine.repacked:
            return 0
        return self.weight_bytes + (0 if self.pools or self.kept else self.expert_bytes)

    @property
    def all_experts(self) -> int:
        return self.needs.layers * self.needs.config.experts

    @property
    def peer_experts(self) -> tuple[int, ...]:
        return self.peer.experts if self.peer else (0,) * self.needs.layers

    @property
    def main_experts(self) -> tuple[int, ...]:
        """How many of each layer's experts the main card computes."""
        return tuple(self.needs.config.experts - count for count in self.peer_experts)

    @property
    def pinned_counts(self) -> list[int]:
        """How many of each layer's experts are pinned in RAM."""
        starts = itertools.accumulate(self.main_experts, initial=0)
        layers = zip(self.main_experts, starts, strict=False)
        return [min(max(self.pinned_experts - start, 0), count) for count, start in layers]

    @property
    def file_counts(self) -> list[int]:
        """How many of each layer's experts a miss must read from the file."""
        counts = zip(self.main_experts, self.pinned_counts, *(card.experts for card in self.helpers), strict=True)
        return [count - sum(held) if self.pools else 0 for count, *held in counts]

    @property
    def file_experts(self) -> int:
        return sum(self.file_counts)

    @property
    def host_parts(self) -> dict[str, int]:
        needs, read_buffers = self.needs, RING_ENTRIES * self.needs.read_buffer_bytes
        parts = {"state checkpoints": needs.prefix_cache_bytes(self.context)}
        parts["read buffers"] = read_buffers if self.file_experts else 0
        if self.cards:
            with_peer = sum(needs.exchange_bytes(self.prefill)) if self.peer_prefills else 0
            parts["exchange buffers"] = with_peer + (read_buffers if self.helpers else 0)
            parts["lookup tables"] = needs.table_bytes if self.maps_tables else 0
        return parts | {"pinned experts": needs.raw_bytes(self.pinned_counts)}

    @property
    def taken_ram(self) -> int:
        cards = sum(card.device_bytes for card in self.cards if card.machine.shares_ram)
        main = self.device_bytes - self.mapped_bytes if self.machine.shares_ram else 0
        return sum(self.host_parts.values()) + main + cards

    @property
    def spare_ram(self) -> int:
        return max(self.machine.ram.free - self.taken_ram - self.headroom, 0)
