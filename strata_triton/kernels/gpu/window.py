"""Move a window's keys and values between its ring and the longer ring in which a prefill chunk works."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..heads import KeyValueCache
from ..sequences import Sequences
from ..tiles import ceil_div, interpreted
from .launching import launch, note_call
from .sequences import UNSPECIALIZED, page_address, region_at, token_of


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "ring", "longer_ring", "is_back"])
def _copy_window_kernel(
    longer: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    PAGE: tl.constexpr,
    ring: tl.tensor,
    RING_BYTES: tl.constexpr,
    longer_ring: tl.tensor,
    is_back: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    entry, position = token_of(table, stride, skipped, 0)
    page = (position + PAGE - 1) // PAGE - 1 - tl.program_id(1)
    if page >= 0:
        word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        kept = region_at(page_address(entry, page * PAGE, PAGE, ring, RING_BYTES) + region, 0, tl.int32) + word
        working = longer + (page % longer_ring).to(tl.int64) * (RING_BYTES // 4) + word
        if is_back != 0:
            tl.store(kept, tl.load(working, word < RING_BYTES // 4), word < RING_BYTES // 4)
        else:
            tl.store(working, tl.load(kept, word < RING_BYTES // 4), word < RING_BYTES // 4)


def copy_window(cache: KeyValueCache, sequences: Sequences, longer: torch.Tensor, is_back: bool) -> None:
    """Copy the last pages before a chunk from the ring to `longer`, which is uint8 [pages, bytes], or back.

    The reference is in `reference/window.py`.
    """
    note_call(copy_window, cache, sequences, longer, is_back)
    block = 1 << 14 if interpreted(longer.device) else 2048
    launch(
        _copy_window_kernel, (ceil_div(cache.page_bytes // 4, block), cache.ring),
        longer.view(torch.int32), *sequences.operands, cache.keys.offset, *cache.paging, len(longer), int(is_back),
        block,
    )  # fmt: skip
