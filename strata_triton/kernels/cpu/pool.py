"""The CPU's share of a decode step's experts: from a layer's mailbox to each token's sum, in one dispatch.

A dispatch is a range of numbered tasks. Gate and up come in `parts` for each expert, and then down in as many for all.
A task waits only for earlier ones, and nothing waits for a thread that has none, so any number of threads will finish.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..expert_shape import ExpertPass
from ..mailbox import COPY_LIST_ROWS, HEAD_WORDS, MailboxShape
from ..matrices import STEP_ROWS, padded_columns
from ..slot_table import Integers
from .compiling import at, float_from_bits, kernel
from .epilogue import activate, constants_of, scale_and_bias
from .matmul import Indices, operand_of, sort_routes
from .rows import PLANES, call_multiplier, quantize_row
from .spinning import FOR_EVER, PATIENCE, add, claim, idle, raise_and_wait, read, wait_for, yielder

Words = NDArray[np.int32]
Floats = NDArray[np.float32]

DAMAGED = -1  # a row of the mailbox is
_LINE = 128  # bytes between counters
# Tasks that are posted, taken and finished; signs of life; then each busy expert's progress.
_POSTED, _TAKEN, _FINISHED, _PULSE, _PROGRESS = (_LINE * index for index in range(5))


class Handover(NamedTuple):
    """Addresses of counters: the first is raised to `job`, and another thread must raise the others."""

    job: int = 0  # 0 if the mailbox is ready, and nothing else is to be waited for
    posted: int = 0
    drained: int = 0  # the mailbox may be read
    done: int = 0


class _Bench(NamedTuple):
    """All that the threads share. Only the caller of `serve` changes the job, while no task is open."""

    parts: int
    counters: int  # an address
    give_way: int
    operands: Integers  # [layers, 3, 6]
    constants: Integers  # likewise, of the epilogues
    experts: int
    job: Indices  # the layer, its busy experts, and the first task's number
    spans: Indices  # as `sort_routes` gives them
    order: Indices
    rows: Words  # the mailbox
    top_k: int
    hidden: Floats  # [gate and up, routes, columns]
    planes: NDArray[np.uint8]  # 8-bit activations: of the tokens, and then of the routes
    results: Floats
    sums: Floats


@kernel()
def accept_rows(rows: Words, first: int, end: int, words: int, layer: int) -> bool:
    """Return whether the rows' checksums are right, and spoil them, so that no row is accepted twice."""
    sound = True
    for row in rows[first:end]:
        total = np.int32(layer + 1)
        for i in range(words):
            total = np.int32(total + row[HEAD_WORDS + i] * np.int32(2 * i + 1))
        sound &= total == row[0]
        row[0] = ~total
    return sound


@kernel()
def _multiply(bench: _Bench, matrix: int, busy: int, first: int, end: int, lists: Indices) -> None:
    """Multiply some rows of a busy expert, for the inputs and outputs in `lists`."""
    layer, (expert, begin, stop) = bench.job[0], bench.spans[busy]
    function, _, table, _, columns, row_bytes = bench.operands[layer, matrix]
    weights = read(table + 8 * expert) + first * row_bytes
    inputs, outputs = np.intp(lists[0].ctypes.data), np.intp(lists[1].ctypes.data)
    call_multiplier(function, (weights, end - first, row_bytes, columns, inputs, outputs, stop - begin))
    for i in range(stop - begin):
        scale_and_bias(bench.constants[layer, matrix], expert, first, end - first, lists[1, i])


@kernel()
def _activations(bench: _Bench, token: int) -> int:
    return int(
        np.intp(bench.rows[COPY_LIST_ROWS + token, HEAD_WORDS + 2 * (bench.top_k + -bench.top_k % 4) :].ctypes.data)
    )


@kernel()
def _gate_and_up(bench: _Bench, busy: int, part: int, lists: Indices) -> None:
    """Compute one part of an expert's gate and up. Its last part to finish prepares down's input."""
    operands, routes = bench.operands[bench.job[0]], bench.order[bench.spans[busy, 1] : bench.spans[busy, 2]]
    inner, progress = operands[0, 3], bench.counters + _PROGRESS + _LINE * busy
    first, end = part * inner // bench.parts, (part + 1) * inner // bench.parts
    for matrix in range(2):
        for i, route in enumerate(routes):
            token = route // bench.top_k
            lists[0, i] = (
                np.intp(bench.planes[token].ctypes.data) if operands[matrix, 1] else _activations(bench, token)
            )
            lists[1, i] = np.intp(bench.hidden[matrix, route, first:].ctypes.data)
        _multiply(bench, matrix, busy, first, end, lists)
    if add(progress, 1) == bench.parts:
        for route in routes:
            gate, up = bench.hidden[0, route], bench.hidden[1, route]
            activate(bench.constants[bench.job[0], 0], np.intp(gate.ctypes.data), np.intp(up.ctypes.data), inner)
            if operands[2, 1]:
                quantize_row(np.intp(up.ctypes.data), len(up), np.intp(bench.planes[STEP_ROWS + route].ctypes.data))
        add(progress, 1)


