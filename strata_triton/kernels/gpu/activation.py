"""The activations of gate and up, for kernels to build in. `Activation.reference` is their reference."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ..activation import CLAMPED_SLOPE, Form

_SILU, _GELU, _CLAMPED = (tl.constexpr(form.value) for form in (Form.SILU, Form.GELU, Form.CLAMPED))
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))  # since (1 + tanh(z)) / 2 is sigmoid(2 z)
_CLAMPED_SLOPE = tl.constexpr(CLAMPED_SLOPE)


@triton.jit
def _capped(values: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Return CAP * tanh(values / CAP). Near 0 it takes a series, since the difference would cancel."""
    square = values * values * (1.0 / (CAP * CAP))
    near = values + values * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 1 / 64, near, tl.sigmoid(values * (2.0 / CAP)) * (2.0 * CAP) - CAP)


@triton.jit
def activated(
    gate: tl.tensor, up: tl.tensor, FORM: tl.constexpr, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr
) -> tl.tensor:
    """The three constants are an `Activation`."""
    if FORM == _SILU:
        result = gate * tl.sigmoid(gate) * up
    elif FORM == _GELU:
        result = gate * tl.sigmoid(gate * (gate * gate * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)) * up
    elif FORM == _CLAMPED:  # `tl.minimum` would lose NaN
        gate = tl.where(gate > GATE_CAP, GATE_CAP, gate)
        up = tl.where(up > UP_CAP, UP_CAP, tl.where(up < -UP_CAP, -UP_CAP, up))
        result = gate * tl.sigmoid(gate * _CLAMPED_SLOPE) * (up + 1.0)
    else:
        result = _capped(gate, GATE_CAP) * tl.sigmoid(gate) * _capped(up, UP_CAP)
    return result
