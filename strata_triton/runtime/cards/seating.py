"""Which experts go where. The plan has counted them; a profile says which are the hottest."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.slot_table import Integers
from ..plan import Plan

Mask = NDArray[np.bool_]  # [layers, experts]


class Seating(NamedTuple):
    main: Mask  # at the start
    peer: Mask
    pinned: Mask
    helpers: list[Mask]
    opening: Integers  # the order in which the cache is filled

    @classmethod
    def of(cls, plan: Plan, ranking: Integers) -> Seating:
        """In each layer the hottest go to the main card, and the next to the peer, to RAM and to each helper."""
        shape = layers, each = plan.needs.config.blocks, plan.needs.config.experts
        ranks = np.full(shape, len(ranking))
        if plan.cards:
            ranks.flat[ranking] = np.arange(len(ranking))
        places = np.argsort(np.argsort(ranks, 1, kind="stable"), 1)
        main, away = (np.array(counts)[:, None] for counts in (plan.kept or [0] * layers, plan.peer_experts))
        # The main card's own come round again at the end, since its cache may evict them.
        turns = (places - main - away) % each
        ends = np.cumsum([[0] * layers, plan.pinned_counts, *(card.experts for card in plan.helpers)], 0)[:, :, None]
        pinned, *helpers = ((first <= turns) & (turns < end) for first, end in itertools.pairwise(ends))
        home, peer = places < main, turns >= each - away
        own = np.flatnonzero(home)
        free = ~np.any([home, peer, *helpers], 0).reshape(-1)
        opening = np.concatenate([own[np.argsort(ranks.flat[own], kind="stable")], ranking[free[ranking]]])
        return cls(home, peer, pinned, helpers, opening)