@kernel()
def _down(bench: _Bench, part: int, lists: Indices) -> None:
    """Compute some columns of the sums, adding the experts in their order."""
    operand, top_k = bench.operands[bench.job[0], 2], bench.top_k
    first, end = part * operand[3] // bench.parts, (part + 1) * operand[3] // bench.parts
    for busy in range(bench.job[1]):
        routes = bench.order[bench.spans[busy, 1] : bench.spans[busy, 2]]
        for i, route in enumerate(routes):
            source = bench.planes[STEP_ROWS + route].ctypes.data if operand[1] else bench.hidden[1, route].ctypes.data
            lists[0, i], lists[1, i] = np.intp(source), np.intp(bench.results[route, first:].ctypes.data)
        wait_for(bench.counters + _PROGRESS + _LINE * busy, bench.parts + 1, FOR_EVER, bench.give_way)
        _multiply(bench, 2, busy, first, end, lists)
        for route in routes:
            weight = float_from_bits(
                bench.rows[COPY_LIST_ROWS + route // top_k, HEAD_WORDS + top_k + -top_k % 4 + route % top_k]
            )
            total, result = bench.sums[route // top_k, first:end], bench.results[route, first:end]
            for column in range(end - first):
                total[column] += weight * result[column]


@kernel()
def _work(bench: _Bench, patience: int) -> None:
    """Take tasks, until there has been no sign of life for `patience` spins."""
    counters, lists, pulse, spins = bench.counters, np.empty((2, STEP_ROWS), np.intp), 0, 0
    while spins <= patience:
        task = read(counters + _TAKEN)
        if task >= read(counters + _POSTED):
            latest = read(counters + _PULSE)
            pulse, spins = latest, spins + 1 if latest == pulse or patience == 0 else 1
            idle(spins, bench.give_way)
        elif claim(counters + _TAKEN, task):
            busy, part = divmod(task - bench.job[2], bench.parts)
            if busy < bench.job[1]:
                _gate_and_up(bench, busy, part, lists)
            else:
                _down(bench, part, lists)
            add(counters + _FINISHED, 1)


@kernel()
def _dispatch(bench: _Bench, layer: int, tokens: int) -> int:
    operands, counters, experts = bench.operands[layer], bench.counters, bench.experts
    ids = bench.rows[COPY_LIST_ROWS : COPY_LIST_ROWS + tokens, HEAD_WORDS : HEAD_WORDS + bench.top_k].copy()
    spans, order = sort_routes(np.intp(ids.ctypes.data), ids.size, experts + 1, operands[0, 2])
    for token in range(tokens):
        bench.sums[token].fill(0)
        if (operands[0, 1] or operands[1, 1]) and ids[token].min() < experts:
            quantize_row(_activations(bench, token), operands[0, 4], np.intp(bench.planes[token].ctypes.data))
    if len(spans) == 0:
        return 0
    first = read(counters + _POSTED)
    for busy in range(len(spans)):
        bench.spans[busy, 0], bench.spans[busy, 1], bench.spans[busy, 2] = spans[busy]
        at(counters + _PROGRESS + _LINE * busy, np.int64)[0] = 0
    for place, route in enumerate(order):
        bench.order[place] = route
    bench.job[0], bench.job[1], bench.job[2] = layer, len(spans), first
    end = add(counters + _POSTED, (len(spans) + 1) * bench.parts)
    _work(bench, np.intp(0))
    wait_for(counters + _FINISHED, end, FOR_EVER, bench.give_way)
    return len(spans)


@kernel()
def _serve(job: int, posted: int, drained: int, done: int, bench: _Bench, layer: int, tokens: int, words: int) -> int:
    add(bench.counters + _PULSE, 1)
    if job:
        raise_and_wait(posted, job, drained, job, FOR_EVER, bench.give_way)
    is_sound = accept_rows(bench.rows, COPY_LIST_ROWS, COPY_LIST_ROWS + tokens, words, layer)
    outcome = _dispatch(bench, layer, tokens) if is_sound else DAMAGED
    if job:
        wait_for(done, job, FOR_EVER, bench.give_way)
    return outcome


def _aligned_zeros(rows: int, size: int) -> NDArray[np.uint8]:
    stride = size + -size % _LINE
    room = np.zeros(rows * stride + _LINE, np.uint8)
    return room[-room.ctypes.data % _LINE :][: rows * stride].reshape(rows, stride)


class ExpertPool:
    """The CPU's threads, which read experts where they lie in RAM. Each table ends with a 0, for the card's experts."""

    def __init__(
        self,
        layers: Sequence[ExpertPass],
        exact: bool,
        shape: MailboxShape,
        rows: Words,
        sums: Floats,
        threads: int,
    ) -> None:
        """`rows` is the mailbox."""
        routes, inner = STEP_ROWS * shape.used, padded_columns(layers[0][0].rows)
        self._layers, self._words, self._counters = (
            layers,
            shape.token_words,
            _aligned_zeros(1, _PROGRESS + _LINE * routes),
        )
        self._bench = _Bench(
            threads, self._counters.ctypes.data, yielder(),
            np.array([[operand_of(matrix, exact) for matrix in layer] for layer in layers], np.int64),
            np.array([[constants_of(matrix) for matrix in layer] for layer in layers], np.int64),
            len(layers[0][0].table) - 1,
            np.zeros(3, np.intp), np.zeros((routes, 3), np.intp), np.zeros(routes, np.intp), rows, shape.used,
            _aligned_zeros(2 * routes, 4 * inner).view(np.float32).reshape(2, routes, inner),
            _aligned_zeros(STEP_ROWS + routes, PLANES * max(inner, padded_columns(shape.width))),
            _aligned_zeros(routes, 4 * shape.width).view(np.float32), sums,
        )  # fmt: skip
        _work(self._bench, 0)  # compiled here, where a failure is seen

    def assist(self) -> None:
        """Take tasks on one of the other threads, until `serve` has not been called for some milliseconds."""
        _work(self._bench, PATIENCE)

    def serve(self, layer: int, tokens: int, handover: Handover) -> int:
        """Fill the tokens' sums. Returns how many experts it has computed, or DAMAGED."""
        return _serve(*handover, self._bench, layer, tokens, self._words)
