"""The router's choice of experts, for `routing.py` to build in. The reference is in `kernels/router.py`."""

from __future__ import annotations

import triton
import triton.language as tl

from ..router import LEAST_MASS
from .ordering import key_of, value_of

_TAKEN = tl.constexpr(-0x7FFFFFFF)  # a key below that of any float
_LEAST_MASS = tl.constexpr(LEAST_MASS)


@triton.jit
def _load_logits(
    logits: tl.tensor, expert: tl.tensor, is_expert: tl.tensor, scale: tl.tensor, bias: tl.tensor
) -> tl.tensor:
    values = tl.load(logits + expert, is_expert, other=0.0) * scale
    if bias is not None:
        values += tl.load(bias + expert, is_expert, other=0.0)
    return values


@triton.jit
def _in_best_groups(scores: tl.tensor, USED: tl.constexpr, MEMBERS: tl.constexpr) -> tl.tensor:
    """Return whether each score is in one of the groups whose two best sum highest. Padding is minus infinity."""
    TOKENS: tl.constexpr = scores.shape[0]
    GROUPS: tl.constexpr = scores.shape[1] // MEMBERS
    grouped, member = tl.reshape(scores, (TOKENS, GROUPS, MEMBERS)), tl.arange(0, MEMBERS)[None, None, :]
    best = tl.max(grouped, 2)
    winner = tl.min(tl.where(grouped == best[:, :, None], member, MEMBERS), 2)
    totals = best + tl.max(tl.where(member == winner[:, :, None], -float("inf"), grouped), 2)
    own, other, group = totals[:, :, None], totals[:, None, :], tl.arange(0, GROUPS)
    is_ahead = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    ranks = tl.sum(is_ahead.to(tl.int32), 2)
    return tl.reshape(tl.broadcast_to(ranks[:, :, None], (TOKENS, GROUPS, MEMBERS)), (TOKENS, GROUPS * MEMBERS)) < USED


@triton.jit
def choose(
    logits: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    tokens: tl.tensor,
    logit_scale: tl.tensor,
    logit_bias: tl.tensor,
    choice_bias: tl.tensor,
    RANKS_LOGITS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMED: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The BLOCK lanes hold the experts in order, with each group padded to MEMBERS."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert, slot = tl.arange(0, BLOCK)[None, :], tl.arange(0, SLOTS)[None, :]
    if MEMBERS * GROUPS != EXPERTS and GROUPS > 1:
        member = expert % MEMBERS
        expert = tl.where(member < EXPERTS // GROUPS, expert // MEMBERS * (EXPERTS // GROUPS) + member, EXPERTS)
    is_expert = expert < EXPERTS
    logits += tl.minimum(token, tokens - 1) * STRIDE
    scores = _load_logits(logits, expert, is_expert, logit_scale, logit_bias)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    elif not RANKS_LOGITS:
        scores = tl.where(is_expert, scores, -float("inf"))
        peak = tl.max(scores, 1)[:, None]
        scores = tl.exp(scores - peak)
        mass = tl.sum(scores, 1)[:, None]
        scores /= mass
    if choice_bias is not None:
        scores += tl.load(choice_bias + expert, is_expert, other=0.0)
    # NaN ranks first, so it reaches the routing weights and the ids stay valid.
    scores = tl.where(scores == scores, scores, float("inf"))
    keys = tl.where(is_expert, key_of(scores), _TAKEN)
    if GROUPS > 1:
        keys = tl.where(_in_best_groups(tl.where(is_expert, scores, -float("inf")), GROUPS_USED, MEMBERS), keys, _TAKEN)

    chosen = tl.zeros((TOKENS, SLOTS), tl.int32)
    best = tl.zeros((TOKENS, SLOTS), tl.int32)
    for rank in tl.static_range(TOP_K):
        key = tl.max(keys, 1)[:, None]
        winner = tl.min(tl.where(keys == key, expert, BLOCK), 1)[:, None]
        keys = tl.where(expert == winner, _TAKEN, keys)
        chosen = tl.where(slot == rank, winner, chosen)
        best = tl.where(slot == rank, key, best)

    if RANKS_LOGITS:
        kept = tl.where(slot < TOP_K, value_of(best), -float("inf"))
        odds = tl.exp(kept - tl.max(kept, 1)[:, None])
        weights = odds / tl.sum(odds, 1)[:, None]
    else:  # loading the winners again is cheaper than one more reduction for each
        kept = _load_logits(logits, chosen, slot < TOP_K, logit_scale, logit_bias)
        if SIGMOID:
            weights = tl.sigmoid(kept)
        else:
            weights = tl.exp(kept - peak) / mass
        if NORMED:
            weights /= tl.sum(tl.where(slot < TOP_K, weights, 0.0), 1)[:, None] + _LEAST_MASS
    live = (token < tokens) & (slot < TOP_K)
    tl.store(ids + token * TOP_K + slot, chosen, live)
    tl.store(routing_weights + token * TOP_K + slot, weights * SCALE, live)
