"""A plan for several cards. The main one reads prompts in the chunks that it would alone, so the bits stay the same."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...support.errors import DeviceError
from ...support.sizes import MIB, size_text
from ..machine import Machine
from ..needs import Needs
from ..options import LoadOptions
from ..plan import CardPlan, Plan
from ..planner import fit, make_plan, pin, place, spare_bytes
from .offers import Offer, Offers

_log = logging.getLogger(__name__)

_ROUNDING = 2 * MIB  # of each layer's allocation on a GPU
_SMALL_BYTES = 64 * MIB  # there, for tables, a peer's windows and graphs, and the test of direct copies
_STREAMING_COST = 4  # an expert takes a card at least so many times as long to fetch as to compute


def plan_with_cards(needs: Needs, options: LoadOptions, machine: Machine, offers: Offers) -> Plan:
    if not offers.all:
        return make_plan(needs, options, machine)
    for offer in offers.all:
        _check_size(needs, offer, "peer" if offer is offers.peer else "helper", offer.size, is_started=True)
    if options.vram is None and options.expert_cache is None:
        if machine.on_gpu:  # the main card would take all of itself
            promised = sum(offer.size or 0 for offer in offers.all if offer.machine.name == machine.name)
            machine = replace(machine, vram=max(machine.vram - promised, 0))
        else:  # the CPU has every expert at hand, which would leave the cards none
            options = replace(options, expert_cache=needs.config.experts * sum(_slot_sizes(needs)) // 2)
    plan = fit(needs, options, machine)
    if not plan.pools:
        _log.warning("%s holds all the experts, so no other card is used; lower vram to share them", machine.name)
        return pin(plan, options)

    helpers = list(offers.helpers)
    if offers.peer:
        plan, rest = _with_peer(plan, options, offers.peer)
        helpers[:0] = rest
    plan = pin(replace(plan, kept=plan.kept or _lasting(plan)), options)
    for offer in helpers:
        plan = _with_helper(plan, offer)
    if options.helpers and plan.lacks_ram and plan.file_experts:
        _log.warning(
            "RAM and the helpers have no room for %s of the experts, so those are read from the file, which is slower",
            size_text(needs.raw_bytes(plan.unheld)),
        )
    fits = needs.table_bytes <= plan.spare_ram
    return replace(plan, maps_tables=bool(plan.cards) and fits and not plan.file_experts)


def _slot_sizes(needs: Needs) -> list[int]:
    return [shape.slot_bytes for shape in needs.shapes]


def spread(limits: Sequence[int], sizes: Sequence[int], budget: int) -> tuple[int, ...]:
    """How many of each size fit: the same share of every limit, and then one more where rounding took most."""
    whole = max(sum(limit * size for limit, size in zip(limits, sizes, strict=True)), 1)
    budget = min(max(budget, 0), whole)
    counts = [limit * budget // whole for limit in limits]
    left = budget - sum(count * size for count, size in zip(counts, sizes, strict=True))
    for index in sorted(range(len(limits)), key=lambda index: -(limits[index] * budget % whole)):
        if sizes[index] <= left and counts[index] < limits[index]:
            counts[index], left = counts[index] + 1, left - sizes[index]
    return tuple(counts)


def _lasting(plan: Plan) -> tuple[int, ...]:
    """Each layer's share of the slots that no prompt borrows."""
    kept = [0] * plan.needs.config.blocks
    for pool in plan.pools:
        slots = pool.slots * (plan.expert_bytes - plan.borrowed_bytes) // max(plan.expert_bytes, 1)
        for turn, layer in enumerate(pool.layers):
            kept[layer] = (slots + turn) // len(pool.layers)
    return tuple(kept)


def _overhead(needs: Needs, machine: Machine, is_started: bool) -> tuple[int, int]:
    """The driver's bytes, and small buffers'."""
    return machine.driver_bytes * (not is_started), (_SMALL_BYTES + _ROUNDING * needs.config.blocks) * machine.on_gpu


def _check_size(needs: Needs, offer: Offer, role: str, size: int | None, is_started: bool) -> None:
    least = sum(_overhead(needs, offer.machine, is_started)) + min(shape.raw_bytes for shape in needs.shapes)
    if size is not None and size < least:
        remedy = (
            "raise its size" if size == offer.size else "close what else uses it, or lower vram if it is the main card"
        )
        raise DeviceError(
            f"{role} {offer.machine.name} has {size_text(size)}, which is too small for one expert: that takes "
            f"{size_text(least)}{' with the driver and buffers' * offer.machine.on_gpu}; {remedy}"
        )


