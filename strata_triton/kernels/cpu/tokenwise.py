"""The small steps that treat each token by itself."""

from __future__ import annotations

from collections.abc import Callable

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from ..matrices import DECODE_ROWS, STEP_ROWS
from ..router import LEAST_MASS, PLAIN_ROUTER, Router
from ..scaled import Branch, Results, WeightedRows
from ..sequences import Run, Sequences
from . import workers
from .compiling import at, exp, kernel


def each_token(function: Callable[[slice], torch.Tensor], tokens: int, chunk: int = 0) -> torch.Tensor:
    """A decode step's tokens go one by one: how torch rounds an element depends on its place in a tensor."""
    if tokens == 1 or (chunk or tokens) > DECODE_ROWS:
        return function(slice(0, tokens))
    return torch.cat([function(slice(token, token + 1)) for token in range(tokens)])


def each_run(function: Callable[[Run], torch.Tensor], sequences: Sequences, tokens: int) -> torch.Tensor:
    """As `each_token`, for a function that needs to know the tokens' sequence."""
    runs = sequences.runs(tokens)
    if tokens == 1 or not sequences.is_decode(tokens):
        return function(runs[0])
    return torch.cat([function(token) for run in runs for token in run.tokens()])


@kernel()
def normalize(values: NDArray[np.float32], weight: int, epsilon: float, out: NDArray[np.float32]) -> None:
    squares = np.float32(0)
    for i in range(len(values)):
        squares += values[i] * values[i]
    inverse = np.float32(1 / np.sqrt(squares / len(values) + epsilon))
    for i in range(len(values)):
        out[i] = values[i] * inverse * at(weight, np.float32)[i]


