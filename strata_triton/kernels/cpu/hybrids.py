"""The hybrids' operations: the delta rule's recurrence in numba, and plain torch around the CPU's matmuls."""

from __future__ import annotations

from dataclasses import replace

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ..heads import RopeTable
from ..hybrids import Connection, Convolution, DeltaRule, DraftUpdates, HyperState, Indexer, Selection
from ..matrices import Matrices
from ..reference import hyper as hyper_reference
from ..reference import indexer as indexer_reference
from ..reference import recurrent
from ..reference.shared_expert import shared_hidden
from . import workers
from .compiling import kernel, multiply_add
from .matmul import linear
from .tokenwise import each_token, token_ranges

Floats = NDArray[np.float32]


@kernel(parallel=True)
def _recur(
    states: Floats, queries: Floats, keys: Floats, values: Floats, fades: Floats, strengths: Floats, out: Floats,
    updates: Floats,
) -> None:  # fmt: skip
    """Run the recurrence. `updates` [heads, columns] is left with the last token's update."""
    tokens, heads, size = values.shape
    for task in numba.prange(heads):
        head = np.intp(task)
        state, shared = states[head], head % keys.shape[1]
        correction, read = np.empty(size, np.float32), np.empty(size, np.float32)
        for token in range(tokens):
            fade = fades[token, head]
            for v in range(size):
                correction[v], read[v] = values[token, head, v], 0
            for k in range(size):
                key = keys[token, shared, k] * fade
                for v in range(size):
                    correction[v] -= state[k, v] * key
            for v in range(size):
                correction[v] *= strengths[token, head]
            for k in range(size):
                key, query = keys[token, shared, k], queries[token, shared, k]
                for v in range(size):
                    moved = multiply_add(key, correction[v], state[k, v] * fade)
                    state[k, v] = moved
                    read[v] += moved * query
            for v in range(size):
                out[token, head, v] = read[v]
                updates[head, v], updates[head, size + v] = keys[token, shared, v], correction[v]
            updates[head, 2 * size] = fade


def delta_rule(
    projected: torch.Tensor, rule: DeltaRule, start: torch.Tensor, exact: bool, drafts: int = 0
) -> torch.Tensor:
    """Go token by token, in prefill too: without a matrix unit, chunks would only add arithmetic."""
    results = []
    for rows in token_ranges(len(projected)):
        if (draft := rows.start + drafts - len(projected)) == 0:
            rule = replace(rule, state=rule.state.clone())
        updates = recurrent.updates_of(projected[rows], rule, start + rows.start)
        read = projected.new_empty(updates.values.shape)
        with workers.turn:
            workers.count()  # sets this thread's count, if nothing has yet
            parts = (part.contiguous().numpy() for part in (rule.state, *updates, read, rule.updates[max(draft, 0)]))
            _recur(*parts)
        results.append(recurrent.gated_norm(read, projected[rows], rule))
    return torch.cat(results)


@kernel(parallel=True)
def _accept(states: Floats, offsets: NDArray[np.int64], updates: Floats, count: int) -> None:
    layers, _, heads, columns = updates.shape
    size = columns // 2 - 2
    for task in numba.prange(layers * heads):
        layer, head = divmod(np.intp(task), heads)
        for draft in range(count):
            update = updates[layer, draft, head]
            correction, fade = update[size : 2 * size], update[2 * size]
            for k in range(size):
                row = states[offsets[layer] + (head * size + k) * size :]
                for v in range(size):
                    row[v] = multiply_add(update[k], correction[v], row[v] * fade)


def accept_drafts(drafted: DraftUpdates, count: int) -> None:
    with workers.turn:
        workers.count()
        _accept(drafted.states.numpy(), drafted.offsets.numpy(), drafted.updates.numpy(), count)


def convolve(x: torch.Tensor, convolution: Convolution, start: torch.Tensor) -> torch.Tensor:
    return each_token(lambda rows: recurrent.convolve(x[rows], convolution, start + rows.start), len(x))


def index_tokens(projected: torch.Tensor, indexer: Indexer, rope_table: RopeTable, start: torch.Tensor) -> torch.Tensor:
    return each_token(
        lambda rows: indexer_reference.index_tokens(projected[rows], indexer, rope_table, start + rows.start),
        len(projected),
    )


def choose_blocks(queries: torch.Tensor, indexer: Indexer, start: torch.Tensor, skipped: int, end: int) -> Selection:
    def blocks(rows: slice) -> torch.Tensor:
        return indexer_reference.choose_blocks(queries[rows], indexer, start + rows.start, skipped, end).blocks

    return Selection(each_token(blocks, len(queries)), indexer.ratio)


def _part_of(streams: HyperState, rows: slice) -> HyperState:
    return HyperState(streams.values[rows], streams.injections[rows])


def gate_ngrams(
    streams: HyperState, branch: torch.Tensor, projected: torch.Tensor, norms: torch.Tensor, epsilon: float
) -> torch.Tensor:
    return each_token(
        lambda rows: hyper_reference.gate_ngrams(
            _part_of(streams, rows), branch[rows], projected[rows], norms, epsilon
        ),
        len(branch),
    )


def hyper_connection(
    streams: HyperState, branch: torch.Tensor, connection: Connection, exact: bool, chunk: int = 0
) -> tuple[HyperState, torch.Tensor]:
    tokens, norm, rank = len(branch), connection.norm, connection.up.columns
    values = each_token(lambda rows: hyper_reference.written(_part_of(streams, rows), branch[rows]), tokens)
    normed = each_token(lambda rows: hyper_reference.normalize(values[rows], norm, connection.epsilon), tokens)
    low = linear(normed.flatten(1), connection.down, exact)
    gates = linear(
        each_token(lambda rows: functional.silu(low[rows, :rank] / len(norm)), tokens), [connection.up], exact
    )
    mixed = each_token(lambda rows: hyper_reference.mix(gates[rows], normed[rows]), tokens)
    return HyperState(values, low[:, None, rank:]), mixed


def add_shared_expert(
    routed: torch.Tensor, projected: torch.Tensor, down: Matrices, exact: bool, chunk: int = 0
) -> torch.Tensor:
    hidden = each_token(lambda rows: shared_hidden(projected[rows], down.columns), len(routed))
    return linear(hidden, [down], exact).add_(routed)
