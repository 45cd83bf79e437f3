"""The exchange with the host in a decode step with a CPU share, through buffers given by their addresses.

The references are in `reference/exchange.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..mailbox import COPY_LIST_ROWS, HEAD_WORDS, MailboxShape
from ..slot_table import SlotTable
from ..tiles import ceil_div, power_of_two, warps_of
from .launching import launch, note_call

_HEAD, _COPY_LIST_ROWS = tl.constexpr(HEAD_WORDS), tl.constexpr(COPY_LIST_ROWS)


@triton.jit
def _put(row: tl.tensor, words: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Store COUNT words in a row, and return their part of the checksum. Those past COUNT must be zeros."""
    index = tl.arange(0, words.shape[0])
    tl.store(row + (_HEAD + FIRST) + index, words, index < COUNT)
    return tl.sum(words * (2 * (FIRST + index) + 1), 0)


@triton.jit
def _words(start: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, BLOCK)
    return tl.load(start.to(tl.pointer_type(tl.int32)) + index, index < COUNT, other=0)


@triton.jit
def _put_copy_list(
    row: tl.tensor, missed: tl.tensor, sources: tl.tensor, targets: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = _put(row, _words(missed, WORDS, BLOCK), 0, WORDS) + _put(row, _words(sources, WORDS, BLOCK), WORDS, WORDS)
    return total + _put(row, _words(targets, WORDS, BLOCK), 2 * WORDS, WORDS)


@triton.jit(do_not_specialize=["layer"])
def _publish_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    tables: tl.tensor,
    missed: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    later: tl.tensor,
    mailbox: tl.tensor,
    layer: tl.tensor,
    EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    LIST_LENGTH: tl.constexpr,
    ROUTE_WORDS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    ROUTE_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    LIST_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program fills one row."""
    await_inputs(OVERLAP)
    row = tl.multiple_of(tl.load(mailbox).to(tl.pointer_type(tl.int32)), 16) + tl.program_id(0) * ROW_WORDS
    token = tl.program_id(0) - _COPY_LIST_ROWS
    if token >= 0:
        live, chosen = tl.arange(0, ROUTE_BLOCK) < TOP_K, _words(ids + token * TOP_K, TOP_K, ROUTE_BLOCK)
        entries = tl.load(tables + layer * (3 * STRIDE) + chosen, live & (chosen >= 0), other=0)
        left = tl.where((entries == 0) & (chosen >= 0), chosen, EXPERTS)
        total = _put(row, _words(x + token * WIDTH, WIDTH, WIDTH_BLOCK), 2 * ROUTE_WORDS, WIDTH)
        total += _put(row, _words(routing_weights + token * TOP_K, TOP_K, ROUTE_BLOCK), ROUTE_WORDS, ROUTE_WORDS)
        total += _put(row, left, 0, ROUTE_WORDS)
    elif token == -_COPY_LIST_ROWS:
        total = _put_copy_list(row, missed, sources, targets, 2 * LIST_LENGTH, LIST_BLOCK)
    else:
        following = later + layer * (3 * LIST_LENGTH)
        total = _put_copy_list(
            row, following, following + LIST_LENGTH, following + 2 * LIST_LENGTH, 2 * LIST_LENGTH, LIST_BLOCK
        )
    tl.store(row, total + layer + 1)


def publish(
    x: torch.Tensor,
    ids: torch.Tensor,
    routing_weights: torch.Tensor,
    slot_table: SlotTable,
    layer: int,
    mailbox: torch.Tensor,
) -> None:
    """Write a layer's routing for the host, after `admit`. `mailbox` holds the address of `mailbox.py`'s rows."""
    note_call(publish, x, ids, routing_weights, slot_table, layer, mailbox)
    shape, (layers, _, stride) = MailboxShape(ids.shape[1], x.shape[1], len(slot_table.missed)), slot_table.tables.shape
    launch(
        _publish_kernel, (COPY_LIST_ROWS + len(x),),
        x, ids, routing_weights, slot_table.tables, *slot_table.copy_list, slot_table.later, mailbox, layer,
        len(slot_table.slots) // layers, stride, *shape, shape.route_words, shape.rows[1],
        *map(power_of_two, (shape.route_words, shape.width, 2 * shape.copy_list)), num_warps=warps_of(256, x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _collect_kernel(
    routed: tl.tensor, sums: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr = False
) -> None:
    await_inputs(OVERLAP)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    added = tl.load(tl.load(sums).to(tl.pointer_type(tl.float32)) + index, index < count)
    tl.store(routed + index, tl.load(routed + index, index < count) + added, index < count)


def collect(routed: torch.Tensor, sums: torch.Tensor) -> None:
    """Add the rows whose address `sums` holds."""
    note_call(collect, routed, sums)
    launch(_collect_kernel, (ceil_div(routed.numel(), 512),), routed, sums, routed.numel(), 512)
