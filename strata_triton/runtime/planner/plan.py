"""A plan: where everything goes, and the bytes that this takes on each card and on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...kernels.matrices import DECODE_ROWS, LONGEST_GRAPH, STEP_ROWS
from ...kernels.slot_table import MOST_SAVED
from ...modelfile.reading import DIRECT_BYTES
from ...options import LEAST_PARALLEL, LoadOptions
from ...support.copying import THREADS
from ...support.sizes import MIB
from .machine import Machine
from .needs import RING_ENTRIES, Needs
from .speeds import Network
from .spreading import spread

_DECODE_BYTES = 64 * MIB  # for decode's activations, and the rounding of torch's allocator
# The driver's memory for a decode step's graph, in one piece and with graph breaks. An H100 takes 5 and 18 MiB.
_GRAPH_BYTES, _BROKEN_GRAPH_BYTES = 6 * MIB, 20 * MIB
_SHORT_CHAT = 2048  # positions for which the KV cache never needs the experts' slots
LENT_SLAB_BYTES = 128 * MIB  # the expert cache lends its slots in pieces of up to this size
_MOST_CHUNKS = 8  # in a group
_LARGEST_LOAN = 0.85  # of the slots, for a group of chunks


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
class PeerPlan(CardPlan):
    """What a peer holds, and what it takes part in."""

    number: int = 0  # among the peers that the options name
    network: Network | None = None  # the way to it, if it is a worker that the user has started
    decodes: bool = True  # otherwise the main card's tiers have its experts too
    prefills: bool = True
    sums: bool = False  # it returns a sum for each token, and not a row for each route
    is_direct: bool = False  # its exchange buffers lie on the main card
    ram_bytes: int = 0  # of the experts that its card has no room for, and keeps in a cache
    why: str = ""  # it is left out of prompts or of decode

    @property
    def duty(self) -> str:
        return "prompts only" if not self.decodes else "prompts and decode" if self.prefills else "decode only"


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
    group_bytes: int = 0  # what is set aside for the buffers of a group of chunks, besides the slots that it borrows
    swaps: bool = False  # RAM has room for only some of the experts, so it swaps them with the cache
    ram_counts: tuple[int, ...] = ()  # how many of each layer's experts start in RAM; none if it holds none
    pageable_counts: tuple[int, ...] = ()  # and how many of those are beyond what the system would pin
    lacks_ram: bool = False  # RAM is too small to hold as many as the options allow
    headroom: int = 0  # the RAM that stays free
    spec: int = 1  # tokens in the longest verify batch
    parallel: int = LEAST_PARALLEL  # sequences that may run at once
    kv_spare: int = 0  # bytes that nothing else needs, and that the KV cache may take
    prefix_cache: int = 0  # the most host memory for checkpoints and swapped pages
    pins_prefix_cache: bool = True
    may_use_cpu: bool = False  # the CPU may compute some of the misses
    cards: tuple[CardPlan, ...] = ()  # the peers, and then the helpers
    idle_peers: tuple[tuple[str, str], ...] = ()  # the name of each peer that is not used, and the reason
    kept: tuple[int, ...] = ()  # beside other cards, how many of each layer's experts the main one starts with
    maps_tables: bool = False  # the embedding tables are read at the load, so that no prompt waits for the disk

    @property
    def peers(self) -> list[PeerPlan]:
        return [card for card in self.cards if isinstance(card, PeerPlan)]

    @property
    def peers_prefill(self) -> bool:
        return any(peer.prefills for peer in self.peers)

    @property
    def peers_decode(self) -> bool:
        return any(peer.decodes for peer in self.peers)

    @property
    def splits_chunks(self) -> bool:
        """Whether chunks may be split for the peers.

        Not on numba, where the bits would change, nor if a worker would move its experts once for each micro-batch.
        Nothing is gained by peers on the main card itself, which runs one process's kernels at a time.
        """
        peers = [peer for peer in self.peers if peer.prefills]
        overlaps = any(peer.machine.name != self.machine.name for peer in peers)
        return overlaps and self.machine.repacked and not any(peer.ram_bytes for peer in peers)

    @property
    def splits_steps(self) -> bool:
        """Whether decode steps may be split. A card of this machine answers too soon for that to gain."""
        return self.peers_decode and all(peer.sums for peer in self.peers if peer.decodes)

    def exchange_bytes(self, tokens: int, direct: bool) -> int:
        """Sum the buffers for the peers that take part in prompts: those that copy directly, or the others."""
        chosen = (peer for peer in self.peers if peer.prefills and peer.is_direct == direct)
        return sum(sum(self.needs.exchange_bytes(tokens, peer.sums)) for peer in chosen)

    @property
    def helpers(self) -> list[CardPlan]:
        return [card for card in self.cards if card.role == "helper"]

    @property
    def kv_loan(self) -> int:
        """The most of the slots that the KV cache may borrow. It leaves them the room of a prompt's buffers.

        If it can do so and still hold a whole context, it also leaves what a step needs, which saves the spare slots.
        """
        if not self.pools:
            return 0
        loan = max(self.expert_bytes - self.prompt_bytes(self.prefill) - LENT_SLAB_BYTES, 0)
        needed = max((self._step_experts + self._busy_slots(pool) + 1) / max(pool.slots, 1) for pool in self.pools)
        smaller = int(self.expert_bytes * (1 - needed)) - LENT_SLAB_BYTES
        holds_context = smaller >= self.needs.layout.bytes_for_context(self.context)
        return min(loan, smaller) if holds_context and not self.swaps else loan

    @property
    def least_pages(self) -> int:
        return self.needs.layout.pages_for(min(self.context, _SHORT_CHAT)) + 1

    @property
    def least_kv_bytes(self) -> int:
        """The size of the pages and the state that are allocated at the load."""
        return self.needs.layout.bytes_for(self.least_pages, 1)

    @property
    def kv_bytes(self) -> int:
        """What is set aside for pages and states. With the loan, that holds one sequence of the whole context."""
        return max(self.needs.layout.bytes_for_context(self.context) - self.kv_loan, self.least_kv_bytes)

    @property
    def kv_limit(self) -> int:
        return self.kv_bytes + self.kv_spare + self.kv_loan

    def kv_loan_for(self, size: int) -> int:
        """Return how much of a KV cache of this size must be borrowed from the slots."""
        return max(size - self.kv_bytes - self.kv_spare, 0)

    @property
    def cache_bytes(self) -> int:
        """The same as `kv_bytes`, with the constants for each position."""
        return self.kv_bytes + self.context * self.needs.position_bytes

    @property
    def step_rows(self) -> int:
        """The most rows of a decode step. Drafts get only those that the decode kernels take."""
        drafting = DECODE_ROWS if self.pools or self.peers else STEP_ROWS  # each row may cost spare slots
        rows = max(self.parallel, min(self.parallel * self.spec, drafting))
        return min(rows, STEP_ROWS) if self.peers_decode else rows

    @property
    def step_sizes(self) -> list[int]:
        """The numbers of rows that a decode step may have. Each has a graph, so the large ones lie further apart."""
        every, stride = (max(self.spec, LEAST_PARALLEL), 2) if self.pools else (STEP_ROWS, 4)  # graphs cost slots
        strides = {
            rows: 1 if rows <= every else stride if rows <= STEP_ROWS else 4 if rows <= 32 else 8
            for rows in range(1, self.step_rows)
        }
        return [*(rows for rows, apart in strides.items() if rows % apart == 0), self.step_rows]

    @property
    def most_drafts(self) -> int:
        """The most drafts in a step, and at least one."""
        return max(min(self.step_rows, STEP_ROWS) - 1, 1)

    @property
    def decode_rows(self) -> int:
        """The most rows that the executor of decode steps gets, which also takes short prefills."""
        return max(self.step_rows, DECODE_ROWS)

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
    def _step_experts(self) -> int:
        """The most experts that a decode step uses in one layer."""
        return min(self.decode_rows * self.needs.config.top_k, self.needs.config.experts)

    def _busy_slots(self, pool: Pool) -> int:
        """Return how many of a pool's slots the background copies of its other layers may hold."""
        return MOST_SAVED * (len(pool.layers) - 1) if self.may_use_cpu else 0

    @property
    def spare_slots(self) -> int:
        """Slots outside the pools, for the experts of a decode step that a very small pool has no room for."""
        if self.swaps and self.pools:  # all of a pool's slots may hold the only copies
            return self._step_experts
        lent = self.kv_loan and self.kv_loan + LENT_SLAB_BYTES  # the KV cache borrows whole slabs
        left = 1 - lent / max(self.expert_bytes, 1)
        free = [max(int(pool.slots * left) - self._busy_slots(pool), 0) for pool in self.pools]
        return max([0, *(self._step_experts - slots for slots in free)])

    @property
    def prompts_use_cpu(self) -> bool:
        return self.may_use_cpu and bool(self.pools) and not (self.needs.exact or self.peers_prefill)

    def prompt_bytes(self, tokens: int, all_logits: bool = True, chunks: int = 1, end: int = 0) -> int:
        """Return the size of all the buffers of a prefill chunk, or of a group of `chunks`, in a prompt up to `end`."""
        needs = self.needs
        size = needs.chunk_bytes(tokens, end or self.context, self.machine.on_gpu, in_one_block=bool(self.pools))
        size += (chunks - 1) * needs.waiting_chunk_bytes(tokens)
        if self.peers_prefill:  # the rows that arrive, or those that the main card makes in a lost peer's stead
            one = sum(needs.exchange_bytes(tokens))
            size += one + max(one, self.exchange_bytes(tokens, direct=False))
        if self.prompts_use_cpu:
            size += 6 * needs.cpu_rows(tokens) * needs.config.width  # its results, in float32 and in float16
        if all_logits:
            size += needs.logit_bytes(tokens)
        return size + (needs.ring_bytes(tokens, chunks) if self.pools else 0)

    def loan_for(self, tokens: int, all_logits: bool, chunks: int = 1, end: int = 0) -> int:
        """Return the bytes of the expert cache that a prefill chunk, or a group, borrows for its buffers."""
        set_aside = self.prompt_bytes(self.prefill) - self.borrowed_bytes + self.group_bytes
        return max(self.prompt_bytes(tokens, all_logits, chunks, end) - set_aside, 0)

    def group_size(self, all_logits: bool, withheld: int = 0) -> int:
        """Return the most chunks that go through each block together, so that its experts are moved once for all.

        The KV cache has `withheld` so many bytes of the slots.
        """
        if not self.pools or self.peers_prefill or self.prefill <= DECODE_ROWS:
            return 1
        slots = self.expert_bytes - withheld
        counts = zip(self.needs.passes, self.main_experts, self.slot_counts, strict=True)
        again = [(passes - 1) * (experts - held) for passes, experts, held in counts]  # a looped layer's, in each pass
        missing = self.needs.slot_bytes(self.main_experts) - slots + self.needs.slot_bytes(again)
        for chunks in range(self.most_chunks, 1, -1):
            loan = self.loan_for(self.prefill, all_logits, chunks)
            evicted = loan - self.loan_for(self.prefill, all_logits)  # these cross twice more: for it, and after it
            if loan <= _LARGEST_LOAN * slots and 2 * evicted < (chunks - 1) * missing:
                return chunks
        return 1

    @property
    def most_chunks(self) -> int:
        """The longest group that the context allows."""
        return min(-(-self.context // self.prefill), _MOST_CHUNKS)

    @property
    def buffer_bytes(self) -> int:
        """The size of the buffers, without what prefill borrows from the expert cache."""
        needs, size = self.needs, self.prompt_bytes(self.prefill) - self.borrowed_bytes + self.group_bytes
        if self.machine.on_gpu:
            size += _DECODE_BYTES + needs.step_bytes(self.step_rows, self.most_drafts)
            size += needs.chunk_bytes(min(self.prefill, LONGEST_GRAPH), 0, on_gpu=False)
        if self.pools:
            size += self.spare_slots * needs.largest_expert + needs.staging_bytes
        if self.pools and self.may_use_cpu:
            size += needs.largest_expert  # the staging buffer of the background copies
        if self.pools and self.swaps:
            size += needs.saved_state_bytes + needs.staging_bytes  # to repeat a step, and to write experts back
        if self.peers:
            size += self.exchange_bytes(self.prefill, direct=True) + 2 * needs.staging_bytes  # for a lost one's experts
        if self.machine.on_gpu:
            sizes, broken = len(self.step_sizes), self.peers_decode + (self.swaps + self.may_use_cpu) * bool(self.pools)
            broken += 2 * self.splits_steps  # each half has its breaks
            size += sizes * (_GRAPH_BYTES + broken * _BROKEN_GRAPH_BYTES)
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
        """How many of each layer's experts other processes have in their charge."""
        counts = [peer.experts for peer in self.peers if peer.decodes and peer.experts]
        return tuple(map(sum, zip(self.needs.elsewhere or (0,) * self.needs.layers, *counts, strict=True)))

    @property
    def main_experts(self) -> tuple[int, ...]:
        """How many of each layer's experts the main card computes."""
        return tuple(self.needs.config.experts - count for count in self.peer_experts)

    @property
    def pool_of_layers(self) -> tuple[int, ...]:
        """The index of each layer's pool."""
        pools = {layer: index for index, pool in enumerate(self.pools) for layer in pool.layers}
        return tuple(pools[layer] for layer in range(self.needs.layers))

    def spread_over_layers(self, slots: Sequence[int]) -> tuple[int, ...]:
        """Divide a number for each pool among its layers, by their passes. The last layers get the remainder."""
        counts, needs = [0] * self.needs.layers, self.needs
        for pool, count in zip(self.pools, slots, strict=True):
            layers = pool.layers[::-1]
            limits, passes = [needs.config.experts] * len(layers), [needs.passes[layer] for layer in layers]
            for layer, part in zip(layers, spread(limits, [1] * len(layers), count, passes), strict=True):
                counts[layer] = part
        return tuple(counts)

    @property
    def slot_counts(self) -> tuple[int, ...]:
        """Each layer's part of the slots."""
        return self.spread_over_layers([pool.slots for pool in self.pools])

    @property
    def in_ram(self) -> tuple[int, ...]:
        return self.ram_counts or (0,) * self.needs.layers

    @property
    def pageable(self) -> tuple[int, ...]:
        return self.pageable_counts or (0,) * self.needs.layers

    @property
    def pinned_experts(self) -> int:
        return sum(self.ram_counts) - sum(self.pageable_counts)

    @property
    def unheld_counts(self) -> list[int]:
        """How many of each layer's experts are neither in RAM nor on another card."""
        counts = zip(self.main_experts, self.in_ram, *(card.experts for card in self.helpers), strict=True)
        return [count - sum(held) if self.pools else 0 for count, *held in counts]

    @property
    def margins(self) -> list[int]:
        """For each pool, how many of its coldest slots keep a copy in RAM, so that they can be evicted at once.

        That is one token's routes. It is 0 if RAM holds all of the pool's experts, or too few to spare as many.
        """
        config, unheld, margins = self.needs.config, self.unheld_counts, []
        for pool in self.pools:
            routes = (self.needs.passes[layer] * config.top_k for layer in pool.layers)
            margin = min(sum(min(count, -(-config.experts // 8)) for count in routes), pool.slots)
            has_room = 2 * sum(self.in_ram[layer] for layer in pool.layers) >= 3 * margin
            margins.append(margin if self.swaps and has_room and any(unheld[layer] for layer in pool.layers) else 0)
        return margins

    @property
    def file_counts(self) -> tuple[int, ...]:
        """How many of each layer's experts only the file has. Slots count where RAM takes what they evict."""
        unheld, counts = self.unheld_counts, []
        for pool, margin in zip(self.pools, self.margins, strict=True):
            only_in_slots = pool.slots - margin if margin and not self.helpers else 0
            counts.append(max(sum(unheld[layer] for layer in pool.layers) - only_in_slots, 0))
        return self.spread_over_layers(counts)

    @property
    def file_experts(self) -> int:
        return sum(self.file_counts)

    @property
    def holds_experts(self) -> bool:
        """Whether the main device has experts in its own memory. The CPU uses them in the mapped file instead."""
        return self.machine.on_gpu or bool(self.pools or self.kept)

    @property
    def tier_counts(self) -> dict[str, tuple[int, ...]]:
        """How many of each layer's experts each tier has once the cache is full. One in two tiers counts in the faster.

        On the CPU, "ram" is the mapped file, and "vram" a cache that stands in for a card's.
        """
        main = np.array(self.main_experts, int)
        counts = {"vram": main * self.holds_experts, "ram": main * 0, "file": main * 0}
        if self.pools:
            counts["vram"] = np.minimum(self.slot_counts, main)
        if self.peers_decode:
            counts["peer"] = np.array(self.peer_experts, int)
        rest = main - counts["vram"]
        if self.helpers:
            counts["helpers"] = np.minimum(np.sum([card.experts for card in self.helpers], 0), rest)
            rest -= counts["helpers"]
        if self.pools:
            counts["file"] = np.minimum(self.file_counts, rest)
        counts["ram"] = rest - counts["file"]
        return {tier: tuple(numbers.tolist()) for tier, numbers in counts.items()}

    @property
    def host_buffers(self) -> dict[str, int]:
        """The host's memory besides the experts and the prefix cache. It is pinned before them."""
        needs, read_buffers = self.needs, RING_ENTRIES * self.needs.read_buffer_bytes
        parts = {"read buffers": 0}
        if any(self.unheld_counts) or any(self.pageable):
            parts["read buffers"] = read_buffers + THREADS * min(DIRECT_BYTES, needs.read_buffer_bytes)
        if self.prompts_use_cpu:  # the chunk's activations, and about five rows for each of the CPU's routes
            parts["CPU buffers"] = 4 * needs.config.width * (self.prefill + 5 * needs.cpu_rows(self.prefill))
        if self.pools and self.machine.on_gpu and needs.epilogue_bytes:  # the CPU computes experts with its own copy
            parts["experts' biases"] = needs.epilogue_bytes
        if self.cards:
            # A direct one's too, since its copies may fail their test.
            with_peers = sum(self.exchange_bytes(self.prefill, direct) for direct in (False, True))
            parts["exchange buffers"] = with_peers + (read_buffers if self.helpers else 0)
        return parts

    @property
    def host_parts(self) -> dict[str, int]:
        parts, pageable = {"prefix cache": self.prefix_cache} | self.host_buffers, self.needs.raw_bytes(self.pageable)
        if self.cards:
            parts["lookup tables"] = self.needs.table_bytes if self.maps_tables else 0
        parts["pinned experts"] = self.needs.raw_bytes(self.in_ram) - pageable
        return parts | ({"pageable experts": pageable} if pageable else {})

    @property
    def taken_ram(self) -> int:
        cards = sum(card.device_bytes for card in self.cards if card.machine.shares_ram)
        main = self.device_bytes - self.mapped_bytes if self.machine.shares_ram else 0
        return sum(self.host_parts.values()) + main + cards

    @property
    def spare_ram(self) -> int:
        return max(self.machine.ram.free - self.taken_ram - self.headroom, 0)


def spare_bytes(plan: Plan, options: LoadOptions) -> int:
    """Return what is left of the budget. With `vram`, the CPU stands in for a card, and its mapped weights count."""
    return plan.budget - plan.device_bytes + (plan.mapped_bytes if options.vram is None else 0)
