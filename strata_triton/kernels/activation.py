"""The activations that join an FFN's gate and up: their descriptions, and their reference."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch.nn import functional

CLAMPED_SLOPE = 1.702  # of the sigmoid


class Form(enum.IntEnum):
    """A formula for a gate g and an up u."""

    SILU = 0  # g sigmoid(g) u
    GELU = 1  # gelu(g) u, in the tanh form
    CLAMPED = 2  # g sigmoid(1.702 g) (u + 1), once g is clamped above, and u on both sides
    CAPPED = 3  # cap(g) sigmoid(g) cap(u), where cap(v) = c tanh(v / c)


class Activation(NamedTuple):
    """A formula with its limits. Each gives 0 for a gate of 0, so padding stays zeros."""

    form: int
    gate_cap: float = 0.0
    up_cap: float = 0.0

    def __str__(self) -> str:
        return ("SwiGLU", "GeGLU", "clamped SwiGLU", "capped SwiGLU")[self.form]

    def reference(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.form == Form.SILU:
            return functional.silu(gate) * up
        if self.form == Form.GELU:
            return functional.gelu(gate, approximate="tanh") * up
        if self.form == Form.CLAMPED:
            gate, up = gate.clamp(max=self.gate_cap), up.clamp(-self.up_cap, self.up_cap)
            return gate * (CLAMPED_SLOPE * gate).sigmoid() * (up + 1)
        return self.gate_cap * (gate / self.gate_cap).tanh() * gate.sigmoid() * self.up_cap * (up / self.up_cap).tanh()


SILU, GELU = Activation(Form.SILU.value), Activation(Form.GELU.value)
CLAMPED = Activation(Form.CLAMPED.value, 7.0, 7.0)  # gpt-oss's


def capped(gate_cap: float, up_cap: float) -> Activation:
    """Return Inkling's activation, which limits gate and up softly."""
    return Activation(Form.CAPPED.value, float(gate_cap), float(up_cap))


class Glu(NamedTuple):
    """The step between a dense FFN's matmuls, with the scales of its three matrices. A shared expert has one too."""

    activation: Activation = SILU
    gate_scale: float = 1.0
    up_scale: float = 1.0
    down_scale: float = 1.0
    weight_scale: float | None = None  # of the logit of a shared expert's weight, if the column after up's is one

    def reference(self, projected: torch.Tensor, inner: int) -> torch.Tensor:
        """Return down's input. `projected` starts with the columns of gate and of up."""
        gate, up = projected[:, :inner], projected[:, inner : 2 * inner]
        hidden = self.activation.reference(gate * self.gate_scale, up * self.up_scale) * self.down_scale
        if self.weight_scale is None:
            return hidden
        return hidden * (projected[:, 2 * inner, None] * self.weight_scale).sigmoid()


GATED_SHARED_EXPERT = Glu(weight_scale=1.0)  # Qwen's
