"""The two matmuls of a hyper-connection in a decode step. The reference is in `reference/hyper.py`.

Down is short and wide, so several programs share each of its rows. Each of up's programs adds their terms in order, and
hands the result to its lanes through scratch memory, which costs less than a launch.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..hybrids import Connection
from ..tiles import ceil_div, dense_options, power_of_two, stream_tiles
from .barrier import barrier
from .cast import Activations
from .dense_rows import multiply_rows
from .fragments import fragment_place, room_for_fragments, store_fragments
from .launching import launch, note_call
from .operands import operand, uses_ptx
from .row_sums import first_cells, prefetch_the_rest, row_sums, tile_cells, token_tile


@triton.jit(do_not_specialize=["tokens"])
def _streams_up_kernel(
    up: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    low: tl.tensor,
    normed: tl.tensor,
    scratch: tl.tensor,
    injections: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    INJECTIONS: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    SCRATCH_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program gives some columns of the result. Its tile has their rows of each residual stream's gates."""
    GROUPS: tl.constexpr = (RANK + 31) // 32
    STREAMS: tl.constexpr = TILE_ROWS // COLUMNS
    TOGETHER: tl.constexpr = TILE_TOKENS // 4  # tokens whose terms are added at once
    first_token, count = token_tile(tokens)
    first_column = tl.program_id(1) * COLUMNS
    line, group = tile_cells(TILE_TOKENS, TILE_ROWS, STEP, LANE_ROWS)
    row = tl.minimum(line // COLUMNS, COUNT - 1) * WIDTH + first_column + line % COLUMNS
    cells = first_cells(up, LAYOUT, row, group, GROUPS, GROUPS, LANE_ROWS, STEP, HELD)
    for index in tl.static_range(COUNT):
        top = index * WIDTH + first_column
        prefetch_the_rest(cells, up, LAYOUT, top, COLUMNS, COUNT * WIDTH, GROUPS, GROUPS, STEP, OVERLAP)
    await_inputs(OVERLAP)
    token, column = (first_token + tl.arange(0, TILE_TOKENS))[None, :], (first_column + tl.arange(0, COLUMNS))[:, None]
    stream, is_token = tl.arange(0, STREAMS)[:, None, None], token < first_token + count
    at = (token * (COUNT * WIDTH) + column)[None, :, :] + stream * WIDTH
    values = tl.load(normed + at, (stream < COUNT) & is_token[None, :, :], other=0.0)

    scratch += (tl.program_id(1) * tokens + first_token) * SCRATCH_STRIDE
    done, inner = 0, tl.arange(0, BLOCK)[None, :]
    while done < count:
        slot = done + tl.arange(0, TOGETHER)[:, None]
        terms = low + (first_token + slot) * (SPLITS * LOW_STRIDE) + inner
        total = tl.load(terms, (slot < count) & (inner < LOW_STRIDE), other=0.0)
        for split in tl.static_range(1, SPLITS):
            total += tl.load(terms + split * LOW_STRIDE, (slot < count) & (inner < LOW_STRIDE), other=0.0)
        shrunk = tl.where(inner < RANK, total * (1 / COUNT), 0.0)
        place = fragment_place(inner) if TILE_TOKENS == 16 else inner
        activated = (shrunk * tl.sigmoid(shrunk)).to(scratch.dtype.element_ty)
        tl.store(scratch + slot * SCRATCH_STRIDE + place, activated, (slot < count) & (inner < SCRATCH_STRIDE))
        if tl.program_id(1) == 0:
            is_injection = (slot < count) & (inner >= RANK) & (inner < RANK + INJECTIONS)
            tl.store(injections + (first_token + slot) * INJECTIONS + (inner - RANK), total, is_injection)
        done += TOGETHER
    barrier()
    gates = row_sums(
        cells, up, codebook, DECODE, LAYOUT, PTX, row, group, scratch, count, 0, GROUPS, GROUPS, LANES, LANE_ROWS,
        TILE_TOKENS, STEP,
    )  # fmt: skip
    mixed = tl.sum(tl.sigmoid(tl.reshape(gates, values.shape)) * values, 0) / COUNT
    tl.store(out + token * WIDTH + column, mixed, is_token)
    store_fragments(fragments, scales, token, is_token, column, column < WIDTH, mixed, WIDTH)


def read_in_decode(normed: torch.Tensor, connection: Connection, exact: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits of the next write, and the next branch's input, from the normed residual streams."""
    note_call(read_in_decode, normed, connection, exact)
    (count, width), tokens, device, rank = connection.norm.shape, len(normed), normed.device, connection.up.columns
    rows, (down, splits, up) = (
        sum(part.rows for part in connection.down),
        stream_tiles(device, count, width, rank, exact),
    )
    low = normed.new_empty(tokens * splits, rows + -rows % 4)
    multiply_rows(Activations(normed), connection.down, low, down, splits)

    options, columns = dense_options(up, device), up.rows // power_of_two(count)
    injections, out = normed.new_empty(tokens, rows - rank), normed.new_empty(tokens, width)
    step, dtype = (128, torch.float16) if up.takes_fragments else (32, torch.float32)
    scratch = torch.empty(width // columns, tokens, rank + -rank % step, dtype=dtype, device=device)
    launch(
        _streams_up_kernel, (ceil_div(tokens, options["TILE_TOKENS"]), width // columns),
        *operand(connection.up, False), uses_ptx(device), low, normed, scratch, injections if rows > rank else out, out,
        *room_for_fragments(out), tokens, columns, rank, rows - rank, low.stride(0), scratch.shape[2], splits, count,
        width, max(power_of_two(rows), step), **options,
    )  # fmt: skip
    return injections, out
