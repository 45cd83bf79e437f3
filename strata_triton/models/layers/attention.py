"""Grouped-query attention, dense or sparse."""

from __future__ import annotations

import torch

from ...device import phases
from ...kernels.heads import CACHE_GROUP, HeadNorms, KeyValueCache
from ...support.errors import ArgumentError
from ..batch import ForwardBatch
from ..cache import Cache, CacheFormat, CacheSpec, RowSpec
from ..config import Config
from ..finder import TensorFinder
from .base import Layer, Scratch
from .indexer import Indexer
from .linear import Linear
from .rope import Rope


class Attention(Layer):
    """Projects, applies RoPE, writes the KV cache, and attends: to all positions, or to those an indexer chooses."""

    def __init__(
        self,
        finder: TensorFinder,
        config: Config,
        layer: int,
        rope: Rope,
        *,
        scale: float | None = None,
        qk_norm: bool = False,
        gated: bool = False,
        indexer: Indexer | None = None,
    ) -> None:
        """If `gated`, each query head is followed by a gate for its output. An `indexer` makes the attention sparse."""
        prefix, size = f"blk.{layer}.attn_", config.head_size
        heads = {"q": config.heads * (2 if gated else 1), "k": config.kv_heads, "v": config.kv_heads}
        rows = {prefix + part: count * size for part, count in heads.items()}
        projections = finder.stacked(f"{prefix}qkv", rows, config.width)
        self.qkv = Linear(*projections, *(indexer.projections if indexer else ()))
        if qk_norm:
            self.tensors = [finder.one(f"{prefix}q_norm", size), finder.one(f"{prefix}k_norm", size)]
        self.output = Linear(finder.one(f"{prefix}output", config.width, config.heads * size))
        self.scratch = Scratch(mixer=4 * self.qkv.out_features)
        self._config, self._rope, self._gated, self._indexer = config, rope, gated, indexer
        self._scale = size**-0.5 if scale is None else scale
        self._qkv_columns = sum(rows.values())  # the indexer's come after them

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        heads, size = self._config.kv_heads, self._config.head_size
        if not form.int8:
            return CacheSpec([RowSpec(heads, size, form.dtype)] * 2)
        if size % CACHE_GROUP:
            raise ArgumentError(
                f"kv 'int8' needs heads of a multiple of {CACHE_GROUP}, but these have {size}; use kv 'f16'"
            )
        codes, scales = RowSpec(heads, size, torch.int8), RowSpec(heads, size // CACHE_GROUP, form.dtype)
        return CacheSpec([codes, codes, scales, scales])

    def load(self, context: int) -> None:
        self._norms = HeadNorms(self.backend.load_floats(*self.tensors), self._config.epsilon) if self.tensors else None

    def forward(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        phases.begin("attention")
        attend = batch.unpadded(self._attend, self.output.in_features)
        x = attend(self.qkv.forward(x, batch.chunk), batch, cache)
        return self.output.forward(x, batch.chunk)

    def write_kv(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> None:
        """Only fill the cache, for later tokens to attend to. The batch must have no padding."""
        projected = self.qkv.forward(x, batch.chunk)
        if self._indexer:
            self._indexer.write_keys(projected[:, self._qkv_columns :], batch, cache)
        self._rotate_and_cache(projected[:, : self._qkv_columns], batch, KeyValueCache(*cache[self].rows))

    def _rotate_and_cache(self, qkv: torch.Tensor, batch: ForwardBatch, kv: KeyValueCache) -> torch.Tensor:
        """Apply the norms and RoPE, store the keys and values, and return the queries."""
        kernels = self.backend.kernels
        return kernels.rotate_and_cache(qkv, self._norms, self._rope.values, kv, batch.inputs.sequences, self._gated)

    def _attend(self, projected: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        qkv, kv, gates, selection = projected, KeyValueCache(*cache[self].rows), None, None
        if self._indexer:
            phases.begin("indexer")
            qkv = projected[:, : self._qkv_columns]
            selection = self._indexer.forward(projected[:, self._qkv_columns :], batch, cache)
            phases.begin("attention")
        if self._gated:
            gates = qkv.unflatten(1, (-1, self._config.head_size))[:, 1 : 2 * self._config.heads : 2]
        queries = self._rotate_and_cache(qkv, batch, kv)
        return self.backend.kernels.attend(queries, kv, batch.inputs.sequences, self._scale, gates, selection)
