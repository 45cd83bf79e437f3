"""The causal convolution, the gated delta rule, and a draft head's input."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

from ..hybrids import Convolution, DeltaRule, DraftUpdates, Joining


def with_earlier(x: torch.Tensor, ring: torch.Tensor, start: int, reach: int) -> torch.Tensor:
    """`x` after the `reach` rows that came before it. Its own last rows go into the ring."""
    positions, slots = torch.arange(start - reach, start), len(ring)
    rows = torch.cat([ring[positions % slots].masked_fill((positions < 0)[:, None], 0), x])
    ring[torch.arange(start, start + len(x))[-slots:] % slots] = x[-slots:]
    return rows


def convolve(x: torch.Tensor, convolution: Convolution, start: torch.Tensor) -> torch.Tensor:
    """silu of the convolution of `x` [tokens, channels], whose first row is at position `start`."""
    taps, step = convolution.taps, convolution.dilation
    rows = with_earlier(x, convolution.ring, int(start), (len(taps) - 1) * step)
    total = torch.zeros_like(x, memory_format=torch.contiguous_format)
    for index, tap in enumerate(taps):
        total.addcmul_(rows[index * step : index * step + len(x)], tap)
    return functional.silu(total, inplace=True)


class Updates(NamedTuple):
    queries: torch.Tensor  # [tokens, key heads, size]
    keys: torch.Tensor
    values: torch.Tensor  # [tokens, value heads, size]
    fades: torch.Tensor  # [tokens, value heads]
    strengths: torch.Tensor


def updates_of(projected: torch.Tensor, rule: DeltaRule, start: torch.Tensor) -> Updates:
    """What each token brings to the state, which is cleared first at position 0."""
    (heads, size, _), channels = rule.state.shape, rule.convolution.taps.shape[1]
    if int(start) == 0:
        rule.state.zero_()
    mixed = convolve(projected[:, :channels], rule.convolution, start).unflatten(1, (-1, size))
    pairs, values = mixed.split([2 * rule.key_heads, heads], 1)
    queries, keys = (pairs * torch.rsqrt(pairs.square().sum(2, keepdim=True) + rule.epsilon)).chunk(2, 1)
    b, a = projected[:, -2 * heads :].chunk(2, 1)
    fades = torch.exp(rule.rates[0] * functional.softplus(a + rule.rates[1]))
    return Updates(queries * size**-0.5, keys, values, fades, b.sigmoid())


def gated_norm(read: torch.Tensor, projected: torch.Tensor, rule: DeltaRule) -> torch.Tensor:
    heads, size, _ = rule.state.shape
    z = projected[:, -heads * (size + 2) : -2 * heads]
    normed = functional.rms_norm(read, [size], rule.norm, rule.epsilon).flatten(1)
    return normed * (functional.silu(z) if rule.silu_gate else z.sigmoid())


def delta_rule(
    projected: torch.Tensor, rule: DeltaRule, start: torch.Tensor, exact: bool, drafts: int = 0
) -> torch.Tensor:
    """[tokens, value heads * size], token by token."""
    updates, shared, read = updates_of(projected, rule, start), torch.arange(len(rule.state)) % rule.key_heads, []
    state = rule.state
    for draft, (query, key, value, fade, strength) in enumerate(zip(*updates, strict=True), drafts - len(projected)):
        state = state * fade[:, None, None]
        correction = strength[:, None] * (value - torch.einsum("hkv,hk->hv", state, key[shared]))
        state += key[shared, :, None] * correction[:, None]
        read.append(torch.einsum("hkv,hk->hv", state, query[shared]))
        if draft == -1:
            rule.state.copy_(state)
        elif draft >= 0:
            rule.updates[draft, :, :-3] = torch.cat([key[shared], correction, fade[:, None]], 1)
    return gated_norm(torch.stack(read), projected, rule)


def accept_drafts(drafted: DraftUpdates, count: int) -> None:
    _, _, heads, columns = drafted.updates.shape
    size = columns // 2 - 2
    for offset, updates in zip(drafted.offsets.tolist(), drafted.updates, strict=True):
        state = drafted.states[offset : offset + heads * size * size].view(heads, size, size)
        for update in updates[:count]:
            key, correction, fade, _ = update.split([size, size, 1, 3], 1)
            state.mul_(fade[:, :, None]).add_(key[:, :, None] * correction[:, None])


def join_states(
    embedded: torch.Tensor, states: torch.Tensor | None, joining: Joining, start: torch.Tensor
) -> torch.Tensor:
    """[tokens * streams, 2 * width]. The `states` of these tokens go into the ring; a single one's may be unknown."""
    latest = joining.ring.new_zeros(1, joining.ring.shape[1]) if states is None else states
    earlier = with_earlier(latest, joining.ring.clone() if states is None else joining.ring, int(start), 1)[:-1]
    rows = torch.cat([embedded, earlier], 1).unflatten(1, joining.norms.shape)
    normed = functional.rms_norm(rows, rows.shape[2:], eps=joining.epsilon) * joining.norms
    return torch.cat([normed[:, :1].expand_as(normed[:, 1:]), normed[:, 1:]], 2).flatten(0, 1)
