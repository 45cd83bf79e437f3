"""Attention without RoPE: a learned bias by distance, convolved keys and values, and a sink for each token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...device import phases
from ...kernels.clipped_heads import ClippedHeads, Projections
from ...kernels.heads import RelativeBias
from ...kernels.hybrids import ring_slots
from ...kernels.sequences import Region
from ..batch import ForwardBatch, concatenated
from ..cache import Cache
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Layer, Scratch
from .kv_store import KeyValueStore
from .linear import Linear
from .projections import Linears
from .state_mix import load_taps


class RelativeSizes(NamedTuple):
    """One layer's sizes and constants. Those that `ClippedHeads` has too are described there."""

    heads: int
    kv_heads: int
    size: int  # of a head
    window: int  # 0 in a full layer, whose convolutions also have taps that come with each token
    rank: int  # of a relative query
    extent: int  # distances that have a bias
    taps: int
    clip: float
    relative_clip: float
    growth: float
    growth_floor: int


def _aligned(rows: torch.Tensor) -> torch.Tensor:
    """Copy the rows after a snapshot if they are not as aligned as the compiled kernels expect."""
    return rows.clone() if rows.data_ptr() % 16 else rows


class RelativeWeights(Layer):
    """The weights of a `RelativeAttention`, which all visits to its layer share."""

    def __init__(self, finder: TensorFinder, config: Config, layer: int, sizes: RelativeSizes) -> None:
        prefix, inner, channels = f"blk.{layer}.attn_", sizes.heads * sizes.size, sizes.kv_heads * sizes.size

        def stack(rows: dict[str, int]) -> list[FileTensor]:
            return [finder.matrix(prefix + name, count, config.width) for name, count in rows.items()]

        def convolved(name: str) -> list[FileTensor]:
            token_taps = {} if sizes.window else {f"{name}_conv_proj": sizes.kv_heads * sizes.taps}
            return stack({name: channels} | token_taps)

        queries = stack({"q": inner, "gate": inner, "rel": sizes.heads * sizes.rank, "sink_proj": sizes.heads})
        self.projections = Linears(queries, convolved("k"), convolved("v"))
        self.output = Linear(finder.matrix(f"{prefix}output", config.width, inner))
        self.tensors = [
            finder.one(f"{prefix}q_clip", sizes.heads, sizes.size),
            finder.one(f"{prefix}rel_clip", sizes.heads, sizes.rank),
            finder.one(f"{prefix}rel_bias", sizes.extent, sizes.rank),
            *(finder.one(f"{prefix}{name}_conv", channels, sizes.taps) for name in "kv"),
        ]
        self.scratch = Scratch(mixer=4 * self.projections.out_features)
        self.sizes, self._epsilon = sizes, config.epsilon

    def load(self, context: int) -> None:
        sizes, backend = self.sizes, self.backend
        self._query_scales, self._relative_scales, table = map(backend.load_floats, self.tensors[:3])
        self.bias_table = table if backend.exact else table.half()
        self._tap_scale = (sizes.taps * (1 if sizes.window else 2) + 1) ** -0.5
        self._taps = torch.stack([load_taps(backend, tensor, self._tap_scale) for tensor in self.tensors[3:]])

    def heads(self, ring: Region) -> ClippedHeads:
        sizes = self.sizes
        return ClippedHeads(
            self._query_scales, self._relative_scales, sizes.clip, sizes.relative_clip, sizes.growth,
            sizes.growth_floor, self._taps, self._tap_scale, ring, self._epsilon,
        )  # fmt: skip


class RelativeAttention(Layer):
    """One visit to a layer's attention, with a KV cache and a history of its own."""

    def __init__(self, weights: RelativeWeights) -> None:
        sizes, self.weights = weights.sizes, weights
        history = 2, ring_slots(sizes.taps - 1), sizes.kv_heads * sizes.size
        self.store = KeyValueStore(sizes.kv_heads, sizes.size, sizes.window, states=[history])

    def forward(self, inputs: Sequence[torch.Tensor], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        """Take an input for each of queries, keys and values, or one for all three."""
        phases.begin("attention")
        weights = self.weights
        projected = weights.projections.forward(list(inputs) * (3 // len(inputs)), batch.chunk)
        attend = batch.unpadded(self._attend, weights.output.in_features)
        return weights.output.forward(attend(*projected, batch, cache), batch.chunk)

    def _attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, batch: ForwardBatch, cache: Cache
    ) -> torch.Tensor:
        kernels, (heads, _, size, *_) = self.backend.kernels, self.weights.sizes
        clipped, outputs = self.weights.heads(cache[self.store].states[0]), []
        for rows, kv, sequences in self.store.parts(batch, cache):
            parts, history = [_aligned(part[rows]) for part in (queries, keys, values)], batch.inputs.sequences
            gates, sinks = (
                parts[0][:, heads * size : 2 * heads * size].unflatten(1, (heads, size)),
                parts[0][:, -heads:],
            )
            projected = Projections(*parts)
            prepared, relative = kernels.clip_and_cache(projected, clipped, kv, sequences, history.after(rows.start))
            bias = RelativeBias(relative, self.weights.bias_table)
            outputs.append(kernels.attend(prepared, kv, sequences, size**-0.5, gates, None, sinks, bias))
        return concatenated(outputs)
