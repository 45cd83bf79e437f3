"""The causal convolution, the gated delta rule, and a draft head's input."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.nn import functional

from ..hybrids import Convolution, DeltaRule, DraftUpdates, Joining
from ..sequences import Run, Sequences


def with_earlier(x: torch.Tensor, ring: torch.Tensor, start: int, reach: int) -> torch.Tensor:
    """`x` after the `reach` rows that came before it. Its own last rows go into the ring."""
    positions, slots = torch.arange(start - reach, start), len(ring)
    rows = torch.cat([ring[positions % slots].masked_fill((positions < 0)[:, None], 0), x])
    ring[torch.arange(start, start + len(x))[-slots:] % slots] = x[-slots:]
    return rows


def convolve(x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor:
    """silu of the convolution of `x` [tokens, channels]."""
    return torch.cat([convolve_run(x[run.rows], convolution, run) for run in sequences.runs(len(x))])


def convolve_run(x: torch.Tensor, convolution: Convolution, run: Run) -> torch.Tensor:
    taps, step = convolution.taps, convolution.dilation
    rows = with_earlier(x, run.state(convolution.ring), run.start, (len(taps) - 1) * step)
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


def updates_of(projected: torch.Tensor, rule: DeltaRule, run: Run) -> Updates:
    """What each token brings to the state, which is cleared first at position 0."""
    (heads, size, _), channels = rule.state.shape, rule.convolution.taps.shape[1]
    if run.start == 0:
        run.state(rule.state).zero_()
    mixed = convolve_run(projected[:, :channels], rule.convolution, run).unflatten(1, (-1, size))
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


def delta_rule(projected: torch.Tensor, rule: DeltaRule, sequences: Sequences, exact: bool) -> torch.Tensor:
    """[tokens, value heads * size], token by token."""
    shared, read = torch.arange(rule.state.shape[0]) // rule.run % rule.key_heads, []
    for run in sequences.runs(len(projected)):
        updates, state = updates_of(projected[run.rows], rule, run), run.state(rule.state)
        for row, (query, key, value, fade, strength) in enumerate(zip(*updates, strict=True), run.rows.start):
            state = state * fade[:, None, None]
            correction = strength[:, None] * (value - torch.einsum("hkv,hk->hv", state, key[shared]))
            state += key[shared, :, None] * correction[:, None]
            read.append(torch.einsum("hkv,hk->hv", state, query[shared]))
            if sequences.is_step and row > run.rows.start:
                rule.updates[row - 1, :, :-3] = torch.cat([key[shared], correction, fade[:, None]], 1)
            else:
                run.state(rule.state).copy_(state)
    return gated_norm(torch.stack(read), projected, rule)


def accept_drafts(state: torch.Tensor, drafted: DraftUpdates, row: int, count: int) -> None:
    _, _, heads, columns = drafted.updates.shape
    size = columns // 2 - 2
    for offset, updates in zip(drafted.offsets.tolist(), drafted.updates, strict=True):
        of_layer = state[offset : offset + heads * size * size].view(heads, size, size)
        for update in updates[row : row + count]:
            key, correction, fade, _ = update.split([size, size, 1, 3], 1)
            of_layer.mul_(fade[:, :, None]).add_(key[:, :, None] * correction[:, None])


def join_states(
    embedded: torch.Tensor, states: torch.Tensor | None, joining: Joining, sequences: Sequences
) -> torch.Tensor:
    """[tokens * streams, 2 * width]. The `states` of these tokens go into the ring; a single one's may be unknown."""

    def before(run: Run) -> torch.Tensor:
        ring = run.state(joining.ring)
        latest, ring = (ring.new_zeros(1, ring.shape[1]), ring.clone()) if states is None else (states[run.rows], ring)
        return with_earlier(latest, ring, run.start, 1)[:-1]

    earlier = torch.cat([before(run) for run in sequences.runs(len(embedded))])
    rows = torch.cat([embedded, earlier], 1).unflatten(1, joining.norms.shape)
    normed = functional.rms_norm(rows, rows.shape[2:], eps=joining.epsilon) * joining.norms
    return torch.cat([normed[:, :1].expand_as(normed[:, 1:]), normed[:, 1:]], 2).flatten(0, 1)
