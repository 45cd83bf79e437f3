"""The gated delta net: linear attention, whose memory of a sequence is a state of fixed size."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...device import phases
from ...kernels.hybrids import Convolution, DeltaRule, ring_slots, update_shape
from ..batch import ForwardBatch, concatenated
from ..cache import Cache, CacheFormat, CacheSpec
from ..config import Config
from ..finder import TensorFinder
from .base import Layer, Scratch
from .linear import Linear


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    size: int  # of a head
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The columns of the queries, keys and values together, which all go through the convolution."""
        return (2 * self.key_heads + self.value_heads) * self.size


class GatedDeltaNet(Layer):
    """Projects, convolves, runs the gated delta rule on each head's state, and gates the result."""

    def __init__(self, finder: TensorFinder, config: Config, layer: int, sizes: DeltaSizes, silu_gate: bool) -> None:
        """The output's gate is SiLU, or else a sigmoid."""
        block, heads, inner = f"blk.{layer}.", sizes.value_heads, sizes.value_heads * sizes.size
        wide = {f"{block}attn_qkv": sizes.channels, f"{block}attn_gate": inner}
        per_head = {f"{block}ssm_beta": heads, f"{block}ssm_alpha": heads}
        self.input = Linear(
            *finder.stacked(f"{block}attn_qkv_gate", wide, config.width),
            *finder.stacked(f"{block}ssm_beta_alpha", per_head, config.width),
        )
        self.tensors = [
            finder.one(f"{block}ssm_conv1d", sizes.channels, sizes.taps),
            finder.one(f"{block}ssm_a", heads, suffix=""),
            finder.one(f"{block}ssm_dt", heads, suffix=".bias"),
            finder.one(f"{block}ssm_norm", sizes.size),
        ]
        self.output = Linear(finder.one(f"{block}ssm_out", config.width, inner))
        self.scratch = Scratch(mixer=4 * self.input.out_features)
        self._sizes, self._epsilon, self._silu_gate = sizes, config.epsilon, silu_gate

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        _, heads, size, taps = self._sizes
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
        rule = DeltaRule(convolution, self._rates, self._norm, self._epsilon, self._silu_gate, state, updates)
        outputs = []
        for rows, sequences in batch.between_snapshots(projected, cache[self]):
            outputs.append(self.backend.kernels.delta_rule(rows, rule, sequences, self.backend.exact))
        return concatenated(outputs)
