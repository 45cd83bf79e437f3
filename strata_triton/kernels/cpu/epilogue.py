"""The experts' epilogue on the CPU, which the row loop, prefill and the pool share."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..activation import CLAMPED_SLOPE, Activation, Form
from ..matrices import Matrices
from .compiling import at, exp, float_from_bits, kernel

# The addresses of the scales and the biases, or 0; the rows; the activation's form, and the bits of its two caps.
Constants = tuple[int, int, int, int, int, int]

_SILU, _GELU, _CLAMPED = Form.SILU.value, Form.GELU.value, Form.CLAMPED.value
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # since (1 + tanh(z)) / 2 is sigmoid(2 z)


@functools.cache
def _as_integers(activation: Activation) -> tuple[int, int, int]:
    gate_cap, up_cap = np.array(activation[1:], np.float32).view(np.int32).tolist()
    return activation.form, gate_cap, up_cap


def constants_of(weights: Matrices) -> Constants:
    scales = 0 if weights.scales is None else weights.scales.data_ptr()
    biases = 0 if weights.biases is None else weights.biases.data_ptr()
    return scales, biases, weights.rows, *_as_integers(weights.activation)


@kernel()
def scale_and_bias(constants: Sequence[int], expert: int, first: int, count: int, products: int) -> None:
    """Change the products of so many of an expert's rows, from its `first` on."""
    values = at(products, np.float32)
    if constants[0]:
        scale = at(constants[0], np.float32)[expert]
        for i in range(count):
            values[i] *= scale
    if constants[1]:
        biases = at(constants[1] + 4 * (expert * constants[2] + first), np.float32)
        for i in range(count):
            values[i] += biases[i]


@kernel()
def _capped(value: np.float32, cap: np.float32) -> np.float32:
    """Return cap * tanh(value / cap). Near 0 it takes a series, since the difference would cancel."""
    x = value / cap
    square = x * x
    near = value + value * square * (square * np.float32(2 / 15) - np.float32(1 / 3))
    far = cap - np.float32(2) * cap / (exp(np.float32(2) * x) + np.float32(1))
    return np.float32(near if square < np.float32(1 / 64) else far)


@kernel()
def activate(constants: Sequence[int], gate: int, up: int, count: int) -> None:
    """Replace so many floats of `up` by their activations with those of `gate`. NaN passes the clamps."""
    gates, ups, form, one = at(gate, np.float32), at(up, np.float32), constants[3], np.float32(1)
    gate_cap, up_cap = float_from_bits(np.int32(constants[4])), float_from_bits(np.int32(constants[5]))
    if form == _SILU:
        for i in range(count):
            ups[i] *= gates[i] / (one + exp(-gates[i]))
    elif form == _GELU:
        for i in range(count):
            g = gates[i]
            ups[i] *= g / (one + exp(np.float32(-_GELU_SLOPE) * g * (one + np.float32(0.044715) * g * g)))
    elif form == _CLAMPED:
        for i in range(count):
            g = gate_cap if gates[i] > gate_cap else gates[i]
            u = up_cap if ups[i] > up_cap else -up_cap if ups[i] < -up_cap else ups[i]
            ups[i] = (u + one) * g / (one + exp(np.float32(-CLAMPED_SLOPE) * g))
    else:
        for i in range(count):
            ups[i] = _capped(ups[i], up_cap) * _capped(gates[i], gate_cap) / (one + exp(-gates[i]))
