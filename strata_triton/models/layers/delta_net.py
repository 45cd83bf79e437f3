"""The gated delta net: linear attention, whose memory of a sequence is a state of fixed size."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...device import phases
from ...kernels.hybrids import Convolution, DeltaRule, ring_slots, update_shape
from ..batch import ForwardBatch, concatenated
from ..cache import Cache, CacheFormat, CacheSpec
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Layer, Scratch
from .linear import Linear


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    size: int  # of a head
    taps: int  # of the convolution
    grouped: bool = False  # as in `DeltaRule`

    @property
    def channels(self) -> int:
        """The columns of the queries, keys and values together, which all go through the convolution."""
        return (2 * self.key_heads + self.value_heads) * self.size


def _by_key_head(finder: TensorFinder, stem: str, parts: list[int], key_heads: int, width: int) -> list[FileTensor]:
    """Take a matrix that has, for each key head in turn, so many rows of each part. It is loaded part by part."""
    rows = np.arange(key_heads * sum(parts)).reshape(key_heads, -1)
    order = np.concatenate([part.ravel() for part in np.split(rows, np.cumsum(parts[:-1]), 1)])
    return [replace(finder.matrix(stem, rows.size, width), row_order=order)]


def _find_input(finder: TensorFinder, block: str, sizes: DeltaSizes, width: int) -> list[FileTensor]:
    """Find the rows of q | k | v | z | b | a. Qwen3-Next's files interleave some of them."""
    key_heads, heads, size = sizes[:3]
    run = heads // key_heads
    if finder.has(f"{block}ssm_in"):
        wide = _by_key_head(finder, f"{block}ssm_in", [size, size, run * size, run * size], key_heads, width)
    else:
        rows = {f"{block}attn_qkv": sizes.channels, f"{block}attn_gate": heads * size}
        wide = finder.stacked(f"{block}attn_qkv_gate", rows, width)
    if finder.has(f"{block}ssm_ba"):
        return wide + _by_key_head(finder, f"{block}ssm_ba", [run, run], key_heads, width)
    return wide + finder.stacked(
        f"{block}ssm_beta_alpha", {f"{block}ssm_beta": heads, f"{block}ssm_alpha": heads}, width
    )


class GatedDeltaNet(Layer):
    """Projects, convolves, runs the gated delta rule on each head's state, and gates the result."""

    def __init__(self, finder: TensorFinder, config: Config, layer: int, sizes: DeltaSizes, silu_gate: bool) -> None:
        """The output's gate is SiLU, or else a sigmoid."""
        block, heads, inner = f"blk.{layer}.", sizes.value_heads, sizes.value_heads * sizes.size
        self.input = Linear(*_find_input(finder, block, sizes, config.width))
        self.tensors = [
            finder.one(f"{block}ssm_conv1d", sizes.channels, sizes.taps),
            finder.one(f"{block}ssm_a", heads, suffix=""),
            finder.optional(f"{block}ssm_dt", heads, suffix="") or finder.one(f"{block}ssm_dt", heads, suffix=".bias"),
            finder.one(f"{block}ssm_norm", sizes.size),
        ]
        self.output = Linear(finder.matrix(f"{block}ssm_out", config.width, inner))
        self.scratch = Scratch(mixer=4 * self.input.out_features)
        self._sizes, self._epsilon, self._silu_gate = sizes, config.epsilon, silu_gate

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        _, heads, size, taps, _ = self._sizes
        recent_inputs = ring_slots(taps - 1), self._sizes.channels
        return CacheSpec(states=[recent_inputs, (heads, size, size)], draft_updates=update_shape(heads, size))

    def load(self, context: int) -> None:
        taps, *rates, norm = self.tensors
        self._taps = self.backend.load_floats(taps).T.contiguous()
        self._rates, self._norm = self.backend.load_floats(*rates), self.backend.load_floats(norm)[0]

    def forward(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        phases.begin("delta net")
        recur = batch.unpadded(self._recur, self.output.in_features)
        x = recur(self.input.forward(x, batch.chunk), batch, cache)
        return self.output.forward(x, batch.chunk)

    def _recur(self, projected: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        (recent_inputs, state), updates = cache[self].states, cache[self].draft_updates
        convolution = Convolution(self._taps, recent_inputs)
        rule = DeltaRule(
            convolution, self._rates, self._norm, self._epsilon, self._silu_gate, state, updates, self._sizes.grouped
        )
        outputs = []
        for rows, sequences in batch.between_snapshots(projected, cache[self]):
            outputs.append(self.backend.kernels.delta_rule(rows, rule, sequences, self.backend.exact))
        return concatenated(outputs)
