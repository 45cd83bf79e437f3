"""Matmuls of more tokens than a decode step has, with every step spread over the threads.

A matrix takes the GEMM or the row loop by the number of its tokens. Neither's bits depend on how the work is
divided, so a result is the same for any number of threads, and whatever other experts are in the pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from ..expert_shape import ExpertPass
from ..matrices import Matrices, padded_columns
from . import workers
from .compiling import at, keep_alive, kernel, take_ticket
from .epilogue import activate, constants_of, scale_and_bias
from .gemm import SCRATCH_BYTES, panel_multiplier, round_row, rounded_bytes
from .rows import PLANES, TASK_ROWS, call_multiplier, expander, geometry, multiplier, quantize_row, rounds_activations

Indices = NDArray[np.intp]

# The fewest tokens for which the GEMM repays its panels, as measured on AVX2. The row loop is fastest on small codes.
_GEMM_TOKENS = 20
_GEMM_TOKENS_BY_TYPE = {
    "IQ3_XXS": 16, "Q4_0": 16, "Q4_1": 16, "Q5_0": 16, "MXFP4": 16, "Q8_0": 24, "IQ1_M": 28, "F16": 28, "F32": 28,
    "IQ1_S": 32, "Q3_K": 32, "Q2_K": 44, "Q5_K": 44, "Q5_1": 44, "Q2_0": 76, "Q4_K": 76,
}  # fmt: skip
_MOST_TOKENS = 512  # of a task, so that its sums stay in the L2 cache
_FEWEST_TOKENS = 64  # of a task that was split to occupy more threads
_TASKS_PER_THREAD = 4
_FLOATS, _PLANES, _WORDS = range(3)  # the forms of a row: float32, the row loop's 8 bits, and the GEMM's 16


class Inputs(NamedTuple):
    """Rows of activations, each in the forms that its routes need."""

    spans: Indices  # rows of (matrix, begin, end), which count in `order`
    order: Indices
    fan_out: int  # route r reads row r // fan_out
    gemm_from: int  # a span of so many routes takes the GEMM
    forms: Indices  # each form's address, and its bytes per row
    memory: tuple[torch.Tensor, ...]


def gemm_tokens(weights: Matrices, exact: bool) -> int:
    """Return the fewest tokens for which a matrix takes the GEMM."""
    return _GEMM_TOKENS if exact else _GEMM_TOKENS_BY_TYPE.get(weights.kind.name, _GEMM_TOKENS)


@kernel(parallel=True)
def _round_rows(spans: Indices, order: Indices, fan_out: int, gemm_from: int, forms: Indices, columns: int) -> None:
    wanted = np.empty(len(order) // fan_out, np.uint8)
    for row in range(len(wanted)):
        wanted[row] = 0
    for span in range(len(spans)):
        begin, end = spans[span, 1], spans[span, 2]
        for place in range(begin, end):
            wanted[order[place] // fan_out] |= 1 << (_WORDS if end - begin >= gemm_from else _PLANES)
    for task in numba.prange(len(wanted)):
        index = np.intp(task)
        floats = forms[_FLOATS, 0] + index * forms[_FLOATS, 1]
        if wanted[index] & 1 << _PLANES:
            quantize_row(floats, columns, forms[_PLANES, 0] + index * forms[_PLANES, 1])
        if wanted[index] & 1 << _WORDS:
            round_row(floats, columns, forms[_WORDS, 0] + index * forms[_WORDS, 1])


def _forms(x: torch.Tensor, with_planes: bool, with_words: bool) -> tuple[Indices, tuple[torch.Tensor, ...]]:
    """Allocate the rounded forms of some rows. Return all the forms as `Inputs` has them, and their memory."""
    rows, columns = x.shape
    planes = x.new_empty(rows if with_planes else 0, PLANES * columns, dtype=torch.uint8)
    words = x.new_empty(rows if with_words else 0, rounded_bytes(columns), dtype=torch.uint8)
    memory = x, planes, words
    return np.array([(form.data_ptr(), form.shape[1] * form.element_size()) for form in memory], np.intp), memory


def prepare(
    x: torch.Tensor, spans: Indices, order: Indices, parts: Sequence[Matrices], exact: bool, load: float | None = None
) -> Inputs:
    """Round the rows of `x` as the parts will read them. `order` lists equally many routes for each row.

    With a `load`, every span takes the kernel that suits so many tokens.
    """
    rounds, (rows, columns) = any(rounds_activations(part, exact) for part in parts), x.shape
    gemm_from = max(gemm_tokens(part, exact) for part in parts)
    if load is not None:
        gemm_from = 1 if load >= gemm_from else len(order) + 1
    takes_gemm = spans[:, 2] - spans[:, 1] >= gemm_from
    forms, memory = _forms(x, rounds and not takes_gemm.all(), rounds and bool(takes_gemm.any()))
    if rounds:
        with workers.turn:
            workers.count()  # sets this thread's count, if nothing has yet
            _round_rows(spans, order, len(order) // rows, gemm_from, forms, columns)
    return Inputs(spans, order, len(order) // rows, gemm_from, forms, memory)


def _divided(spans: Indices, tasks_per_span: int, threads: int, gemm_from: int) -> Indices:
    """Split long spans evenly, into pieces that still take the GEMM. The longest come first, to even out the end."""
    lengths = spans[:, 2] - spans[:, 1]
    fair = int(lengths.sum()) * tasks_per_span // (_TASKS_PER_THREAD * threads)
    counts = -(-lengths // min(max(fair, _FEWEST_TOKENS, 2 * gemm_from), _MOST_TOKENS))
    if (counts > 1).any():
        pieces = spans[counts == 1].tolist()
        for (matrix, begin, end), count in zip(spans[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True):
            edges = [begin + (end - begin) * piece // count for piece in range(count + 1)]
            pieces += [[matrix, edges[piece], edges[piece + 1]] for piece in range(count)]
        spans = np.array(pieces, np.intp)
    return spans[np.argsort(spans[:, 1] - spans[:, 2], kind="stable")]


@kernel()
def _weights_of(operand: Indices, spans: Indices, task: int) -> int:
    table, rows, row_bytes = operand[2], operand[3], operand[5]
    span, strip = divmod(task, (rows + TASK_ROWS - 1) // TASK_ROWS)
    return int(at(table, np.intp)[spans[span, 0]] + strip * TASK_ROWS * row_bytes)


@kernel()
def _work(
    threads: int, ticket: int, operands: Indices, spans: Indices, order: Indices, fan_out: int, gemm_from: int,
    forms: Indices, out: int, out_stride: int,
) -> None:  # fmt: skip
    """Run one thread: take tasks, each some rows of the operands for a span's routes, until none is left.

    A row of `operands` is an `Operand`, the addresses of the GEMM and of the expander, and the epilogue's `Constants`.
    The first span is longest.
    """
    rows, longest = operands[0, 3], spans[0, 2] - spans[0, 1]
    strips, sums_bytes = (rows + TASK_ROWS - 1) // TASK_ROWS, 4 * TASK_ROWS * longest
    memory = np.empty(64 + SCRATCH_BYTES + 2 * sums_bytes + 16 * longest, np.uint8)
    scratch = (np.intp(memory.ctypes.data) + 63) // 64 * 64
    sums = scratch + SCRATCH_BYTES
    inputs, outputs = sums + 2 * sums_bytes, sums + 2 * sums_bytes + 8 * longest
    for i in range(SCRATCH_BYTES):
        at(scratch, np.uint8)[i] = 0
    task, tasks = take_ticket(ticket), len(spans) * strips
    while task < tasks:
        # Taking the next task now lets this one prefetch its weights. The last ones are left to whoever is free.
        following = take_ticket(ticket) if task + 2 * threads < tasks else -1
        begin, first = spans[task // strips, 1], task % strips * TASK_ROWS
        tokens, count = spans[task // strips, 2] - begin, min(TASK_ROWS, rows - first)
        for part in range(len(operands)):
            row_loop, rounded, _, _, columns, row_bytes, gemm, expand = operands[part, :8]
            form = _FLOATS if not rounded else _WORDS if tokens >= gemm_from else _PLANES
            weights, target = _weights_of(operands[part], spans, task), sums + part * sums_bytes
            for i in range(tokens):
                at(inputs, np.intp)[i] = forms[form, 0] + order[begin + i] // fan_out * forms[form, 1]
                at(outputs, np.intp)[i] = target + 4 * TASK_ROWS * i
            if tokens < gemm_from:
                call_multiplier(row_loop, (weights, count, row_bytes, columns, inputs, outputs, tokens))
                continue
            if part + 1 < len(operands):
                next_up = _weights_of(operands[part + 1], spans, task)
            else:
                next_up = _weights_of(operands[0], spans, following if 0 <= following < tasks else task)
            call_multiplier(
                gemm, (expand, weights, count, row_bytes, columns, inputs, tokens, target, scratch, next_up)
            )
        for part in range(len(operands)):
            constants, expert = operands[part, 8:], spans[task // strips, 0]
            for i in range(tokens if constants[0] or constants[1] else 0):
                scale_and_bias(constants, expert, first, count, sums + part * sums_bytes + 4 * TASK_ROWS * i)
        found = sums + (len(operands) - 1) * sums_bytes
        if len(operands) == 2:
            activate(operands[0, 8:], sums, found, tokens * TASK_ROWS)
        for i in range(tokens):
            source = at(found + 4 * TASK_ROWS * i, np.float32)
            result = at(out + order[begin + i] * out_stride + 4 * first, np.float32)
            for row in range(count):
                result[row] = source[row]
        task = following if following >= 0 else take_ticket(ticket)
    keep_alive(memory)


@kernel(parallel=True)
def _work_together(
    threads: int, ticket: int, operands: Indices, spans: Indices, order: Indices, fan_out: int, gemm_from: int,
    forms: Indices, out: int, out_stride: int,
) -> None:  # fmt: skip
    for _ in numba.prange(threads):
        _work(threads, ticket, operands, spans, order, fan_out, gemm_from, forms, out, out_stride)


def _operand(part: Matrices, exact: bool, spans: Indices, gemm_from: int) -> tuple[int, ...]:
    """Return a row of `_work`'s operands. Only the functions that the spans need are compiled."""
    number, rounded, lengths = part.kind.number, rounds_activations(part, exact), spans[:, 2] - spans[:, 1]
    row_loop = multiplier(number, rounded).address if lengths[-1] < gemm_from else 0
    gemm = (panel_multiplier(rounded).address, expander(number).address) if lengths[0] >= gemm_from else (0, 0)
    return row_loop, rounded, *geometry(part), *gemm, *constants_of(part)


