"""Checks of the kernels that carry state from one token to the next."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..gpu import convolution, delta, joining
from ..hybrids import Convolution, DeltaRule, DraftUpdates, Joining, ring_slots, update_shape
from ..reference import recurrent
from ..sequences import Region, Sequences
from ..tiles import delta_tiles
from ..tuning.problems import TOLERANCE
from .check import FLOAT32_TOLERANCE, Case, Check, normal, paired
from .memory import SampleSequences

_STEP = [(2, 3), (0, 1), (21, 2)]  # each sequence's position and rows
_STEP_ROWS, _DRAFT_ROWS = 6, [1, 2, 5]


def _convolution(rng: np.random.Generator, taps: int, channels: int, dilation: int = 1) -> Convolution:
    ring = Region(64, (ring_slots((taps - 1) * dilation), channels))
    return Convolution(normal(rng, taps, channels) / taps**0.5, ring, dilation)


@dataclass(frozen=True)
class Convolve(Check):
    channels: int
    taps: int
    dilation: int

    @classmethod
    def of(cls, x: torch.Tensor, layer: Convolution, sequences: object) -> Check:
        return cls(x.shape[1], len(layer.taps), layer.dilation)

    def __str__(self) -> str:
        return "convolution"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        layer = _convolution(rng, self.taps, self.channels, self.dilation)
        sequences = SampleSequences.of(_STEP, layer.ring.end).with_states(rng)
        arguments = normal(rng, _STEP_ROWS, self.channels), layer, sequences
        return paired(
            convolution.convolve, recurrent.convolve, device, arguments,
            lambda out, given: [out, given[2].states(layer.ring)],
        )  # fmt: skip


@dataclass(frozen=True)
class Delta(Check):
    key_heads: int
    heads: int
    size: int
    taps: int
    silu_gate: bool
    is_decode: bool
    exact: bool
    grouped: bool = False

    @classmethod
    def of(cls, projected: torch.Tensor, rule: DeltaRule, sequences: Sequences, exact: bool) -> Check:
        (heads, size, _), is_decode = rule.state.shape, sequences.is_decode(len(projected))
        sizes = rule.key_heads, heads, size, len(rule.convolution.taps)
        return cls(*sizes, rule.silu_gate, is_decode, exact or is_decode, rule.grouped)

    def __str__(self) -> str:
        return f"delta rule in a {'decode step' if self.is_decode else 'prompt'}"

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.exact else TOLERANCE

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        heads, size, channels = self.heads, self.size, (2 * self.key_heads + self.heads) * self.size
        tokens = _STEP_ROWS if self.is_decode else delta_tiles(device, self.exact)[0].keys + 11
        rates = torch.stack([-torch.logspace(-3, 0, heads), normal(rng, heads)])
        mixing = _convolution(rng, self.taps, channels)
        state = Region(mixing.ring.end, (heads, size, size))
        sequences = SampleSequences.of(_STEP if self.is_decode else [(2, tokens)], state.end).with_states(rng)
        rule = DeltaRule(
            mixing,
            rates,
            normal(rng, size),
            1e-4,
            self.silu_gate,
            state,
            normal(rng, _STEP_ROWS, *update_shape(heads, size)),
            self.grouped,
        )
        arguments = normal(rng, tokens, channels + heads * (size + 2)), rule, sequences, self.exact
        logged = [row - 1 for row in _DRAFT_ROWS]
        return paired(
            delta.delta_rule, recurrent.delta_rule, device, arguments,
            lambda out, given: [out, given[2].states(state), given[2].states(mixing.ring), given[1].updates[logged]],
        )  # fmt: skip


@dataclass(frozen=True)
class AcceptDrafts(Check):
    heads: int
    size: int

    @classmethod
    def of(cls, state: object, drafted: DraftUpdates, *rows: int) -> Check:
        return cls(drafted.updates.shape[2], drafted.updates.shape[3] // 2 - 2)

    def __str__(self) -> str:
        return "acceptance of drafts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        stride = 16 * (self.heads * self.size**2 // 16 + 2)
        updates = normal(rng, 2, _STEP_ROWS, *update_shape(self.heads, self.size))
        arguments = normal(rng, 2 * stride), DraftUpdates(torch.tensor([16, stride]), updates), 2, 3
        return paired(delta.accept_drafts, recurrent.accept_drafts, device, arguments, lambda _, given: [given[0]])


@dataclass(frozen=True)
class JoinStates(Check):
    count: int
    width: int

    @classmethod
    def of(cls, embedded: torch.Tensor, states: object, layer: Joining, sequences: object) -> Check:
        return cls(len(layer.norms) - 1, embedded.shape[1])

    def __str__(self) -> str:
        return "input of the draft head"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        wide = self.count * self.width
        layer = Joining(normal(rng, 1 + self.count, self.width), 0.01, ring := Region(64, (ring_slots(1), wide)))
        sequences = SampleSequences.of(_STEP, ring.end).with_states(rng)
        arguments = normal(rng, _STEP_ROWS, self.width), normal(rng, _STEP_ROWS, wide), layer, sequences
        return paired(
            joining.join_states,
            recurrent.join_states,
            device,
            arguments,
            lambda out, given: [out, given[3].states(ring)],
        )
