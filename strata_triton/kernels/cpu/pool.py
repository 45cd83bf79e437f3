"""The CPU's share of a window's experts: from a layer's mailbox to each token's sum, in one dispatch."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from ..directory import Integers
from ..expert_shape import Pass
from ..mailbox import HEAD_WORDS, ORDER_ROWS, MailboxShape
from ..matrices import WINDOW, padded_columns
from . import workers
from .compiling import exp, keep_alive, kernel
from .products import Indices, operand_of, sort_routes
from .rows import PLANES, call_multiplier, quantize_row
from .spinning import FOR_EVER, add, call, raise_and_wait, read, wait_for, yielder

Words = NDArray[np.int32]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

DAMAGED, UNREADABLE = -1, -2  # a row of the mailbox; the file
_LINE = 64  # bytes between counters
_POPULATE_READ, _PAGE = 22, mmap.PAGESIZE


class Handover(NamedTuple):
    """Addresses of counters: the first is raised to `job`, and another thread must raise the others."""

    job: int = 0  # 0 if the mailbox is ready, and nothing else is to be waited for
    posted: int = 0
    drained: int = 0  # the mailbox may be read
    done: int = 0


@functools.cache
def _populator() -> int:
    """madvise, if it can map a file's pages ahead. It reports a failed read, where a touch would end the process."""
    if sys.platform != "linux":
        return 0
    try:
        mmap.mmap(-1, _PAGE).madvise(_POPULATE_READ)
    except OSError:  # before Linux 5.14
        return 0
    return ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


@kernel()
def accept_rows(rows: Words, first: int, end: int, words: int, layer: int) -> bool:
    """Check their sums, and spoil them."""
    sound = True
    for row in rows[first:end]:
        total = np.int32(layer + 1)
        for i in range(words):
            total = np.int32(total + row[HEAD_WORDS + i] * np.int32(2 * i + 1))
        sound &= total == row[0]
        row[0] = ~total
    return sound


@kernel()
def _multiply(operand: Integers, expert: int, first: int, end: int, lists: Indices, routes: int, populate: int) -> bool:
    """Some rows of an expert, for the inputs and outputs in `lists`. False if they cannot be read."""
    function, table, columns, row_bytes = operand[0], operand[2], operand[4], operand[5]
    weights = read(table + 8 * expert) + first * row_bytes
    lead = weights % _PAGE
    if populate and call(populate, weights - lead, lead + (end - first) * row_bytes, _POPULATE_READ):
        return False
    inputs, outputs = np.intp(lists[0].ctypes.data), np.intp(lists[1].ctypes.data)
    call_multiplier(function, (weights, end - first, row_bytes, columns, inputs, outputs, routes))
    return True


