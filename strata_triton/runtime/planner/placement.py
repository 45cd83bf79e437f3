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
    peer: Mask
    ram: Mask
    pinned: Mask  # the hottest of those
    helpers: list[Mask]
    fill_order: Integers  # of the expert cache, by layer * experts + expert

    @classmethod
    def of(cls, plan: Plan, ranking: Integers) -> Placement:
        """In each layer the hottest go to the main card, and the next to the peer, to RAM and to each helper."""
        layers, experts = plan.needs.layers, plan.needs.config.experts
        kept = plan.kept or (plan.slot_counts if any(plan.margins) else (0,) * layers)
        ranks = np.full((layers, experts), len(ranking))
        ranks.flat[ranking] = np.arange(len(ranking))
        rank_in_layer = np.argsort(np.argsort(ranks, 1, kind="stable"), 1)
        on_main, on_peer = (np.array(counts)[:, None] for counts in (kept, plan.peer_experts))
        # RAM and the helpers start after those two. The main card's come round again, since its cache may evict them.
        order = (rank_in_layer - on_main - on_peer) % experts
        ends = np.cumsum([[0] * layers, plan.in_ram, *(card.experts for card in plan.helpers)], 0)[:, :, None]
        ram, *helpers = ((first <= order) & (order < end) for first, end in itertools.pairwise(ends))
        pinned = order < ends[1] - np.array(plan.pageable)[:, None]
        main, peer = rank_in_layer < on_main, order >= experts - on_peer
        first = np.flatnonzero(main)
        on_no_card = ~np.any([main, peer, *helpers], 0).reshape(-1)
        fill_order = np.concatenate([first[np.argsort(ranks.flat[first], kind="stable")], ranking[on_no_card[ranking]]])
        return cls(main, peer, ram, pinned, helpers, fill_order)
