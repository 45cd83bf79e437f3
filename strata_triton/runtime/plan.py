"""Where everything goes, worked out from byte counts before anything is allocated: on Arc, too much hangs the host."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import ArgumentError, DeviceError
from ..kernels.directory import MOST_SAVED
from ..kernels.paths import PathRules
from ..sizes import GIB, MIB, size_text
from .machine import Machine
from .needs import LONGEST_GRAPH, RING_ENTRIES, Needs
from .options import LoadOptions

_log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 8192
SHORT_READ = 16  # tokens; on an H100 two windows beat a chunk, and three lose to it
_GPU_PREFILL, _CPU_PREFILL, _LEAST_PREFILL = 4096, 512, 64
_WINDOW_BYTES = 64 * MIB  # for decode's activations, and the rounding of torch's allocator
_LIBRARY_BYTES = 256 * MIB  # an allowance for the vendor's GEMM, with its code and workspace
_LEAST_HEADROOM, _HEADROOM_SHARE = 4 * GIB, 0.1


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


def make_plan(needs: Needs, options: LoadOptions, machine: Machine) -> Plan:
    """For one card. Raises if the model cannot fit."""
    return pin(fit(needs, options, machine), options)


def fit(needs: Needs, options: LoadOptions, machine: Machine) -> Plan:
    """The card's part."""
    context = options.context or min(DEFAULT_CONTEXT, needs.config.trained_context)
    if context > needs.config.trained_context:
        _log.warning("the model was trained on %d tokens, so text may be poor past that", needs.config.trained_context)
    if context > (longest := needs.longest_context(machine.largest_allocation)):
        raise DeviceError(
            f"a layer's cache for {context} tokens passes the card's limit for one allocation; "
            f"lower context to {longest}"
        )
    prefill = min(options.prefill or (_GPU_PREFILL if machine.on_gpu else _CPU_PREFILL), context)
    if prefill > (most := needs.longest_chunk(machine.largest_allocation)):
        _log.warning("prefill is lowered to %d, or a buffer would pass the card's limit for one allocation", most)
        prefill = most

    budget, reserve = _budget(options, machine)
    may_use_library = machine.on_gpu and PathRules.given(options.prompt_path).path in ("onemkl", "xmx-staged")
    spec = min(options.spec, context) if options.draft else 1
    plan = Plan(needs, machine, context, prefill, budget, reserve, _LIBRARY_BYTES * may_use_library, spec=spec)
    may_share = options.switch("verify_stepped") and (
        machine.on_gpu if options.cpu_share == "auto" else options.cpu_share
    )
    plan = place(replace(plan, may_share=bool(may_share)), options)
    while _shortfall(plan, options) and options.prefill is None and plan.prefill > _LEAST_PREFILL:
        plan = place(replace(plan, prefill=plan.prefill // 2), options)
    if _shortfall(plan, options):
        raise _refusal(plan, options)
    if plan.prefill < prefill:
        _log.warning(
            "prefill is lowered to %d to fit, so prompts are slower; a shorter context leaves more", plan.prefill
        )
    usual = SHORT_READ if plan.pools and machine.on_gpu else 0
    return replace(plan, short_read=usual if options.short_read is None else options.short_read)


def _budget(options: LoadOptions, machine: Machine) -> tuple[int, int]:
    """And the reserve. One that is asked for comes out of `vram` too; the usual one only out of what is free."""
    limit = machine.vram if options.vram is None else min(options.vram, machine.vram)
    if options.vram_reserve_mib is not None:
        return max(limit - options.vram_reserve_mib * MIB, 0), options.vram_reserve_mib * MIB
    return max(min(limit, machine.vram - machine.usual_reserve), 0), machine.usual_reserve


def spare_bytes(plan: Plan, options: LoadOptions) -> int:
    """Of the budget. With `vram`, the CPU stands in for a card, and its mapped weights count."""
    return plan.budget - plan.device_bytes + (plan.mapped_bytes if options.vram is None else 0)


def _shortfall(plan: Plan, options: LoadOptions) -> int:
    return max(-spare_bytes(plan, options), 0)


def place(plan: Plan, options: LoadOptions) -> Plan:
    """All resident if that fits. Otherwise a cache, whose slots lend a prompt what the card lacks."""
    resident, wanted = replace(plan, pools=(), borrowed_bytes=0), options.expert_cache
    if (wanted is None or wanted >= resident.expert_bytes) and not _shortfall(resident, options):
        return resident
    if wanted is not None and wanted < (least := min(shape.file_bytes for shape in plan.needs.shapes)):
        raise ArgumentError(f"expert_cache is {wanted} bytes, which holds no expert; raise it to {least} or more")

    def with_slots(size: int) -> Plan:
        cached = replace(resident, pools=_allot(plan.needs, size))
        lent = min(_shortfall(cached, options), cached.expert_bytes, cached.prompt_bytes(plan.prefill))
        return replace(cached, borrowed_bytes=lent)

    if wanted is not None:
        return with_slots(wanted)
    # Slots that a prompt borrows cost nothing. Above those, spare slots make the total uneven: hence the search.
    high = resident.expert_bytes
    low = min(with_slots(0).prompt_bytes(plan.prefill), high)
    while high - low > 1:
        middle = (low + high + 1) // 2
        low, high = (low, middle) if _shortfall(with_slots(middle), options) else (middle, high)
    return with_slots(low)


def _allot(needs: Needs, size: int) -> tuple[Pool, ...]:
    """Each pool gets the same share of its experts, and what is left goes to those that rounding took most from."""
    layers = defaultdict(list)
    for layer, shape in enumerate(needs.shapes):
        layers[shape.slot_bytes].append(layer)
    experts = {slot: len(own) * needs.config.experts for slot, own in layers.items()}
    whole = sum(slot * count for slot, count in experts.items())
    slots = {slot: min(count * size // whole, count) for slot, count in experts.items()}
    left = size - sum(slot * count for slot, count in slots.items())
    for slot in sorted(slots, key=lambda slot: -(experts[slot] * size % whole)):
        if slot <= left and slots[slot] < experts[slot]:
            slots[slot], left = slots[slot] + 1, left - slot
    return tuple(Pool(slot, tuple(own), slots[slot]) for slot, own in layers.items())


def _refusal(plan: Plan, options: LoadOptions) -> DeviceError:
    short, machine, parts = _shortfall(plan, options), plan.machine, plan.device_parts
    remedies = []
    if limited := options.vram is not None and options.vram <= machine.vram - plan.reserve:
        remedies.append(f"raise vram to {-(-((options.vram or 0) + short) // MIB)}MiB")
    elif machine.on_gpu:
        remedies.append("close what else uses the card")
    if plan.reserve >= short and (options.vram_reserve_mib or not limited):
        remedies.append(f"lower vram_reserve_mib to {(plan.reserve - short) // MIB}")
    if options.expert_cache is not None and plan.expert_bytes > short:
        remedies.append("lower expert_cache")
    if plan.needs.draft_bytes:
        remedies.append("use draft None")
    if plan.cache_bytes > short:
        remedies.append("lower context")
    if options.prefill and plan.prompt_bytes(plan.prefill) > short:
        remedies.append("lower prefill")
    remedies.append("use a smaller quantization" + " or device 'cpu'" * machine.on_gpu)
    listed = ", ".join(f"{name} {size_text(size)}" for name, size in parts.items() if size)
    have = f"vram allows {size_text(plan.budget)}" if limited else f"{size_text(plan.budget)} are free"
    return DeviceError(
        f"the model needs {size_text(plan.budget + short)} on {machine.name} with a context of {plan.context}, "
        f"but {have}, which is {size_text(short)} short ({listed}); {', or '.join(remedies)}"
    )


def pin(plan: Plan, options: LoadOptions) -> Plan:
    """Whole layers come first: the host must step in at each layer that has an expert only in the file."""
    machine, given = plan.machine, options.switch("resident_headroom_gib")
    usual = max(_LEAST_HEADROOM, int(_HEADROOM_SHARE * machine.ram.total))
    plan = replace(plan, headroom=usual if given is None else int(given * GIB))
    free = machine.ram.free if machine.on_gpu else machine.vram
    if (taken := plan.taken_ram) > free and machine.present:
        raise DeviceError(
            f"the model needs {size_text(taken)} of RAM before any expert is pinned, but {size_text(free)} are free, "
            f"which is {size_text(taken - free)} short; lower context, close other programs, or raise the "
            "container's memory limit"
        )
    if not plan.pools:
        return plan

    room, whole = plan.spare_ram, plan.needs.raw_bytes(plan.own_experts)
    wanted = options.ram if options.ram is not None else whole * (machine.on_gpu or options.resident_experts)
    if options.resident_experts and min(room, wanted) < whole:
        limit, remedy = ("ram allows", "raise ram") if wanted < room else ("RAM has room for", "free some")
        raise DeviceError(
            f"resident_experts pins {size_text(whole)}, but {limit} {size_text(min(room, wanted))}, which is "
            f"{size_text(whole - min(room, wanted))} short; {remedy}, lower STRATA_RESIDENT_HEADROOM_GIB "
            f"(now {plan.headroom / GIB:.1f}), or leave out resident_experts to read the rest from the file"
        )
    lacks_ram = room < min(wanted, whole) and machine.present
    if lacks_ram and not options.helpers:
        _log.warning(
            "RAM has room for %s of the experts' %s, so the rest are read from the file, which is slower; "
            "STRATA_RESIDENT_HEADROOM_GIB leaves %.1f free",
            *(size_text(room), size_text(whole), plan.headroom / GIB),
        )
    left, pinned = min(room, wanted), 0
    for shape, own in zip(plan.needs.shapes, plan.own_experts, strict=True):
        count = min(left // shape.raw_bytes, own)
        pinned, left = pinned + count, left - count * shape.raw_bytes
        if count < own:
            break
    return replace(plan, pinned_experts=pinned, lacks_ram=lacks_ram)
