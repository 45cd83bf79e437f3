"""The causal convolution and the gated delta rule."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

from ..hybrids import Convolution, DeltaRule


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


def delta_rule(projected: torch.Tensor, rule: DeltaRule, start: torch.Tensor, exact: bool) -> torch.Tensor:
    """[tokens, value heads * size], token by token."""
    state, shared, read = rule.state, torch.arange(len(rule.state)) % rule.key_heads, []
    for query, key, value, fade, strength in zip(*updates_of(projected, rule, start), strict=True):
        state *= fade[:, None, None]
        error = value - torch.einsum("hkv,hk->hv", state, key[shared])
        state += key[shared, :, None] * (strength[:, None] * error)[:, None]
        read.append(torch.einsum("hkv,hk->hv", state, query[shared]))
    return gated_norm(torch.stack(read), projected, rule)
