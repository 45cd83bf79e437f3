"""The hybrids' operations: the delta rule's recurrence in numba, and plain torch around the CPU's matmuls."""

from __future__ import annotations

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ..activation import GATED_SHARED_EXPERT, Glu
from ..heads import RopeTable
from ..hybrids import Connection, Convolution, DeltaRule, DraftUpdates, HyperState, Indexer, Selection
from ..matrices import Matrices
from ..reference import hyper as hyper_reference
from ..reference import indexer as indexer_reference
from ..reference import recurrent
from ..router import PLAIN_ROUTER, Router
from ..scaled import Branch, CastRows
from ..sequences import Run, Sequences
from . import workers
from .compiling import kernel, multiply_add
from .matmul import linear
from .tokenwise import choose_experts, each_run, each_token, summed

Floats = NDArray[np.float32]


@kernel(parallel=True)
def _recur(
    states: Floats, queries: Floats, keys: Floats, values: Floats, fades: Floats, strengths: Floats, out: Floats,
    updates: Floats, grouped: bool,
) -> None:  # fmt: skip
    """Run the recurrence. `updates` [heads, columns] is left with the last token's update."""
    tokens, heads, size = values.shape
    for task in numba.prange(heads):
        head = np.intp(task)
        state, shared = states[head], head // (heads // keys.shape[1]) if grouped else head % keys.shape[1]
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


def delta_rule(projected: torch.Tensor, rule: DeltaRule, sequences: Sequences, exact: bool) -> torch.Tensor:
    """Go token by token, in prefill too: without a matrix unit, chunks would only add arithmetic."""
    results = []
    for whole in sequences.runs(len(projected)):
        state, log = whole.state(rule.state), torch.empty_like(rule.updates[0])
        for place, run in enumerate(whole.tokens() if sequences.is_decode(len(projected)) else [whole]):
            if sequences.is_step and place:  # this is a draft
                state, log = state.clone() if place == 1 else state, rule.updates[run.rows.start - 1]
            updates = recurrent.updates_of(projected[run.rows], rule, run)
            read = projected.new_empty(updates.values.shape)
            with workers.turn:
                workers.count()  # sets this thread's count, if nothing has yet
                _recur(*(part.contiguous().numpy() for part in (state, *updates, read, log)), rule.grouped)
            results.append(recurrent.gated_norm(read, projected[run.rows], rule))
    return torch.cat(results)


@kernel(parallel=True)
def _accept(states: Floats, offsets: NDArray[np.int64], updates: Floats, first: int, count: int) -> None:
    layers, _, heads, columns = updates.shape
    size = columns // 2 - 2
    for task in numba.prange(layers * heads):
        layer, head = divmod(np.intp(task), heads)
        for draft in range(first, first + count):
            update = updates[layer, draft, head]
            correction, fade = update[size : 2 * size], update[2 * size]
            for k in range(size):
                row = states[offsets[layer] + (head * size + k) * size :]
                for v in range(size):
                    row[v] = multiply_add(update[k], correction[v], row[v] * fade)


def accept_drafts(state: torch.Tensor, drafted: DraftUpdates, row: int, count: int) -> None:
    with workers.turn:
        workers.count()
        _accept(state.numpy(), drafted.offsets.numpy(), drafted.updates.numpy(), row, count)


def convolve(x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor:
    return each_run(lambda run: recurrent.convolve_run(x[run.rows], convolution, run), sequences, len(x))


def index_tokens(
    projected: torch.Tensor, indexer: Indexer, rope_table: RopeTable, sequences: Sequences
) -> torch.Tensor:
    def queries(run: Run) -> torch.Tensor:
        return indexer_reference.index_run(projected[run.rows], indexer, rope_table, run)

    return each_run(queries, sequences, len(projected))


def choose_blocks(queries: torch.Tensor, indexer: Indexer, sequences: Sequences, dense: int, end: int) -> Selection:
    def blocks(run: Run) -> torch.Tensor:
        return indexer_reference.blocks_of(queries[run.rows], indexer, run, dense)

    return Selection(each_run(blocks, sequences, len(queries)), indexer.ratio)


def _part_of(streams: HyperState, rows: slice) -> HyperState:
    return HyperState(streams.values[rows], streams.injections[rows])


def gate_ngrams(
    streams: HyperState,
    branch: torch.Tensor,
    projected: torch.Tensor,
    norms: torch.Tensor,
    epsilon: float,
    chunk: int = 0,
) -> torch.Tensor:
    return each_token(
        lambda rows: hyper_reference.gate_ngrams(
            _part_of(streams, rows), branch[rows], projected[rows], norms, epsilon
        ),
        len(branch),
        chunk,
    )


def hyper_connection(
    streams: HyperState, branch: torch.Tensor, connection: Connection, exact: bool, chunk: int = 0
) -> tuple[HyperState, torch.Tensor]:
    tokens, norm, rank = len(branch), connection.norm, connection.up.columns
    values = each_token(lambda rows: hyper_reference.written(_part_of(streams, rows), branch[rows]), tokens, chunk)
    normed = each_token(lambda rows: hyper_reference.normalize(values[rows], norm, connection.epsilon), tokens, chunk)
    low = linear(normed.flatten(1), connection.down, exact, chunk)
    gates = linear(
        each_token(lambda rows: functional.silu(low[rows, :rank] / len(norm)), tokens, chunk),
        [connection.up],
        exact,
        chunk,
    )
    mixed = each_token(lambda rows: hyper_reference.mix(gates[rows], normed[rows]), tokens, chunk)
    return HyperState(values, low[:, rank:]), mixed


def route_with_shared(
    projected: torch.Tensor,
    experts: int,
    top_k: int,
    inner: int,
    exact: bool,
    chunk: int = 0,
    router: Router = PLAIN_ROUTER,
    glu: Glu = GATED_SHARED_EXPERT,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    hidden = each_token(lambda rows: glu.reference(projected[rows], inner), len(projected), chunk)
    return *choose_experts(projected[:, -experts:], top_k, router), hidden


def add_shared_expert(
    routed: Branch, hidden: torch.Tensor | CastRows, down: Matrices, exact: bool, chunk: int = 0
) -> torch.Tensor:
    assert isinstance(hidden, torch.Tensor)
    return linear(hidden, [down], exact, chunk).add_(summed(routed))