def _tasks(
    parts: Sequence[Matrices], exact: bool, spans: Indices, gemm_from: int, threads: int
) -> tuple[Indices, Indices]:
    """Return the operands and the spans for `_work`."""
    spans = _divided(spans, -(-parts[0].rows // TASK_ROWS), threads, gemm_from)
    return np.array([_operand(part, exact, spans, gemm_from) for part in parts], np.intp), spans


def multiply(inputs: Inputs, parts: Sequence[Matrices], exact: bool, out: torch.Tensor) -> None:
    """Write each route's product with one part to its row of `out`. Two are gate and up, and give their activation."""
    spans, order, fan_out, gemm_from, forms, _ = inputs
    threads, ticket = workers.count(), np.zeros(1, np.int64)
    operands, spans = _tasks(parts, exact, spans, gemm_from, threads)
    target = out.data_ptr(), 4 * out.stride(0)
    with workers.turn:
        _work_together(threads, ticket.ctypes.data, operands, spans, order, fan_out, gemm_from, forms, *target)


class _Matmul(NamedTuple):
    operands: Indices
    spans: Indices
    gemm_from: int
    forms: Indices
    out: int
    out_stride: int


@kernel(parallel=True)
def _gather_rows(x: NDArray[np.float32], tokens: Indices, target: int, stride: int) -> None:
    for task in numba.prange(len(tokens)):
        row, source = at(target + np.intp(task) * stride, np.float32), x[tokens[task]]
        for column in range(len(source)):
            row[column] = source[column]


@kernel()
def _whole_experts(threads: int, x: NDArray[np.float32], tokens: Indices, matmuls: tuple[_Matmul, _Matmul]) -> None:
    order, ticket = np.arange(len(tokens)), np.zeros(1, np.int64)
    _gather_rows(x, tokens, matmuls[0].forms[_FLOATS, 0], matmuls[0].forms[_FLOATS, 1])
    for operands, spans, gemm_from, forms, out, out_stride in matmuls:
        if operands[0, 1] or operands[-1, 1]:
            _round_rows(spans, order, 1, gemm_from, forms, operands[0, 4])
        ticket[0] = 0
        _work_together(
            threads, np.intp(ticket.ctypes.data), operands, spans, order, 1, gemm_from, forms, out, out_stride
        )
    keep_alive(ticket)


class ExpertWork:
    """Computes routes in one call that needs neither the GIL nor fresh pages, so that it can run beside a busy host."""

    def __init__(self, x: torch.Tensor, out: torch.Tensor, expert_width: int, threads: int) -> None:
        """The activations come in `x`. Each route's result goes to a row of `out`."""
        self._x, self._threads = x.numpy(), threads
        inputs, hidden = (x.new_zeros(len(out), padded_columns(width)) for width in (x.shape[1], expert_width))
        self._forms, self._targets = [_forms(rows, True, True) for rows in (inputs, hidden)], (hidden, out)

    def prepare(
        self, matrices: ExpertPass, loads: Indices, tokens: Indices, experts: Indices | None = None
    ) -> Callable[[], None]:
        """Return the call. The routes are sorted by expert: each expert has so many `loads`, and each route a token.

        Unless the `experts` are listed, they are the first.
        """
        ends, matmuls = np.cumsum(loads), []
        spans = np.stack([np.arange(len(loads)) if experts is None else experts, ends - loads, ends], 1)
        for parts, (forms, _), out in zip((matrices[:2], matrices[2:]), self._forms, self._targets, strict=True):
            gemm_from = max(gemm_tokens(part, False) for part in parts)
            tasks = _tasks(parts, False, spans, gemm_from, self._threads)
            matmuls.append(_Matmul(*tasks, gemm_from, forms, out.data_ptr(), 4 * out.stride(0)))
        return functools.partial(self._run, matrices, tokens, tuple(matmuls))

    def _run(self, matrices: ExpertPass, tokens: Indices, matmuls: tuple[_Matmul, ...]) -> None:
        """It takes the `matrices` to keep their tables alive."""
        workers.use(self._threads)
        with workers.turn:
            _whole_experts(self._threads, self._x, tokens, matmuls)
