"""How kernels read the table of `Sequences`.

On the device only `advance_chain` writes it, and never just ahead of a reader in one graph. So kernels may read it
before `await_inputs`.
"""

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
def region_at(address: tl.tensor, BYTES: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Point so many bytes past an address, or past a vector or a column of them.

    They are added last: the compiler would move a constant out of the address, and drop the hint on the way.
    """
    region = address.to(tl.pointer_type(KIND))
    region = tl.multiple_of(region, [16, 16]) if len(region.shape) == 2 else tl.multiple_of(region, 16)
    return region + BYTES * 8 // region.dtype.element_ty.primitive_bitwidth


@triton.jit
def in_state(entry: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Point to a region of a sequence's recurrent state."""
    return region_at(tl.load(entry + STATE) + offset, 0, tl.float32)


@triton.jit
def page_of(entry: tl.tensor, position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Return the address of each position's page. The position must be inside the context."""
    return tl.load(entry + PAGES + position // PAGE)


@triton.jit
def page_address(
    entry: tl.tensor, position: tl.tensor, PAGE: tl.constexpr, ring: tl.tensor, RING_BYTES: tl.constexpr
) -> tl.tensor:
    """Do as `page_of`, but with RING_BYTES find the page in a window's ring. The last three are a cache's `paging`."""
    if RING_BYTES > 0:
        address = tl.load(entry + STATE) + (position // PAGE % ring).to(tl.int64) * RING_BYTES
    else:
        address = page_of(entry, position, PAGE)
    return address