@kernel()
def _work(
    parts: int, counters: int, operands: Integers, spans: Indices, order: Indices, populate: Indices, inputs: Indices,
    shares: Floats, hidden: Floats, planes: NDArray[np.uint8], results: Floats, sums: Floats, give_way: int,
) -> None:  # fmt: skip
    """One thread's tasks. Gate and up come in `parts` for each expert, and then down in twice as many for all.

    A task waits only for earlier ones, which some thread is running, so any number of threads will finish.
    """
    inner, width, used, lists = operands[0, 3], operands[2, 3], shares.shape[1], np.empty((2, WINDOW), np.intp)
    while True:
        task = add(counters, 1) - 1
        busy, sound = task // parts, True
        if busy >= len(spans) + 2:
            return
        if busy < len(spans):
            routes, finished = order[spans[busy, 1] : spans[busy, 2]], counters + _LINE * (2 + busy)
            first, end = task % parts * inner // parts, (task % parts + 1) * inner // parts
            for matrix in range(2):
                for i, route in enumerate(routes):
                    lists[0, i] = inputs[operands[matrix, 1], route // used]
                    lists[1, i] = np.intp(hidden[matrix, route, first:].ctypes.data)
                sound &= _multiply(operands[matrix], spans[busy, 0], first, end, lists, len(routes), populate[busy])
            if add(finished, 1) == parts:
                for route in routes:
                    gate, up = hidden[0, route], hidden[1, route]
                    for i in range(inner):
                        up[i] *= gate[i] / (np.float32(1) + exp(-gate[i]))
                    if operands[2, 1]:
                        quantize_row(np.intp(up.ctypes.data), len(up), np.intp(planes[WINDOW + route].ctypes.data))
                add(finished, 1)
        else:
            part = task - len(spans) * parts
            first, end = part * width // (2 * parts), (part + 1) * width // (2 * parts)
            for busy in range(len(spans)):
                routes = order[spans[busy, 1] : spans[busy, 2]]
                for i, route in enumerate(routes):
                    source = planes[WINDOW + route].ctypes.data if operands[2, 1] else hidden[1, route].ctypes.data
                    lists[0, i], lists[1, i] = np.intp(source), np.intp(results[route, first:].ctypes.data)
                wait_for(counters + _LINE * (2 + busy), parts + 1, FOR_EVER, give_way)
                sound &= _multiply(operands[2], spans[busy, 0], first, end, lists, len(routes), populate[busy])
                for route in routes:
                    share, total = shares[route // used, route % used], sums[route // used, first:end]
                    result = results[route, first:end]
                    for column in range(end - first):
                        total[column] += share * result[column]
        if not sound:
            add(counters + _LINE, 1)


@kernel(parallel=True)
def _work_together(
    threads: int, counters: int, operands: Integers, spans: Indices, order: Indices, populate: Indices, inputs: Indices,
    shares: Floats, hidden: Floats, planes: NDArray[np.uint8], results: Floats, sums: Floats, give_way: int,
) -> None:  # fmt: skip
    for _ in numba.prange(threads):
        _work(
            threads, counters, operands, spans, order, populate, inputs, shares, hidden, planes, results, sums, give_way
        )


@kernel()
def _compute(
    threads: int, operands: Integers, mapped: Flags, rows: Words, tokens: int, used: int, hidden: Floats,
    planes: NDArray[np.uint8], results: Floats, sums: Floats, populator: int, give_way: int,
) -> int:  # fmt: skip
    route_words, ids = used + -used % 4, np.empty((tokens, used), np.int32)
    shares, inputs = np.empty((tokens, used), np.float32), np.empty((2, tokens), np.intp)
    for token in range(tokens):
        words = rows[ORDER_ROWS + token, HEAD_WORDS:]
        for turn in range(used):
            ids[token, turn], shares[token, turn] = words[turn], words.view(np.float32)[route_words + turn]
        inputs[0, token], inputs[1, token] = words[2 * route_words :].ctypes.data, planes[token].ctypes.data
        sums[token] = 0
    spans, order = sort_routes(np.intp(ids.ctypes.data), tokens * used, len(mapped) + 1, operands[0, 2])
    if len(spans) == 0:
        return 0
    for token in range(tokens):
        if (operands[0, 1] or operands[1, 1]) and ids[token].min() < len(mapped):
            quantize_row(inputs[0, token], operands[0, 4], inputs[1, token])
    populate, from_file = np.empty(len(spans), np.intp), 0
    for busy in range(len(spans)):
        populate[busy] = populator * mapped[spans[busy, 0]]
        from_file += mapped[spans[busy, 0]]
    room = np.zeros(_LINE * (3 + len(spans)), np.uint8)  # the tickets, the failures, and each expert's progress
    counters = int((np.intp(room.ctypes.data) + _LINE - 1) // _LINE * _LINE)
    _work_together(
        threads, counters, operands, spans, order, populate, inputs, shares, hidden, planes, results, sums, give_way
    )
    failures = read(counters + _LINE)
    keep_alive(room)
    return UNREADABLE if failures else from_file


@kernel()
def _serve(
    job: int, posted: int, drained: int, done: int, threads: int, layer: int, operands: Integers, mapped: Flags,
    rows: Words, tokens: int, used: int, words: int, hidden: Floats, planes: NDArray[np.uint8], results: Floats,
    sums: Floats, populator: int, give_way: int,
) -> int:  # fmt: skip
    if job:
        raise_and_wait(posted, job, drained, job, FOR_EVER, give_way)
    outcome = DAMAGED
    if accept_rows(rows, ORDER_ROWS, ORDER_ROWS + tokens, words, layer):
        outcome = _compute(
            threads, operands, mapped, rows, tokens, used, hidden, planes, results, sums, populator, give_way
        )
    if job:
        wait_for(done, job, FOR_EVER, give_way)
    return outcome


def _aligned_zeros(rows: int, size: int) -> NDArray[np.uint8]:
    stride = size + -size % _LINE
    room = np.zeros(rows * stride + _LINE, np.uint8)
    return room[-room.ctypes.data % _LINE :][: rows * stride].reshape(rows, stride)


class ExpertPool:
    """It reads the experts where they lie. Each table ends with a 0, which stands for those that the card computes."""

    def __init__(
        self, layers: Sequence[Pass], mapped: Flags, exact: bool, shape: MailboxShape, rows: Words, sums: Floats
    ) -> None:
        """`mapped` [layers, experts] marks those that lie in a file. `rows` is the mailbox."""
        self._layers, self._mapped, self._shape, self._rows = layers, mapped, shape, rows
        self._operands = np.array([[operand_of(matrix, exact) for matrix in layer] for layer in layers], np.int64)
        routes, inner = WINDOW * shape.used, padded_columns(layers[0][0].rows)
        self._buffers = (
            _aligned_zeros(2 * routes, 4 * inner).view(np.float32).reshape(2, routes, inner),
            _aligned_zeros(WINDOW + routes, PLANES * max(inner, padded_columns(shape.width))),
            _aligned_zeros(routes, 4 * shape.width).view(np.float32),
            sums, _populator(), yielder(),
        )  # fmt: skip

    def serve(self, layer: int, tokens: int, handover: Handover) -> int:
        """Fill the tokens' sums. Returns how many experts came from the file, or DAMAGED or UNREADABLE."""
        with workers.turn:
            return _serve(
                *handover, workers.count(), layer, self._operands[layer], self._mapped[layer], self._rows, tokens,
                self._shape.used, self._shape.token_words, *self._buffers,
            )  # fmt: skip
