"""Grouped-query attention: over the whole context, over a window, or sparse."""

from __future__ import annotations

import enum

import torch

from ...device import phases
from ...kernels.heads import HeadNorms, KeyValueCache
from ...kernels.sequences import Sequences
from ..batch import ForwardBatch, concatenated
from ..cache import Cache
from ..config import Config
from ..finder import TensorFinder
from .base import Layer, Scratch
from .indexer import Indexer
from .kv_store import KeyValueStore
from .linear import Linear
from .rope import Rope


class QkNorm(enum.Enum):
    """What gets an RMS norm before RoPE."""

    NONE = enum.auto()
    HEAD = enum.auto()  # each query head and each key head
    HEAD_AND_VALUE = enum.auto()  # and each value head, without a weight
    ALL_HEADS = enum.auto()  # a token's queries at once, and likewise its keys


class Attention(Layer):
    """Projects, applies RoPE, writes the KV cache, and attends."""

    def __init__(
        self,
        finder: TensorFinder,
        config: Config,
        layer: int,
        rope: Rope,
        *,
        scale: float | None = None,
        qk_norm: QkNorm = QkNorm.NONE,
        gated: bool = False,
        biased: bool = False,
        sinks: bool = False,
        keys_as_values: bool = False,
        window: int = 0,
        indexer: Indexer | None = None,
    ) -> None:
        """If `gated`, each query head is followed by a gate for its output. If `biased`, any projection may be.

        An `indexer` makes the attention sparse.
        """
        prefix, size = f"blk.{layer}.attn_", config.head_size
        heads = {"q": config.heads * (2 if gated else 1), "k": config.kv_heads}
        if not keys_as_values:
            heads["v"] = config.kv_heads
        rows = {prefix + part: count * size for part, count in heads.items()}
        projections = finder.stacked(f"{prefix}qkv", rows, config.width, biased=biased)
        self.qkv = Linear(*projections, *(indexer.projections if indexer else ()))
        self._norm_tensors = []
        if qk_norm is not QkNorm.NONE:
            widths = {part: rows[prefix + part] if qk_norm is QkNorm.ALL_HEADS else size for part in "qk"}
            self._norm_tensors = [finder.one(f"{prefix}{part}_norm", width) for part, width in widths.items()]
        self._sink_tensors = [finder.one(f"{prefix}sinks", config.heads)] if sinks else []
        self.tensors = self._norm_tensors + self._sink_tensors
        self.output = Linear(finder.matrix(f"{prefix}output", config.width, config.heads * size, biased=biased))
        self.store, self.scratch = (
            KeyValueStore(config.kv_heads, size, window),
            Scratch(mixer=4 * self.qkv.out_features),
        )
        self._config, self._rope, self._indexer = config, rope, indexer
        self._qk_norm, self._gated, self._keys_as_values = qk_norm, gated, keys_as_values
        self._scale = size**-0.5 if scale is None else scale
        self._qkv_columns = sum(rows.values())  # the indexer's come after them

    def load(self, context: int) -> None:
        weights = [self.backend.load_floats(tensor) for tensor in self._norm_tensors]
        self._head_norms, self._wide_norms = None, None
        if self._qk_norm is QkNorm.ALL_HEADS:
            self._wide_norms = torch.cat(weights, 1)[0]
        elif weights:
            self._head_norms = HeadNorms(
                torch.cat(weights), self._config.epsilon, self._qk_norm is QkNorm.HEAD_AND_VALUE
            )
        self._sinks = self.backend.load_floats(*self._sink_tensors) if self._sink_tensors else None

    def forward(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        phases.begin("attention")
        attend = batch.unpadded(self._attend, self.output.in_features)
        x = attend(self._project(x, batch), batch, cache)
        return self.output.forward(x, batch.chunk)

    def write_kv(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> None:
        """Only fill the cache, for later tokens to attend to. The batch must have no padding."""
        projected = self._project(x, batch)
        if self._indexer:
            self._indexer.write_keys(projected[:, self._qkv_columns :], batch, cache)
        for rows, kv, sequences in self.store.parts(batch, cache):
            self._rotate_and_cache(projected[rows, : self._qkv_columns], kv, sequences)

    def _project(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        projected = self.qkv.forward(x, batch.chunk)
        if self._wide_norms is not None:
            queries = self.output.in_features
            self.backend.kernels.norm_ranges(projected, self._wide_norms, queries, self._config.epsilon, None)
        return projected

    def _rotate_and_cache(self, qkv: torch.Tensor, kv: KeyValueCache, sequences: Sequences) -> torch.Tensor:
        """Apply the heads' norms and RoPE, store the keys and values, and return the queries."""
        return self.backend.kernels.rotate_and_cache(
            qkv, self._head_norms, self._rope.values, kv, sequences, self._gated, self._keys_as_values
        )

    def _attend(self, projected: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        selection, outputs = None, []
        if self._indexer:
            phases.begin("indexer")
            selection = self._indexer.forward(projected[:, self._qkv_columns :], batch, cache)
            projected = projected[:, : self._qkv_columns]
            phases.begin("attention")
        for rows, kv, sequences in self.store.parts(batch, cache):
            qkv, gates = projected[rows], None
            if self._gated:
                gates = qkv.unflatten(1, (-1, self._config.head_size))[:, 1 : 2 * self._config.heads : 2]
            sinks = None if self._sinks is None else self._sinks.expand(len(qkv), -1)
            queries = self._rotate_and_cache(qkv, kv, sequences)
            outputs.append(self.backend.kernels.attend(queries, kv, sequences, self._scale, gates, selection, sinks))
        return concatenated(outputs)
