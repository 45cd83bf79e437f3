"""The copy between a window's ring and a longer one."""

from __future__ import annotations

import torch

from ..heads import RING_PAGE, KeyValueCache
from ..sequences import Region, Sequences


def copy_window(cache: KeyValueCache, sequences: Sequences, longer: torch.Tensor, is_back: bool) -> None:
    (run,) = sequences.runs(0)
    ring, end = (
        run.state(Region(cache.keys.offset, (cache.ring, cache.page_bytes), torch.uint8)),
        -(-run.start // RING_PAGE),
    )
    pages = torch.arange(max(end - cache.ring, 0), end)
    if is_back:
        ring[pages % cache.ring] = longer[pages % len(longer)]
    else:
        longer[pages % len(longer)] = ring[pages % cache.ring]
