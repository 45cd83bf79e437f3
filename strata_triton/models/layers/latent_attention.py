"""Multi-head latent attention (MLA). All heads attend to one cached latent, so no head's keys or values are made."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...device import phases
from ...kernels.matrices import Matrices, stored_bytes
from ...kernels.quant_tensor import as_matrices
from ...support.ggml_types import BY_NAME
from ..batch import ForwardBatch
from ..cache import Cache
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Layer, Scratch
from .kv_store import KeyValueStore
from .linear import Linear
from .rope import Rope


class LatentSizes(NamedTuple):
    query_rank: int  # or 0, if the queries come from one matrix
    latent: int
    plain: int  # columns of a query head before its rotary ones
    value: int  # of a head


class HeadMatrices(Layer):
    """Each head's two matrices: one takes its query into the latent's space, and one its result out of it."""

    def __init__(self, finder: TensorFinder, prefix: str, heads: int, sizes: LatentSizes) -> None:
        self._heads, self._sizes = heads, sizes
        if finder.has(f"{prefix}kv_b"):
            self.tensors = [finder.one(f"{prefix}kv_b", heads * (sizes.plain + sizes.value), sizes.latent)]
            self.derived_bytes = stored_bytes(BY_NAME["F32"], heads * sizes.latent, sizes.plain)
        else:
            self.tensors = [
                finder.one(f"{prefix}k_b", heads, sizes.latent, sizes.plain),
                finder.one(f"{prefix}v_b", heads, sizes.value, sizes.latent),
            ]

    def load(self, context: int) -> None:
        if len(self.tensors) == 1:
            self.keys, self.values = self._load_old(*self.tensors)
            return
        stacked = [replace(tensor, data=tensor.data.reshape(1, -1, tensor.data.shape[2])) for tensor in self.tensors]
        (self.keys,), (self.values,) = map(self.backend.load_matrices, stacked)

    def _load_old(self, both: FileTensor) -> tuple[Matrices, Matrices]:
        """Old files have the keys' matrix transposed. Its blocks run the other way, so it cannot stay quantized."""
        backend, (_, latent, plain, _) = self.backend, self._sizes
        rows = np.arange(both.data.shape[1]).reshape(self._heads, -1)
        (values,) = backend.load_matrices(replace(both, row_order=rows[:, plain:].ravel()))
        floats = backend.load_floats(replace(both, data=both.data.take(rows[:, :plain].ravel(), 1)))
        kind, dtype = (BY_NAME["F32"], torch.float32) if backend.exact else (BY_NAME["F16"], torch.float16)
        turned = floats.view(self._heads, plain, latent).mT.to("cpu", dtype).contiguous()
        data = as_matrices(turned.view(torch.uint8).numpy().ravel(), kind, (self._heads * latent, plain))
        return backend.kernels.store([data], kind, plain, backend.device)[0], values


class LatentAttention(Layer):
    """The cache holds a token's normalised latent and its rotary key, which serve as the key of every head."""

    def __init__(
        self, finder: TensorFinder, config: Config, layer: int, rope: Rope, sizes: LatentSizes, scale: float
    ) -> None:
        prefix, heads, rotary = f"blk.{layer}.attn_", config.heads, config.rope_dimensions
        query_width, self._key_size = heads * (sizes.plain + rotary), sizes.latent + rotary
        latent = finder.matrix(f"{prefix}kv_a_mqa", self._key_size, config.width)
        self.tensors = [finder.one(f"{prefix}kv_a_norm", sizes.latent)]
        self.query: Linear | None = None
        if sizes.query_rank:
            self.input = Linear(finder.matrix(f"{prefix}q_a", sizes.query_rank, config.width), latent)
            self.query = Linear(finder.matrix(f"{prefix}q_b", query_width, sizes.query_rank))
            self.tensors.insert(0, finder.one(f"{prefix}q_a_norm", sizes.query_rank))
        else:
            self.input = Linear(finder.matrix(f"{prefix}q", query_width, config.width), latent)
        self.heads = HeadMatrices(finder, prefix, heads, sizes)
        self.output = Linear(finder.matrix(f"{prefix}output", config.width, heads * sizes.value))
        self.store = KeyValueStore(1, self._key_size, latent=sizes.latent)
        self.scratch = Scratch(mixer=4 * max(heads * self._key_size, query_width, self.output.in_features))
        self._config, self._rope, self._sizes, self._scale = config, rope, sizes, scale

    def load(self, context: int) -> None:
        self._norms = torch.cat([self.backend.load_floats(tensor)[0] for tensor in self.tensors])

    def forward(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        phases.begin("attention")
        kernels, epsilon = self.backend.kernels, self._config.epsilon
        projected = self.input.forward(x, batch.chunk)
        latents = projected[:, -self._key_size :]
        if self.query:
            low_rank = x.new_empty(len(x), self._sizes.query_rank)
            kernels.norm_ranges(projected, self._norms, self._sizes.query_rank, epsilon, low_rank)
            queries = self.query.forward(low_rank, batch.chunk)
        else:
            kernels.norm_ranges(latents, self._norms, self._sizes.latent, epsilon, None)
            queries = projected[:, : -self._key_size].contiguous()
        x = batch.unpadded(self._attend, self.output.in_features)(queries, latents, batch, cache)
        return self.output.forward(x, batch.chunk)

    def _attend(
        self, projected: torch.Tensor, latents: torch.Tensor, batch: ForwardBatch, cache: Cache
    ) -> torch.Tensor:
        kernels, exact, heads = self.backend.kernels, self.backend.exact, self._config.heads
        ((_, kv, sequences),), tokens = self.store.parts(batch, cache), len(projected)
        projected, queries = (
            projected.view(tokens, heads, -1),
            projected.new_empty(tokens, heads * self._key_size, dtype=kv.dtype),
        )
        kernels.head_matmul(projected, self.heads.keys, queries, exact, batch.chunk)
        queries = queries.view(tokens, heads, -1)
        kernels.rotate_and_cache_latent(projected, latents, self._rope.values, kv, sequences, queries)
        mixed = kernels.attend(queries, kv, sequences, self._scale)
        out = mixed.new_empty(tokens, self.output.in_features)
        kernels.head_matmul(mixed.view(tokens, heads, -1), self.heads.values, out, exact, batch.chunk)
        return out