@kernel()
def _combine(results: int, routing_weights: int, tokens: int, top_k: int, width: int, out: int) -> None:
    rows = numba.carray(at(results, np.float32), (tokens * top_k, width))
    totals = numba.carray(at(out, np.float32), (tokens, width))
    totals[:] = 0
    for route in range(tokens * top_k):
        weight, total, result = at(routing_weights, np.float32)[route], totals[route // top_k], rows[route]
        for column in range(width):
            total[column] += weight * result[column]


@kernel(parallel=True)
def _combine_together(results: int, routing_weights: int, tokens: int, top_k: int, width: int, out: int) -> None:
    for task in numba.prange(tokens):
        token = np.intp(task)
        routes = 4 * token * top_k
        _combine(results + routes * width, routing_weights + routes, 1, top_k, width, out + 4 * token * width)


def combine(results: Results, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int) -> torch.Tensor:
    out = results.values.new_empty(len(ids), results.values.shape[1])
    arguments = results.values.data_ptr(), routing_weights.data_ptr(), *ids.shape, out.shape[1], out.data_ptr()
    if len(ids) <= STEP_ROWS:
        _combine(*arguments)
    else:
        with workers.turn:
            workers.count()  # sets this thread's count, if nothing has yet
            _combine_together(*arguments)
    return out


def summed(branch: Branch) -> torch.Tensor:
    return combine(*branch) if isinstance(branch, WeightedRows) else branch


@kernel()
def _add_norm(
    residual: int, branch: int, scale: float, weight: int, epsilon: float, tokens: int, width: int, out: int
) -> None:
    totals = numba.carray(at(residual, np.float32), (tokens, width))
    normed = numba.carray(at(out, np.float32), (tokens, width))
    for token in range(tokens):
        total, added = totals[token], at(branch + 4 * token * width, np.float32)
        for i in range(width):
            total[i] += np.float32(scale) * added[i]
        normalize(total, weight, epsilon, normed[token])


def add_norm(
    residual: torch.Tensor, branch: Branch, scale: float, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Add scale * branch to `residual` in place, and return its RMS norm."""
    out, added = torch.empty_like(residual), summed(branch)
    _add_norm(residual.data_ptr(), added.data_ptr(), scale, weight.data_ptr(), epsilon, *out.shape, out.data_ptr())
    return out


@kernel()
def _rank(scores: NDArray[np.float32], ids: NDArray[np.int32], best: NDArray[np.float32]) -> None:
    """Fill `ids` and `best` with the highest scores, by insertion. Of equals, the first ranks higher."""
    top_k = len(ids)
    for index in range(len(scores)):
        # NaN ranks first, so it reaches the routing weights and the ids stay valid.
        value = np.float32(np.inf) if np.isnan(scores[index]) else scores[index]
        slot = min(index, top_k)
        while slot > 0 and value > best[slot - 1]:
            if slot < top_k:
                ids[slot], best[slot] = ids[slot - 1], best[slot - 1]
            slot -= 1
        if slot < top_k:
            ids[slot], best[slot] = index, value


@kernel()
def _softmax(values: NDArray[np.float32], peak: np.float32) -> None:
    mass = np.float32(0)
    for i in range(len(values)):
        values[i] = exp(values[i] - peak)
        mass += values[i]
    for i in range(len(values)):
        values[i] /= mass


@kernel()
def _drop_groups(scores: NDArray[np.float32], groups: int, used: int) -> None:
    """Set the scores of all but the best groups to minus infinity."""
    size, totals = len(scores) // groups, np.empty(groups, np.float32)
    ids, best = np.empty(groups, np.int32), np.empty(groups, np.float32)
    for group in range(groups):
        _rank(scores[group * size : (group + 1) * size], ids[:2], best[:2])
        totals[group] = best[0] + best[1]
    _rank(totals, ids, best)
    for group in ids[used:]:
        for i in range(size):
            scores[group * size + i] = -np.inf


@kernel()
def _choose(
    logits: int, tokens: int, experts: int, top_k: int, ids_out: int, weights_out: int, logit_scale: float,
    logit_bias: int, choice_bias: int, ranks_logits: bool, sigmoid: bool, normed: bool, scale: float, groups: int,
    groups_used: int,
) -> None:  # fmt: skip
    values, scores = np.empty(experts, np.float32), np.empty(experts, np.float32)
    for token in range(tokens):
        ids = numba.carray(at(ids_out + 4 * token * top_k, np.int32), top_k)
        best = numba.carray(at(weights_out + 4 * token * top_k, np.float32), top_k)
        for expert in range(experts):
            values[expert] = at(logits + 4 * token * experts, np.float32)[expert] * np.float32(logit_scale)
        for expert in range(experts if logit_bias else 0):
            values[expert] += at(logit_bias, np.float32)[expert]
        factor = np.float32(scale)
        if ranks_logits:
            _rank(values, ids, best)
            _softmax(best, best[0])
        else:
            if sigmoid:
                for expert in range(experts):
                    values[expert] = np.float32(1) / (np.float32(1) + exp(-values[expert]))
            else:
                _softmax(values, values.max())
            for expert in range(experts):
                scores[expert] = values[expert] + (
                    at(choice_bias, np.float32)[expert] if choice_bias else np.float32(0)
                )
            if groups > 1:
                _drop_groups(scores, groups, groups_used)
            _rank(scores, ids, best)
            for slot in range(top_k):
                best[slot] = values[ids[slot]]
            if normed:
                factor /= best.sum() + np.float32(LEAST_MASS)
        for slot in range(top_k):
            best[slot] *= factor


def choose_experts(
    logits: torch.Tensor, top_k: int, router: Router = PLAIN_ROUTER
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's `top_k` best experts, best first, and their routing weights."""
    logits, (tokens, experts), routing = logits.contiguous(), logits.shape, router.routing
    ids, routing_weights = logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    biases = (0 if bias is None else bias.data_ptr() for bias in (router.logit_bias, router.choice_bias))
    _choose(
        logits.data_ptr(), tokens, experts, top_k, ids.data_ptr(), routing_weights.data_ptr(), router.logit_scale,
        *biases, router.ranks_logits, routing.sigmoid, routing.normed, routing.scale, routing.groups,
        routing.groups_used,
    )  # fmt: skip
    return ids, routing_weights