def _empty_card(plan: Plan, offer: Offer, role: str) -> CardPlan:
    """With the budget that the main card and the earlier ones leave."""
    machine = offer.machine
    taken = [card.device_bytes for card in plan.cards if card.machine.name == machine.name]
    taken += [plan.device_bytes - plan.mapped_bytes] * (machine.name == plan.machine.name)
    free = machine.vram - machine.usual_reserve - sum(taken)
    if machine.shares_ram and plan.machine.on_gpu:
        free = min(free, plan.spare_ram)
    budget = max(free if offer.size is None else min(offer.size, free), 0)
    _check_size(plan.needs, offer, role, budget, bool(taken))
    return CardPlan(role, machine, budget, *_overhead(plan.needs, machine, bool(taken)))


def _with_peer(alone: Plan, options: LoadOptions, offer: Offer) -> tuple[Plan, list[Offer]]:
    """Also returns what of the card is left to lend."""
    needs, sizes, in_prompts = alone.needs, _slot_sizes(alone.needs), bool(options.switch("ep_prefill"))
    each, card = needs.config.experts, _empty_card(alone, offer, "peer")
    exchange = sum(needs.exchange_bytes(alone.prefill * in_prompts, alone.machine.repacked))
    work = needs.peer_work_bytes(alone.prefill * in_prompts, alone.machine.repacked, alone.machine.on_gpu)
    buffers = card.buffer_bytes + work + alone.library_bytes * in_prompts
    card = replace(card, buffer_bytes=buffers, exchange_bytes=exchange)
    plan = place(replace(alone, exchanges=in_prompts), options)
    if (short := card.room < min(sizes)) or spare_bytes(plan, options) < 0:
        _log.warning(
            "the peer's exchange buffers (%s with their workspace) do not fit on %s, so it is used as a helper; "
            "a lower prefill needs less",
            *(size_text(exchange + work), offer.machine.name if short else "the main card"),
        )
        return alone, [offer]

    def shared(plan: Plan) -> tuple[Plan, int]:
        """And the bytes that the card is too slow for."""
        left = [each - kept for kept in plan.kept]
        whole, wanted = each * sum(sizes), needs.slot_bytes(left)
        # Both cards end a layer together, if the main one's other work takes as long as all the experts would.
        in_time = int((whole + _STREAMING_COST * wanted) / (1 / offer.speed + _STREAMING_COST))
        counts = spread(left, sizes, min(card.room, max(in_time, min(sizes)) if offer.speed < 1 else card.room))
        own = replace(card, experts=counts, expert_bytes=needs.slot_bytes(counts))
        return replace(plan, cards=(own,)), own.room * (own.room >= max(sizes) and list(counts) != left)

    if in_prompts:  # two cards that hold all the experts need no cache
        bare = replace(plan, pools=(), borrowed_bytes=0, kept=(0,) * len(sizes))
        room = min(spare_bytes(bare, options), options.expert_cache or alone.budget)
        fixed, _ = shared(replace(bare, kept=spread([each] * len(sizes), sizes, room)))
        if room >= 0 and fixed.own_experts == fixed.kept:
            return fixed, []
    plan, unused = shared(replace(plan, kept=_lasting(plan)))
    lendable = unused >= sum(_overhead(needs, offer.machine, True)) + needs.largest_expert
    return plan, [offer._replace(size=unused)] * lendable


def _with_helper(plan: Plan, offer: Offer) -> Plan:
    """It takes experts that only the file has. Those that the main card starts with, and may evict, come last."""
    card, sizes, left = (
        _empty_card(plan, offer, "helper"),
        [shape.raw_bytes for shape in plan.needs.shapes],
        plan.unheld,
    )
    elsewhere = [max(count - kept, 0) for count, kept in zip(left, plan.kept, strict=True)]
    counts = spread(elsewhere, sizes, card.room)
    if list(counts) == elsewhere:
        room = card.room - plan.needs.raw_bytes(counts)
        more = spread([count - taken for count, taken in zip(left, counts, strict=True)], sizes, room)
        counts = tuple(map(sum, zip(counts, more, strict=True)))
    if not any(left):
        _log.warning(
            "helper %s is not used, since no expert is left to the file; a lower ram gives it some", offer.machine.name
        )
    return replace(plan, cards=(*plan.cards, replace(card, experts=counts, expert_bytes=plan.needs.raw_bytes(counts))))
