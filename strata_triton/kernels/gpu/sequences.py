"""How kernels read the table of `Sequences`. No kernel writes it, so they may do so before `await_inputs`."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import sequences

POSITION, COUNT, STATE, PAGES = map(
    tl.constexpr, (sequences.POSITION, sequences.COUNT, sequences.STATE, sequences.PAGES)
)
UNSPECIALIZED = ("stride", "skipped")  # the names that kernels give the table's two numbers


@triton.jit
def token_of(table: tl.tensor, stride: tl.tensor, skipped: tl.tensor, token: tl.tensor) -> tl.tuple:
    """Return the entry and the position of tokens of the batch."""
    entry = table + token * stride
    return entry, tl.load(entry + POSITION).to(tl.int32) + tl.where(stride == 0, skipped + token, 0).to(tl.int32)


@triton.jit
def run_of(table: tl.tensor, stride: tl.tensor, skipped: tl.tensor, row: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Return the entry, the position and the length of the run that begins at a row of so many. It may be empty."""
    entry, start = token_of(table, stride, skipped, row)
    return entry, start, tl.where(stride == 0, tokens, tl.load(entry + COUNT).to(tl.int32))


@triton.jit
def in_state(entry: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Point to a region of a sequence's recurrent state."""
    return tl.multiple_of((tl.load(entry + STATE) + offset).to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def page_of(entry: tl.tensor, position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Return the address of each position's page. The position must be inside the context."""
    return tl.load(entry + PAGES + position // PAGE)


@triton.jit
def in_page(page: tl.tensor, offset: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Point to a region of one page, or of a vector or a column of them."""
    region = (page + offset).to(tl.pointer_type(KIND))
    return tl.multiple_of(region, [16, 16]) if len(region.shape) == 2 else tl.multiple_of(region, 16)
