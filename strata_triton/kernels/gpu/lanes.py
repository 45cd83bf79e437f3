"""A decode step's matmul without a matrix unit: each lane decodes its cells, and multiplies them with each token."""

from __future__ import annotations

import triton
import triton.language as tl

from ..formats.intrinsics import dot_pairs
from ..formats.unpack import shifted, stack


@triton.jit
def load_groups(x: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """[cells, 32] activations, in loads of 16 bytes: wider ones would spread a cell over several threads."""
    RUN: tl.constexpr = 8 if x.dtype.element_ty == tl.float16 else 4
    start = x + group[:, None] * 32 + tl.arange(0, RUN)[None, :]
    runs: tl.tuple = ()
    for i in tl.static_range(32 // RUN):
        if WHOLE:
            runs = runs + (tl.load(start + RUN * i),)
        else:
            runs = runs + (tl.load(start + RUN * i, (group < GROUPS)[:, None], other=0.0),)
    if RUN == 8:
        together = tl.join(tl.join(runs[0], runs[2]), tl.join(runs[1], runs[3]))
    else:
        even = tl.join(tl.join(runs[0], runs[4]), tl.join(runs[2], runs[6]))
        together = tl.join(even, tl.join(tl.join(runs[1], runs[5]), tl.join(runs[3], runs[7])))
    together = tl.reshape(together, (group.shape[0], RUN, 32 // RUN))
    return tl.reshape(tl.permute(together, (0, 2, 1)), (group.shape[0], 32))


@triton.jit
def deal(index: tl.tensor, STEP: tl.constexpr, LANE_ROWS: tl.constexpr) -> tl.tuple:
    """The row in a tile, and the group in a step, of each of its cells or of each run of LANE_ROWS cells."""
    ACROSS: tl.constexpr = 8 // LANE_ROWS
    return index // (ACROSS * STEP) * 8 + index % ACROSS * LANE_ROWS, index // ACROSS % STEP


@triton.jit
def sum_groups(sums: tl.tensor, STEP: tl.constexpr, LANE_ROWS: tl.constexpr) -> tl.tensor:
    """The [layers, lanes, tokens] sums of cells that `deal` has dealt, as [strips, 8, tokens] sums of rows."""
    STRIPS: tl.constexpr = sums.shape[0] * sums.shape[1] // (8 * STEP)
    TOKENS: tl.constexpr = sums.shape[2]
    if LANE_ROWS == 1:
        rows = tl.sum(tl.reshape(sums, (STRIPS, STEP, 8, TOKENS)), 1)
    else:
        layers = tl.sum(tl.reshape(sums, (LANE_ROWS, STRIPS, STEP, 8 // LANE_ROWS, TOKENS)), 2)
        rows = tl.reshape(tl.permute(layers, (1, 2, 0, 3)), (STRIPS, 8, TOKENS))
    return rows


@triton.jit
def _add_products(onto: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Add the products along a last axis of one or two. They are fused here, so that no compiler has a choice."""
    first, second = tl.broadcast(first, second)
    if first.shape[2] == 1:
        onto = tl.fma(tl.reshape(first, onto.shape), tl.reshape(second, onto.shape), onto)
    else:
        a, b = tl.split(first)
        c, d = tl.split(second)
        onto = tl.fma(b, d, tl.fma(a, c, onto))
    return onto


@triton.jit
def without_shifts(decoded: tl.tuple) -> tl.tuple:
    """Add an IQ1 type's shifts to its codes, which takes more instructions and fewer registers."""
    if len(decoded) == 3:
        decoded = (shifted(decoded), decoded[1])
    return decoded


@triton.jit
def dot_cells(
    onto: tl.tensor,
    decoded: tl.tuple,
    x: tl.tensor,
    totals: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Add to [layers, lanes] sums. Every layer of the tile meets the same [lanes, 32] activations."""
    LANES: tl.constexpr = x.shape[0]
    LAYERS: tl.constexpr = decoded[1].shape[0] // LANES
    PARTS: tl.constexpr = decoded[1].shape[1]
    if PTX and len(decoded) == 3:  # noqa: SIM102
        if decoded[2].shape[1] == 1:  # ptxas 12.9 crashes for sm_86 on LLVM's form of a sum of 32 float16
            decoded = without_shifts(decoded)
    inputs = tl.reshape(x, (1, LANES, PARTS, 16 // PARTS, 2))
    codes = tl.reshape(decoded[0], (LAYERS, LANES, PARTS, 16 // PARTS, 2)).to(x.dtype)
    sums = tl.sum(dot_pairs(codes, inputs, PTX).to(tl.float32), 3)
    if len(decoded) == 3:  # a lane's cells share the sums of its activations, so this costs less than shifting codes
        SHIFTS: tl.constexpr = decoded[2].shape[1]
        runs = tl.sum(tl.reshape(x, (1, LANES, PARTS, SHIFTS // PARTS, 32 // SHIFTS)), 4)
        sums += tl.sum(tl.reshape(decoded[2], (LAYERS, LANES, PARTS, SHIFTS // PARTS)) * runs, 3)
    onto = _add_products(onto, sums, tl.reshape(decoded[1], (LAYERS, LANES, PARTS)))
    if len(decoded) == 4:
        if x.dtype == tl.float16:  # an offset may be large, and would magnify the rounding of a float16 sum
            run = totals + 2 * group
            both = tl.join(tl.load(run, group < GROUPS, other=0.0), tl.load(run + 1, group < GROUPS, other=0.0))
            total = tl.sum(tl.reshape(both, (1, LANES, PARTS, 2 // PARTS)), 3)
        else:
            total = tl.sum(tl.sum(inputs, 4), 3)
        onto = _add_products(onto, total, tl.reshape(decoded[2] + decoded[3] * decoded[1], (LAYERS, LANES, PARTS)))
    return onto


@triton.jit
def no_sums(LAYERS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Return zeros for each of a tile's four tokens."""
    zeros = tl.zeros((LAYERS, LANES), tl.float32)
    return zeros, zeros, zeros, zeros


@triton.jit
def _add_token(
    onto: tl.tensor,
    decoded: tl.tuple,
    x: tl.tensor,
    totals: tl.tensor,
    x_rows: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    WHOLE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    row = (x_rows.to(tl.int32) & 0xFFFF) - 1
    if totals is not None:
        totals += row * (2 * GROUPS)
    inputs = load_groups(x + row * (32 * GROUPS), group, GROUPS, WHOLE)
    return dot_cells(onto, decoded, inputs, totals, group, GROUPS, PTX)


@triton.jit
def add_tokens(
    sums: tl.tuple,
    decoded: tl.tuple,
    x: tl.tensor,
    totals: tl.tensor,
    x_rows: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    WHOLE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Add the cells' products with up to four rows of `x`, each to its own sums.

    `x_rows` has their numbers plus one, in 16 bits each. Those after the first go through a loop, so one token costs
    no more than it would in a kernel of its own.
    """
    first, token = _add_token(sums[0], decoded, x, totals, x_rows, group, GROUPS, WHOLE, PTX), 1
    second, third, fourth = sums[1], sums[2], sums[3]
    while x_rows >> 16 != 0:
        x_rows >>= 16
        own = tl.where(token == 1, second, tl.where(token == 2, third, fourth))
        own = _add_token(own, decoded, x, totals, x_rows, group, GROUPS, WHOLE, PTX)
        second, third = tl.where(token == 1, own, second), tl.where(token == 2, own, third)
        fourth = tl.where(token == 3, own, fourth)
        token += 1
    return first, second, third, fourth


@triton.jit
def lane_totals(sums: tl.tuple, STEP: tl.constexpr, LANE_ROWS: tl.constexpr) -> tl.tensor:
    """Add up the lanes' sums, as [rows, tokens]."""
    LAYERS: tl.constexpr = sums[0].shape[0]
    LANES: tl.constexpr = sums[0].shape[1]
    flat: tl.tuple = ()
    for slot in tl.static_range(len(sums)):
        flat = flat + (tl.reshape(sums[slot], (LAYERS * LANES,)),)
    rows = sum_groups(tl.reshape(stack(flat), (LAYERS, LANES, len(sums))), STEP, LANE_ROWS)
    return tl.reshape(rows, (LAYERS * LANES // STEP, len(sums)))
