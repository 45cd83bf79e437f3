"""Dense layers and the expert layer: the row loop, spread over the threads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numba
import numpy as np
import torch

from ...device import phases
from ...support.ggml_types import GgmlType
from ..expert_shape import Arriving, ExpertPass
from ..matrices import DECODE_ROWS, LONGEST_GRAPH, Bytes, Matrices, pad_to_groups, padded_columns
from ..paths import PathRules
from ..scaled import CastRows, Results
from . import prefill, workers
from .compiling import at, keep_alive, kernel, take_ticket
from .epilogue import Constants, activate, constants_of, scale_and_bias
from .prefill import Indices
from .rows import PLANES, TASK_ROWS, Operand, call_multiplier, expander, geometry, operand_of, quantize_row
from .tokenwise import combine


def store(parts: Sequence[Bytes], kind: GgmlType, columns: int, device: torch.device) -> list[Matrices]:
    """Point to arrays of [matrices, rows, row bytes], where they are."""
    tables = [
        torch.from_numpy(part.ctypes.data + np.arange(len(part), dtype=np.int64) * part.strides[0]) for part in parts
    ]
    return [Matrices(kind, part.shape[1], columns, table, (part,)) for part, table in zip(parts, tables, strict=True)]


@kernel()
def _expand_rows(
    function: int, table: int, rows: int, row_bytes: int, columns: int, wanted: int, count: int, out: int
) -> None:
    for i in range(count):
        matrix, row = divmod(at(wanted, np.int64)[i], rows)
        weights = at(table, np.intp)[matrix] + row * row_bytes
        call_multiplier(function, (weights, 1, row_bytes, columns, out + 4 * i * columns, 0, weights + row_bytes))


def dequantize_rows(weights: Matrices, wanted: torch.Tensor) -> torch.Tensor:
    """float32 [len(wanted), columns]. Rows are numbered through all the matrices."""
    table, rows, columns, row_bytes = geometry(weights)
    wanted, out = wanted.long(), wanted.new_empty(len(wanted), columns, dtype=torch.float32)
    function = expander(weights.kind.number).address
    _expand_rows(function, table, rows, row_bytes, columns, wanted.data_ptr(), len(wanted), out.data_ptr())
    return out if columns == weights.columns else out[:, : weights.columns].contiguous()


def expand(raw: torch.Tensor, kind: GgmlType, columns: int) -> torch.Tensor:
    """float32 [rows, columns] from uint8 [rows, row bytes]."""
    return dequantize_rows(store([raw.numpy()[None]], kind, columns, raw.device)[0], torch.arange(len(raw)))


@kernel()
def _work(
    ticket: int, operand: Operand, spans: Indices, order: Indices, x: int, x_stride: int, fan_out: int, out: int,
    out_stride: int,
) -> None:  # fmt: skip
    """Run one thread: take tasks, each some rows of one matrix for all its routes, until none is left."""
    function, _, table, rows, columns, row_bytes = operand
    tasks = (rows + TASK_ROWS - 1) // TASK_ROWS
    lists = np.empty((2, len(order)), np.intp)
    inputs, outputs = np.intp(lists[0].ctypes.data), np.intp(lists[1].ctypes.data)
    while True:
        task = take_ticket(ticket)
        if task >= len(spans) * tasks:
            return
        matrix, begin, end = spans[task // tasks, 0], spans[task // tasks, 1], spans[task // tasks, 2]
        first = task % tasks * TASK_ROWS
        for i in range(end - begin):
            lists[0, i] = x + order[begin + i] // fan_out * x_stride
            lists[1, i] = out + order[begin + i] * out_stride + 4 * first
        weights, count = at(table, np.intp)[matrix] + first * row_bytes, min(TASK_ROWS, rows - first)
        call_multiplier(function, (weights, count, row_bytes, columns, inputs, outputs, end - begin))


@kernel(parallel=True)
def _work_together(
    threads: int, ticket: int, operand: Operand, spans: Indices, order: Indices, x: int, x_stride: int, fan_out: int,
    out: int, out_stride: int,
) -> None:  # fmt: skip
    function, quantized, table, rows, columns, row_bytes = operand
    for _ in numba.prange(threads):
        rebuilt = (function, quantized, table, rows, columns, row_bytes)
        _work(ticket, rebuilt, spans, order, x, x_stride, fan_out, out, out_stride)


@kernel()
def _multiply(
    threads: int, operand: Operand, spans: Indices, order: Indices, x: int, tokens: int, out: int, out_stride: int
) -> None:
    """Route r reads row r // (routes / tokens) of `x`, and writes row r of `out`."""
    quantized, columns = operand[1], operand[4]
    scratch = np.empty(128 + quantized * tokens * PLANES * columns, np.uint8)
    ticket = int((np.intp(scratch.ctypes.data) + 63) // 64 * 64)
    at(ticket, np.int64)[0] = 0
    x_stride = 4 * columns
    if quantized:
        for token in range(tokens):
            quantize_row(x + token * x_stride, columns, ticket + 64 + token * PLANES * columns)
        x, x_stride = ticket + 64, PLANES * columns
    _work_together(threads, ticket, operand, spans, order, x, x_stride, len(order) // tokens, out, out_stride)
    keep_alive(scratch)


@kernel()
def _linear(threads: int, operand: Operand, x: int, tokens: int, out: int, out_stride: int) -> None:
    spans = np.zeros((1, 3), np.intp)
    spans[0, 2] = tokens
    _multiply(threads, operand, spans, np.arange(tokens), x, tokens, out, out_stride)


def linear(x: torch.Tensor, parts: Sequence[Matrices], exact: bool, chunk: int = 0) -> torch.Tensor:
    """`x` times the transpose of the parts, which are stacked along their rows."""
    x, tokens, rows = pad_to_groups(x), x.shape[0], sum(part.rows for part in parts)
    out = x.new_empty(tokens, rows)
    if (chunk or tokens) > DECODE_ROWS:
        inputs = prefill.prepare(x, np.array([[0, 0, tokens]], np.intp), np.arange(tokens), parts, exact)
        for part, columns in zip(parts, out.split([part.rows for part in parts], 1), strict=True):
            prefill.multiply(inputs, [part], exact, columns)
        return out
    target = out.data_ptr()
    for part in parts:
        with workers.turn:
            _linear(workers.count(), operand_of(part, exact), x.data_ptr(), tokens, target, 4 * rows)
        target += 4 * part.rows
    return out


@kernel()
def sort_routes(ids: int, routes: int, experts: int, table: int) -> tuple[Indices, Indices]:
    """Return the busy experts as rows of (expert, begin, end), and the routes in the order that those count in.

    An expert with no address is left out of the rows, and so is an id of -1.
    """
    chosen = at(ids, np.int32)
    places = np.zeros(experts + 1, np.intp)  # the last is for -1
    for route in range(routes):
        places[chosen[route]] += 1
    spans = np.empty((min(experts, routes), 3), np.intp)
    busy = end = 0
    for expert in range(experts):
        if places[expert] > 0:
            begin, end = end, end + places[expert]
            spans[busy, 0], spans[busy, 1], spans[busy, 2] = expert, begin, end
            places[expert] = begin
            busy += at(table, np.intp)[expert] != 0
    order, places[experts] = np.empty(routes, np.intp), end
    for route in range(routes):
        order[places[chosen[route]]] = route
        places[chosen[route]] += 1
    return spans[:busy], order


@kernel()
def _scale_and_bias_routes(constants: Constants, spans: Indices, order: Indices, out: int, out_stride: int) -> None:
    for span in range(len(spans)):
        for route in order[spans[span, 1] : spans[span, 2]]:
            scale_and_bias(constants, spans[span, 0], 0, constants[2], out + route * out_stride)


@kernel()
def _expert_matmuls(
    threads: int, gate: Operand, up: Operand, down: Operand, constants: tuple[Constants, Constants, Constants],
    experts: int, x: int, ids: int, tokens: int, top_k: int, results: int,
) -> None:  # fmt: skip
    routes, inner, width = tokens * top_k, down[4], down[3]
    spans, order = sort_routes(ids, routes, experts, gate[2])
    hidden = np.zeros((2, routes * inner), np.float32)
    gates, ups = np.intp(hidden[0].ctypes.data), np.intp(hidden[1].ctypes.data)
    _multiply(threads, gate, spans, order, x, tokens, gates, 4 * inner)
    _scale_and_bias_routes(constants[0], spans, order, gates, 4 * inner)
    _multiply(threads, up, spans, order, x, tokens, ups, 4 * inner)
    _scale_and_bias_routes(constants[1], spans, order, ups, 4 * inner)
    for route in range(routes):  # one by one, so that a value has the same place in its vector in any step
        activate(constants[0], gates + 4 * route * inner, ups + 4 * route * inner, inner)
    _multiply(threads, down, spans, order, ups, routes, results, 4 * width)
    _scale_and_bias_routes(constants[2], spans, order, results, 4 * width)
    keep_alive(hidden)


def _prefill_experts(
    x: torch.Tensor, matrices: ExpertPass, ids: torch.Tensor, exact: bool, chunk: int, out: torch.Tensor
) -> None:
    gate, up, down = matrices
    # Some placements see a padded chunk's extra routes and others do not, so there the mean load decides for all.
    load = chunk * ids.shape[1] / len(gate.table) if chunk <= LONGEST_GRAPH else None
    spans, order = sort_routes(ids.data_ptr(), ids.numel(), len(gate.table), gate.table.data_ptr())
    if len(spans):
        hidden = x.new_empty(ids.numel(), padded_columns(down.columns))
        hidden[:, down.columns :] = 0
        prefill.multiply(prefill.prepare(x, spans, order, [gate, up], exact, load), [gate, up], exact, hidden)
        prefill.multiply(prefill.prepare(hidden, spans, order, [down], exact, load), [down], exact, out)


def expert_ffn(
    x: torch.Tensor,
    gate: Matrices,
    up: Matrices,
    down: Matrices,
    ids: torch.Tensor,
    routing_weights: torch.Tensor,
    exact: bool,
    rules: PathRules,
) -> torch.Tensor:
    return combine(expert_rows(x, [(gate, up, down)], ids, exact, rules, len(x)), ids, routing_weights, len(gate.table))


def cast_for_peers(x: torch.Tensor, exact: bool) -> CastRows:
    """These kernels round float32 for themselves, so the rows stay as they are."""
    return CastRows(x, x.new_ones(len(x)))


def reorder_for(x: CastRows, gate: Matrices, up: Matrices, routes: int, rules: PathRules) -> CastRows:
    return x


def expert_rows(
    x: torch.Tensor | CastRows,
    passes: Iterable[ExpertPass],
    ids: torch.Tensor,
    exact: bool,
    rules: PathRules,
    chunk: int,
    arriving: Arriving | None = None,
) -> Results:
    """Where `chunk` is too long to be padded, each expert's own number of routes chooses its kernel."""
    if arriving:
        arriving.before_down()  # they come last
    x = x.values if isinstance(x, CastRows) else x
    (tokens, width), top_k = x.shape, ids.shape[1]
    # The CPU or a peer may compute some of a decode step's experts, whose rows must be zeros.
    results = (x.new_zeros if chunk <= DECODE_ROWS else x.new_empty)(tokens * top_k, width)
    x, ids = pad_to_groups(x), ids.int()
    for gate, up, down in passes:
        phases.begin("experts")
        if chunk > DECODE_ROWS:
            _prefill_experts(x, (gate, up, down), ids, exact, chunk, results)
            continue
        with workers.turn:
            _expert_matmuls(
                workers.count(), operand_of(gate, exact), operand_of(up, exact), operand_of(down, exact),
                (constants_of(gate), constants_of(up), constants_of(down)), gate.table.shape[0], x.data_ptr(),
                ids.data_ptr(), tokens, top_k, results.data_ptr(),
            )  # fmt: skip
    return Results(results)


def experts_wait_for_host(
    gate: Matrices, up: Matrices, down: Matrices, routes: int, exact: bool, rules: PathRules
) -> bool:
    return True  # they run there
