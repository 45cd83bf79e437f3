"""The hybrids' operations: the delta rule's recurrence in numba, and plain torch around the CPU's products."""

from __future__ import annotations

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from ..hybrids import Connection, DeltaRule, Streams
from ..matrices import Matrices
from ..plain import recurrent
from ..plain import streams as plain_streams
from ..plain.shared_expert import shared_hidden
from . import workers
from .compiling import kernel
from .products import linear

Floats = NDArray[np.float32]


@kernel(parallel=True)
def _recur(
    states: Floats, queries: Floats, keys: Floats, values: Floats, fades: Floats, strengths: Floats, out: Floats
) -> None:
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
            for k in range(size):
                key, query = keys[token, shared, k] * strengths[token, head], queries[token, shared, k]
                for v in range(size):
                    moved = state[k, v] * fade + key * correction[v]
                    state[k, v] = moved
                    read[v] += moved * query
            for v in range(size):
                out[token, head, v] = read[v]


def delta_rule(projected: torch.Tensor, rule: DeltaRule, start: torch.Tensor, exact: bool) -> torch.Tensor:
    """Token by token for prompts too: without a matrix unit, chunks would only add arithmetic."""
    updates = recurrent.updates_of(projected, rule, start)
    read = projected.new_empty(updates.values.shape)
    with workers.turn:
        workers.count()  # sets this thread's count, if nothing has yet
        _recur(rule.state.numpy(), *(part.contiguous().numpy() for part in updates), read.numpy())
    return recurrent.gated_norm(read, projected, rule)


def read_streams(
    streams: Streams, branch: torch.Tensor, connection: Connection, exact: bool
) -> tuple[Streams, torch.Tensor]:
    return plain_streams.read_streams(
        streams, branch, connection.norm, connection.epsilon,
        lambda x: linear(x, connection.down, exact), lambda x: linear(x, [connection.up], exact), connection.up.columns,
    )  # fmt: skip


def add_shared_expert(routed: torch.Tensor, projected: torch.Tensor, down: Matrices, exact: bool) -> torch.Tensor:
    return linear(shared_hidden(projected, down.columns), [down], exact).add_(routed)
