"""Where everything goes, and the bytes that this takes on each card and on the host."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ..kernels.slot_table import MOST_SAVED
from ..support.sizes import MIB
from .machine import Machine
from .needs import LONGEST_GRAPH, RING_ENTRIES, Needs

_WINDOW_BYTES = 64 * MIB  # for decode's activations, and the rounding of torch's allocator


class Pool(NamedTuple):
    """Layers whose experts have one size share their slots, so no slot has room to spare."""

    slot_bytes: int
    layers: tuple[int, ...]
    slots: int


@dataclass(frozen=True)
class CardPlan:
    role: str  # "peer" or "helper"
    machine: Machine
    budget: int
    driver_bytes: int
    buffer_bytes: int
    exchange_bytes: int = 0
    expert_bytes: int = 0
    experts: tuple[int, ...] = ()  # of each layer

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
    needs: Needs
    machine: Machine
    context: int
    prefill: int
    budget: int  # on the device
    reserve: int  # left free beside it
    library_bytes: int = 0
    short_read: int = 0
    pools: tuple[Pool, ...] = ()  # none if all the experts are resident
    borrowed_bytes: int = 0  # the most of the slots that a prompt takes for its buffers
    pinned_experts: int = 0  # counted through the layers, without the peer's
    lacks_ram: bool = False  # to pin as many as the options allow
    headroom: int = 0  # of RAM
    spec: int = 1  # tokens in the longest window
    may_share: bool = False  # misses, with the CPU
    cards: tuple[CardPlan, ...] = ()  # the peer, if any, and then the helpers
    kept: tuple[int, ...] = ()  # beside other cards, each layer's experts that this one starts with
    exchanges: bool = False  # a prompt's activations with the peer
    maps_tables: bool = False  # the embeddings and n-grams are read at the load, so that no prompt waits for the disk

    @property
    def peer(self) -> CardPlan | None:
        return next((card for card in self.cards if card.role == "peer"), None)

    @property
    def cuts_chunks(self) -> bool:
        """Nothing runs beside the numba kernels, and their attention's bits would change."""
        return self.exchanges and self.machine.repacked

    @property
    def helpers(self) -> list[CardPlan]:
        return [card for card in self.cards if card.role == "helper"]

    @property
    def cache_bytes(self) -> int:
        return self.needs.cache_bytes(self.context)

    @property
    def weight_bytes(self) -> int:
        """Besides the routed experts."""
        return self.needs.dense_bytes + self.needs.draft_bytes

    @property
    def expert_bytes(self) -> int:
        """On the device."""
        if self.pools:
            return sum(pool.slots * pool.slot_bytes for pool in self.pools)
        return self.needs.slot_bytes(self.kept or self.own_experts)

    @property
    def spare_slots(self) -> int:
        """For the experts of a window that a very small pool has no room for, beside other layers' copies."""
        free = [max(pool.slots - MOST_SAVED * (len(pool.layers) - 1) * self.may_share, 0) for pool in self.pools]
        return max([0, *(self.needs.window_experts - slots for slots in free)])

    def prompt_bytes(self, tokens: int, all_logits: bool = True) -> int:
        size = self.needs.chunk_bytes(tokens, self.context, self.machine.on_gpu, in_one_block=bool(self.pools))
        size += 2 * sum(self.needs.exchange_bytes(tokens, self.machine.repacked)) * self.exchanges  # with joined pieces
        return size + self.needs.logit_bytes(tokens) * all_logits + self.needs.ring_bytes(tokens) * bool(self.pools)

    def loan_for(self, tokens: int, all_logits: bool) -> int:
        return max(self.prompt_bytes(tokens, all_logits) - self.prompt_bytes(self.prefill) + self.borrowed_bytes, 0)

    @property
    def buffer_bytes(self) -> int:
        """Without what is borrowed."""
        needs, size = self.needs, self.prompt_bytes(self.prefill) - self.borrowed_bytes
        if self.machine.on_gpu:
            size += _WINDOW_BYTES + needs.window_bytes(self.spec)
            size += needs.chunk_bytes(min(self.prefill, LONGEST_GRAPH), 0, on_gpu=False)
        sharing = (needs.landing_bytes + needs.largest_expert) * self.may_share  # a ring for each further thread
        return size + (self.spare_slots * needs.largest_expert + needs.landing_bytes + sharing) * bool(self.pools)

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
        """Of those, the ones that the CPU uses where they lie in the file."""
        return 0 if self.machine.repacked else self.weight_bytes + (0 if self.pools or self.kept else self.expert_bytes)

    @property
    def all_experts(self) -> int:
        return self.needs.config.blocks * self.needs.config.experts

    @property
    def peer_experts(self) -> tuple[int, ...]:
        return self.peer.experts if self.peer else (0,) * self.needs.config.blocks

    @property
    def own_experts(self) -> tuple[int, ...]:
        """Of each layer, those that the main card computes."""
        return tuple(self.needs.config.experts - count for count in self.peer_experts)

    @property
    def pinned_counts(self) -> list[int]:
        before = itertools.accumulate(self.own_experts, initial=0)
        return [
            min(max(self.pinned_experts - first, 0), own) for own, first in zip(self.own_experts, before, strict=False)
        ]

    @property
    def unheld(self) -> list[int]:
        """Of each layer, those that a miss reads from the file."""
        counts = zip(self.own_experts, self.pinned_counts, *(card.experts for card in self.helpers), strict=True)
        return [(own - sum(held)) * bool(self.pools) for own, *held in counts]

    @property
    def file_experts(self) -> int:
        return sum(self.unheld)

    @property
    def host_parts(self) -> dict[str, int]:
        needs, parts = self.needs, dict[str, int]()
        if self.cards:
            exchange = sum(needs.exchange_bytes(self.prefill, self.machine.repacked)) * self.exchanges
            parts["exchange buffers"] = exchange + RING_ENTRIES * needs.staging_bytes * bool(self.helpers)
            parts["lookup tables"] = needs.table_bytes * self.maps_tables
        return {
            "state checkpoints": needs.checkpoint_bytes(self.context),
            "read buffers": RING_ENTRIES * needs.staging_bytes * bool(self.file_experts),
            **parts,
            "pinned experts": needs.raw_bytes(self.pinned_counts),
        }

    @property
    def taken_ram(self) -> int:
        cards = sum(card.device_bytes for card in self.cards if card.machine.shares_ram)
        return sum(self.host_parts.values()) + (self.device_bytes - self.mapped_bytes) * self.machine.shares_ram + cards

    @property
    def spare_ram(self) -> int:
        return max(self.machine.ram.free - self.taken_ram - self.headroom, 0)
