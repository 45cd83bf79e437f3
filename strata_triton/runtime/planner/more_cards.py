"""Plan for a peer and helpers. The main card keeps the prefill chunks that it would have alone, and so the bits."""

from __future__ import annotations

import logging
from dataclasses import replace

from ...options import LoadOptions
from ...support.errors import DeviceError
from ...support.sizes import MIB, size_text
from .cards import Card, Cards
from .conversations import FIRST_CONTEXT
from .machine import Machine
from .needs import Needs
from .one_card import fill_ram, fit, make_plan, place
from .plan import CardPlan, Plan, spare_bytes
from .spreading import spread

_log = logging.getLogger(__name__)

_ROUNDING = 2 * MIB  # of each layer's allocation on a GPU
_SMALL_BYTES = 64 * MIB  # there, for tables, a peer's decode steps and graphs, and the test of direct copies
_STREAMING_COST = 4  # an expert takes a card at least so many times as long to fetch as to compute


def plan_with_cards(needs: Needs, options: LoadOptions, machine: Machine, cards: Cards) -> Plan:
    if not (cards.all and needs.layers):
        return make_plan(needs, options, machine)
    for card in cards.all:
        _check_size(needs, card, "peer" if card is cards.peer else "helper", card.size, is_started=True)
    if options.vram is None and options.expert_cache is None:
        if machine.on_gpu:  # the main card would take all of itself
            promised = sum(card.size or 0 for card in cards.all if card.machine.name == machine.name)
            machine = replace(machine, vram=max(machine.vram - promised, 0))
        else:  # the CPU has every expert at hand, which would leave the cards none
            options = replace(options, expert_cache=needs.config.experts * sum(_slot_sizes(needs)) // 2)
    plan = fit(needs, options, machine)
    if not plan.pools:
        _log.warning("%s holds all the experts, so no other card is used; lower vram to share them", machine.name)
        return fill_ram(plan, options)

    helpers = list(cards.helpers)
    if cards.peer:
        plan, rest = _with_peer(plan, options, cards.peer)
        helpers[:0] = rest
    plan = fill_ram(replace(plan, kept=plan.kept or _lasting(plan)), options)
    for card in helpers:
        plan = _with_helper(plan, card)
    if options.helpers and plan.lacks_ram and plan.file_experts:
        _log.warning(
            "RAM and the helpers have no room for %s of the experts, so those are read from the file, which is slower",
            size_text(needs.raw_bytes(plan.file_counts)),
        )
    fits = needs.table_bytes <= plan.spare_ram
    return replace(plan, maps_tables=bool(plan.cards) and fits and not plan.file_experts)


def _slot_sizes(needs: Needs) -> list[int]:
    return [shape.slot_bytes for shape in needs.shapes]


def _lasting(plan: Plan) -> tuple[int, ...]:
    """Divide the slots that no prompt borrows among the layers."""
    lasting = plan.expert_bytes - plan.borrowed_bytes
    return plan.spread_over_layers([pool.slots * lasting // max(plan.expert_bytes, 1) for pool in plan.pools])


def _overhead(needs: Needs, machine: Machine, is_started: bool) -> tuple[int, int]:
    """Return the bytes of a card's driver, unless an earlier role has started that, and those of its small buffers."""
    buffers = _SMALL_BYTES + _ROUNDING * needs.layers if machine.on_gpu else 0
    return (0 if is_started else machine.driver_bytes), buffers


def _check_size(needs: Needs, card: Card, role: str, size: int | None, is_started: bool) -> None:
    least = sum(_overhead(needs, card.machine, is_started)) + min(shape.raw_bytes for shape in needs.shapes)
    if size is not None and size < least:
        remedy = (
            "raise its size" if size == card.size else "close what else uses it, or lower vram if it is the main card"
        )
        raise DeviceError(
            f"{role} {card.machine.name} has {size_text(size)}, which is too small for one expert: that takes "
            f"{size_text(least)}{' with the driver and buffers' * card.machine.on_gpu}; {remedy}"
        )


def _empty_card(plan: Plan, card: Card, role: str) -> CardPlan:
    """Start a card's plan, with the budget that earlier roles on the same device have left."""
    machine = card.machine
    taken = [other.device_bytes for other in plan.cards if other.machine.name == machine.name]
    if machine.name == plan.machine.name:
        taken.append(plan.device_bytes - plan.mapped_bytes)
    free = machine.vram - machine.usual_reserve - sum(taken)
    if machine.shares_ram and plan.machine.on_gpu:
        free = min(free, plan.spare_ram)
    budget = max(free if card.size is None else min(card.size, free), 0)
    _check_size(plan.needs, card, role, budget, bool(taken))
    return CardPlan(role, machine, budget, *_overhead(plan.needs, machine, bool(taken)))


def _with_peer(alone: Plan, options: LoadOptions, card: Card) -> tuple[Plan, list[Card]]:
    """Add the peer to a plan. What its experts leave of the card is returned, to serve as a helper."""
    needs, sizes, in_prompts = alone.needs, _slot_sizes(alone.needs), options.ep_prefill
    each, held = needs.config.experts, _empty_card(alone, card, "peer")
    tokens = alone.prefill if in_prompts else 0
    exchange, work = sum(needs.exchange_bytes(tokens)), needs.peer_work_bytes(tokens, alone.machine.on_gpu)
    buffers = held.buffer_bytes + needs.epilogue_bytes + work + (alone.library_bytes if in_prompts else 0)
    held = replace(held, buffer_bytes=buffers, exchange_bytes=exchange)
    plan = place(replace(alone, peer_prefills=in_prompts), options)
    if (short := held.room < min(sizes)) or spare_bytes(plan, options) < 0:
        _log.warning(
            "the peer's exchange buffers (%s with their workspace) do not fit on %s, so it is used as a helper; "
            "a lower prefill needs less",
            *(size_text(exchange + work), card.machine.name if short else "the main card"),
        )
        return alone, [card]

    def shared(plan: Plan) -> tuple[Plan, int]:
        """Give the peer its experts. Also return the bytes that it leaves unused, because it is too slow."""
        left = [each - kept for kept in plan.kept]
        whole, wanted = each * sum(sizes), needs.slot_bytes(left)
        # Both cards end a layer together, if the main one's other work takes as long as all the experts would.
        in_time = int((whole + _STREAMING_COST * wanted) / (1 / card.speed + _STREAMING_COST))
        room = min(held.room, max(in_time, min(sizes))) if card.speed < 1 else held.room
        counts = spread(left, sizes, room, needs.passes)
        peer = replace(held, experts=counts, expert_bytes=needs.slot_bytes(counts))
        is_too_slow = peer.room >= max(sizes) and list(counts) != left
        return replace(plan, cards=(peer,)), peer.room if is_too_slow else 0

    if in_prompts:  # two cards that hold all the experts need no cache
        shorter = [] if options.context else [FIRST_CONTEXT << doublings for doublings in (3, 2, 1, 0)]
        for context in [plan.context, *(context for context in shorter if context < plan.context)]:
            bare = replace(plan, context=context, pools=(), borrowed_bytes=0, kept=(0,) * len(sizes), cards=(held,))
            room = min(spare_bytes(bare, options), options.expert_cache or alone.budget)
            fixed, _ = shared(replace(bare, kept=spread([each] * len(sizes), sizes, room)))
            if room >= 0 and fixed.main_experts == fixed.kept:
                return fixed, []
    plan, unused = shared(replace(plan, kept=_lasting(plan)))
    lendable = unused >= sum(_overhead(needs, card.machine, True)) + needs.largest_expert
    return plan, [card._replace(size=unused)] if lendable else []


def _with_helper(plan: Plan, card: Card) -> Plan:
    """Add a helper, for experts that only the file has. Those that the main card starts with come last."""
    held, left = _empty_card(plan, card, "helper"), plan.unheld_counts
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
