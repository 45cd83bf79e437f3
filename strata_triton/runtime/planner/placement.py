"""Which experts go where at the load. The plan has counted them, and a profile says which are the hottest."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.slot_table import Integers
from .plan import Plan

Mask = NDArray[np.bool_]  # [layers, experts]


class Placement(NamedTuple):
    """For each place, a mask of [layers, experts] that marks the experts which go there."""

    main: Mask  # beside other cards or too little RAM, those that the main card starts with
    peer: Mask  # those that the main card's tiers leave to other processes
    in_prompts: Mask  # those that other processes compute in prefill
    peers: list[Mask]
    ram: Mask
    pinned: Mask  # the hottest of those
    helpers: list[Mask]
    fill_order: Integers  # of the expert cache, by layer * experts + expert

    @classmethod
    def of(cls, plan: Plan, ranking: Integers, elsewhere: Mask | None = None) -> Placement:
        """In each layer the hottest go to the main card, and the next to the peers, to RAM and to each helper.

        Peers for prompts only get the coldest. A worker names the experts that are `elsewhere`, and has no peers.
        """
        layers, experts = plan.needs.layers, plan.needs.config.experts
        kept = plan.kept or (plan.slot_counts if any(plan.margins) else (0,) * layers)
        ranks = np.full((layers, experts), len(ranking))
        ranks.flat[ranking] = np.arange(len(ranking))
        hottest, own = np.argsort(ranks, 1, kind="stable"), np.array(plan.main_experts, int)[:, None]
        on_main, nobody = np.minimum(np.array(kept, int)[:, None], own), np.zeros(ranks.shape, bool)

        peers, peer, in_prompts = [nobody.copy() for _ in plan.peers], nobody.copy(), nobody.copy()
        if elsewhere is not None:
            peer, in_prompts = elsewhere, elsewhere
        for decodes in (True, False):
            group = [pair for pair in zip(peers, plan.peers, strict=True) if pair[1].decodes == decodes]
            for layer in range(layers if group else 0):
                owners = _dealt([card.experts[layer] for _, card in group])
                first = on_main[layer, 0] if decodes else experts - len(owners)
                for index, (mask, _) in enumerate(group):
                    mask[layer, hottest[layer, first + np.flatnonzero(owners == index)]] = True
        for mask, card in zip(peers, plan.peers, strict=True):
            peer, in_prompts = peer | (mask & card.decodes), in_prompts | (mask & card.prefills)

        rank_in_layer = np.argsort(np.argsort(ranks + peer * (len(ranking) + 1), 1, kind="stable"), 1)
        # RAM and the helpers start after the main card's, which come round again, since its cache may evict them.
        order = np.where(peer, experts, (rank_in_layer - on_main) % np.maximum(own, 1))
        ends = np.cumsum([[0] * layers, plan.in_ram, *(card.experts for card in plan.helpers)], 0)[:, :, None]
        ram, *helpers = ((first <= order) & (order < end) for first, end in itertools.pairwise(ends))
        pinned, main = order < ends[1] - np.array(plan.pageable)[:, None], rank_in_layer < on_main
        first = np.flatnonzero(main)
        on_no_card = ~np.any([main, peer, *helpers], 0).reshape(-1)
        fill_order = np.concatenate([first[np.argsort(ranks.flat[first], kind="stable")], ranking[on_no_card[ranking]]])
        return cls(main, peer, in_prompts, peers, ram, pinned, helpers, fill_order)


def _dealt(counts: list[int]) -> Integers:
    """Deal so many places to each owner by turns, so that each gets its part of the hot experts and of the cold."""
    turns = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(turns, kind="stable")]
