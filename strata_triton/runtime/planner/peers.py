"""Plan the peers: what each takes part in, and how many of each layer's experts it gets."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...options import LoadOptions
from ...support.sizes import size_text
from .card_room import check_size, empty_peer, free_bytes, overhead
from .cards import Card, Cards
from .conversations import FIRST_CONTEXT
from .duties import Duty, choose_duties, equal_duties
from .needs import Needs
from .one_card import place, wanted_ram, with_borrowed_context
from .peer_costs import Candidate, Costs, Parts
from .plan import PeerPlan, Plan, spare_bytes
from .spreading import spread

_log = logging.getLogger(__name__)

_CACHED_SHARE = 0.75  # of a worker's card, which counts beside its RAM; the rest has copies, so that it can evict


def slot_sizes(needs: Needs) -> list[int]:
    return [shape.slot_bytes for shape in needs.shapes]


def whole_bytes(needs: Needs) -> int:
    """Return the size of all the experts that peers may get. A draft head's stay with the main card."""
    return needs.config.experts * sum(slot_sizes(needs)[: needs.model_layers])


def lasting(plan: Plan) -> tuple[int, ...]:
    """Divide the slots that no prompt borrows among the layers."""
    size = plan.expert_bytes - plan.borrowed_bytes
    return plan.spread_over_layers([pool.slots * size // max(plan.expert_bytes, 1) for pool in plan.pools])


def _room(peer: PeerPlan, card: Card) -> int:
    """Return the most bytes of experts that an empty peer can take."""
    return max(peer.room, card.ram + int(_CACHED_SHARE * peer.room))


def with_peers(alone: Plan, options: LoadOptions, cards: Cards, is_mapped: bool) -> tuple[Plan, list[Card]]:
    """Add the peers to a plan. What they leave of this machine's cards is returned, to serve as helpers.

    If the main device `is_mapped`, it is the CPU, and would use its experts in the file if it were alone.
    """
    peers, idle = _empty_peers(alone, options, cards.peers)
    plan = _placed(replace(alone, cards=tuple(peers)), options)
    if spare_bytes(plan, options) < 0:
        idle |= {peer.number: _no_room(peer, "the main card") for peer in peers}
        peers = []
    duties, takes_all = _duties(replace(plan, kept=lasting(plan)), options, cards, is_mapped) if peers else ([], True)
    used, parts = [], []
    for peer, (part, decodes, prefills, why) in zip(peers, duties, strict=True):
        if part:
            used.append(replace(peer, decodes=decodes, prefills=prefills, why=why))
            parts.append(part)
        else:
            idle[peer.number] = why or "the other peers leave it no expert"
    plan = _with_shares(replace(alone, cards=tuple(used)), options, cards, parts, takes_all) if used else alone

    lenders = []
    for number, why in sorted(idle.items()):
        card = cards.peers[number]
        lends = not card.is_remote and card.machine.kind == alone.machine.kind
        _log.warning("peer %s is %s: %s", card.machine.name, "used as a helper" if lends else "not used", why)
        plan = replace(plan, idle_peers=(*plan.idle_peers, (card.machine.name, why)))
        lenders += [card] * lends
    for peer in plan.peers:
        card, is_too_slow = cards.peers[peer.number], not takes_all and peer.decodes
        if peer.why:
            _log.warning("peer %s takes part in %s: %s", peer.machine.name, peer.duty, peer.why)
        least = sum(overhead(plan.needs, card.machine, is_started=False)) + plan.needs.largest_expert
        if is_too_slow and not peer.sums and peer.room >= least and plan.pools:
            lenders.append(card._replace(size=peer.room))
    return plan, lenders


def _placed(plan: Plan, options: LoadOptions) -> Plan:
    """Make room on the main card for the peers' buffers, with a shorter default context if need be."""
    placed = place(plan, options)
    if spare_bytes(placed, options) >= 0 or options.context:
        return placed
    placed = place(replace(plan, context=min(plan.context, FIRST_CONTEXT)), options)
    return with_borrowed_context(placed, options) if spare_bytes(placed, options) >= 0 else placed


def _no_room(peer: PeerPlan, place: str) -> str:
    size = size_text(peer.exchange_bytes + peer.buffer_bytes)
    return f"its exchange buffers ({size} with their workspace) do not fit on {place}; a lower prefill needs less"


def _empty_peers(alone: Plan, options: LoadOptions, cards: Sequence[Card]) -> tuple[list[PeerPlan], dict[int, str]]:
    """Give each peer its budget and its buffers. Also return, by number, why some can have no expert."""
    needs, main, peers, idle = alone.needs, alone.machine, list[PeerPlan](), {}
    for number, card in enumerate(cards):
        machine = card.machine
        free = free_bytes(alone, card) - sum(peer.budget for peer in peers if peer.machine.name == machine.name)
        sharers = sum(other.machine.name == machine.name for other in cards[number:])
        budget = max(free // sharers if card.size is None else min(card.size, free), 0)
        check_size(needs, card, "peer", budget, is_started=False)
        peer = empty_peer(needs, machine, budget, alone.prefill * options.ep_prefill, alone.library_bytes)
        sums = card.is_remote or (machine.kind, machine.repacked) != (main.kind, main.repacked)
        network = card.network if card.is_remote else None
        peer = replace(peer, number=number, network=network, sums=sums, is_direct=card.may_be_direct and not sums)
        if peer.room < min(slot_sizes(needs.in_layout(machine.repacked))):
            idle[number] = _no_room(peer, machine.name)
        else:
            peers.append(peer)
    return peers, idle


def _duties(plan: Plan, options: LoadOptions, cards: Cards, is_mapped: bool) -> tuple[list[Duty], bool]:
    """Choose each peer's duty. Also return whether they take all that they have room for."""
    needs, peers, candidates = plan.needs, plan.peers, []
    for peer in peers:
        card, whole = cards.peers[peer.number], whole_bytes(needs.in_layout(peer.machine.repacked))
        candidates.append(Candidate(card, peer.room / whole, _room(peer, card) / whole, peer.sums))
    whole = whole_bytes(needs)
    total = max(1 - needs.slot_bytes(plan.kept) / whole, 1 / needs.config.experts)
    if cards.speeds is None:
        return equal_duties(candidates, total, options.ep_prefill), True

    in_vram, in_ram = plan.expert_bytes, min(plan.spare_ram, wanted_ram(plan, options))
    if is_mapped:
        in_vram, in_ram = in_vram + max(plan.spare_ram - plan.weight_bytes, 0), 0
    in_ram += sum(card.size or card.machine.vram for card in cards.helpers)
    costs = Costs(plan, cards.speeds, cards.disk, in_vram / whole, in_ram / whole, candidates)
    return choose_duties(costs, total, options.ep_prefill)


def _with_shares(plan: Plan, options: LoadOptions, cards: Cards, parts: Parts, takes_all: bool) -> Plan:
    """Count the peers' experts. If the main card has room for all that they leave, it needs no cache."""
    needs, sizes, each = plan.needs, slot_sizes(plan.needs), plan.needs.config.experts
    plan, layers = _placed(plan, options), needs.model_layers
    if takes_all and all(peer.decodes and peer.prefills for peer in plan.peers):
        shorter = [] if options.context else [FIRST_CONTEXT << doublings for doublings in (3, 2, 1, 0)]
        for context in [plan.context, *(context for context in shorter if context < plan.context)]:
            for_head = (0,) * layers + (each,) * (needs.layers - layers)
            bare = replace(plan, context=context, pools=(), borrowed_bytes=0, kept=for_head)
            room = min(spare_bytes(bare, options), (options.expert_cache or plan.budget) - bare.expert_bytes)
            kept = spread([each] * layers, sizes[:layers], room) + for_head[layers:]
            fixed = _dealt(replace(bare, kept=kept), cards, parts, takes_all)
            if room >= 0 and fixed.main_experts == fixed.kept:
                return fixed
    return _dealt(replace(plan, kept=lasting(plan)), cards, parts, takes_all)


def _dealt(plan: Plan, cards: Cards, parts: Parts, takes_all: bool) -> Plan:
    """Give each peer its part of the experts that the main card has not kept. With `takes_all`, they fill up."""
    needs, peers = plan.needs, plan.peers
    left = [(needs.config.experts - kept) * (layer < needs.model_layers) for layer, kept in enumerate(plan.kept)]
    counts = [(0,) * needs.layers for _ in peers]
    decoding = sum(part for part, peer in zip(parts, peers, strict=True) if peer.decodes)
    scale = needs.slot_bytes(left) / whole_bytes(needs) / decoding if takes_all and decoding else 1.0
    turns = [(index, scale * part) for index, part in enumerate(parts) if peers[index].decodes]
    turns += [(index, 1.0) for index, _ in turns if takes_all]  # what rounding has left
    turns += [(index, part) for index, part in enumerate(parts) if not peers[index].decodes]
    for index, part in turns:
        own = needs.in_layout(peers[index].machine.repacked)
        room = min(_room(peers[index], cards.peers[peers[index].number]), int(part * whole_bytes(own)))
        more = spread(left, slot_sizes(own), room - own.slot_bytes(counts[index]), needs.passes)
        counts[index] = tuple(map(sum, zip(counts[index], more, strict=True)))
        left = [count - taken for count, taken in zip(left, more, strict=True)]

    def holding(peer: PeerPlan, experts: tuple[int, ...]) -> PeerPlan:
        size = needs.in_layout(peer.machine.repacked).slot_bytes(experts)
        return replace(peer, experts=experts, expert_bytes=min(size, peer.room), ram_bytes=max(size - peer.room, 0))

    return replace(plan, cards=tuple(map(holding, peers, counts)))
