"""Plan for peers and helpers. The main card keeps the prefill chunks that it would have alone, and so the bits."""

from __future__ import annotations

import logging
from dataclasses import replace

from ...options import LoadOptions
from ...support.sizes import size_text
from .card_room import check_size, free_bytes, overhead
from .cards import Card, Cards
from .machine import Machine
from .needs import Needs
from .one_card import fill_ram, fit, headroom_of, make_plan
from .peers import lasting, slot_sizes, with_peers
from .plan import CardPlan, Plan
from .spreading import spread

_log = logging.getLogger(__name__)


def plan_with_cards(needs: Needs, options: LoadOptions, machine: Machine, cards: Cards) -> Plan:
    if not ((cards.peers or cards.helpers) and needs.layers):
        return make_plan(needs, options, machine)
    for role, group in (("peer", cards.peers), ("helper", cards.helpers)):
        for card in group:
            check_size(needs, card, role, card.size, is_started=True)
    given, is_unlimited = options, options.vram is None and options.expert_cache is None
    is_mapped = is_unlimited and not machine.on_gpu
    if is_mapped:  # the CPU has every expert at hand, which would leave the cards none
        half = needs.config.experts * sum(slot_sizes(needs)) // 2
        room = machine.ram.free - headroom_of(options, machine) - needs.dense_bytes
        options = replace(options, expert_cache=min(half, max(3 * room // 4, needs.layer_bytes)))
    elif is_unlimited:  # the main card would take all of itself
        again = [card for card in (*cards.peers, *cards.helpers) if card.machine.name == machine.name]
        machine = replace(machine, vram=max(machine.vram - sum(card.size or 0 for card in again), 0))
    plan = fit(needs, options, machine)
    if not plan.pools:
        _log.warning("%s holds all the experts, so no other card is used; lower vram to share them", machine.name)
        idle = tuple((card.machine.name, f"{machine.name} holds all the experts") for card in cards.peers)
        return fill_ram(replace(plan, idle_peers=idle), options)

    helpers = list(cards.helpers)
    if cards.peers:
        plan, rest = with_peers(plan, options, cards, is_mapped)
        helpers[:0] = rest
    if not (plan.cards or helpers):
        return replace(make_plan(needs, given, machine), idle_peers=plan.idle_peers)
    plan = fill_ram(replace(plan, kept=plan.kept or lasting(plan)), options)
    for card in helpers:
        plan = _with_helper(plan, card)
    if options.helpers and plan.lacks_ram and plan.file_experts:
        _log.warning(
            "RAM and the helpers have no room for %s of the experts, so those are read from the file, which is slower",
            size_text(needs.raw_bytes(plan.file_counts)),
        )
    fits = needs.table_bytes <= plan.spare_ram
    return replace(plan, maps_tables=bool(plan.cards) and fits and not plan.file_experts)


def _with_helper(plan: Plan, card: Card) -> Plan:
    """Add a helper, for experts that only the file has. Those that the main card starts with come last."""
    is_started = card.machine.name in [plan.machine.name, *(other.machine.name for other in plan.helpers)]
    budget = min(free_bytes(plan, card), card.machine.vram if card.size is None else card.size)
    check_size(plan.needs, card, "helper", budget, is_started)
    held = CardPlan("helper", card.machine, budget, *overhead(plan.needs, card.machine, is_started))
    left = plan.unheld_counts
    sizes = [shape.raw_bytes for shape in plan.needs.shapes]
    elsewhere = [max(count - kept, 0) for count, kept in zip(left, plan.kept, strict=True)]
    counts = spread(elsewhere, sizes, held.room, plan.needs.passes)
    if list(counts) == elsewhere:
        room = held.room - plan.needs.raw_bytes(counts)
        more = spread([count - taken for count, taken in zip(left, counts, strict=True)], sizes, room)
        counts = tuple(map(sum, zip(counts, more, strict=True)))
    if not any(left):
        _log.warning(
            "helper %s is not used, since no expert is left to the file; a lower ram gives it some", card.machine.name
        )
    return replace(plan, cards=(*plan.cards, replace(held, experts=counts, expert_bytes=plan.needs.raw_bytes(counts))))
