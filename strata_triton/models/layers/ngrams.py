"""Hashed n-gram embeddings, which one layer of Flash-Next adds to its hyper-connected residual."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...device import phases
from ...kernels.hybrids import Convolution, HyperState, ring_slots
from ..batch import ForwardBatch, concatenated
from ..cache import Cache, CacheFormat, CacheSpec
from ..config import Config
from ..finder import TensorFinder
from .base import Ids, Layer, Table
from .linear import Linear

_TABLE = "per_layer_token_embd"


class NgramSizes(NamedTuple):
    layer: int
    multipliers: list[int]  # of the hash: for the token, and for each one before it
    head_rows: list[int]  # each head hashes into a range of the table that has this many rows
    head_offsets: list[int]  # and starts here
    end_token: int  # no n-gram reaches back past it
    row_width: int
    taps: int  # of the convolution


class NgramHasher:
    """Finds, on the host, the rows of the n-gram table that each token reads."""

    def __init__(self, sizes: NgramSizes) -> None:
        self._end, self._multipliers = sizes.end_token, np.array(sizes.multipliers, np.uint64)
        shape = len(sizes.multipliers) - 1, -1  # the heads of each length of n-gram
        self._rows = np.array(sizes.head_rows, np.uint64).reshape(shape)
        self._offsets = np.array(sizes.head_offsets, np.uint64).reshape(shape)
        self._factors, self._heads = sizes.multipliers, np.dstack([self._rows, self._offsets]).tolist()

    def rows(self, ids: Ids, first: int, end: int) -> NDArray[np.int64]:
        """Return each head's row of the table for the tokens ids[first:end], token by token."""
        if end - first == 1:
            return self._rows_of_one(ids, first)
        positions = np.arange(first, end)[:, None] - np.arange(len(self._multipliers))
        grams = np.where(positions < 0, self._end, ids.take(positions, mode="clip"))
        grams[:, 1:][np.logical_or.accumulate(grams[:, 1:] == self._end, 1)] = self._end
        hashes = np.bitwise_xor.accumulate(grams.astype(np.uint64) * self._multipliers, 1)[:, 1:, None]
        return (hashes % self._rows + self._offsets).astype(np.int64).reshape(-1)

    def _rows_of_one(self, ids: Ids, position: int) -> NDArray[np.int64]:
        """As `rows`, in Python's integers. The device waits for a decode step's rows, and NumPy's calls are slow."""
        *before, token = ids[max(position - len(self._heads), 0) : position + 1].tolist()
        mixed, earlier, rows = token * self._factors[0] % 2**64, None, []
        for factor, heads in zip(self._factors[1:], self._heads, strict=True):
            earlier = before.pop() if before and earlier != self._end else self._end
            mixed ^= earlier * factor % 2**64
            rows += [mixed % count + offset for count, offset in heads]
        return np.array(rows, np.int64)


class NgramEmbedding(Layer):
    """Projects the n-grams' rows to keys and a value, which each residual stream takes as far as it matches its key."""

    def __init__(self, finder: TensorFinder, config: Config, streams: int, sizes: NgramSizes) -> None:
        prefix, heads = f"blk.{sizes.layer}.ple_", len(sizes.head_rows)
        rows = max(offset + count for offset, count in zip(sizes.head_offsets, sizes.head_rows, strict=True))
        if in_file := finder.unused.get(f"{_TABLE}.weight"):
            rows = max(rows, in_file.shape[0])  # it may be padded
        self._tensor = finder.one(_TABLE, rows, sizes.row_width)
        self.table = Table(self._tensor, heads, NgramHasher(sizes).rows)
        self._config, self._sizes, self._channels = config, sizes, streams * config.width
        self.input = Linear(
            finder.matrix(f"{prefix}key", self._channels, heads * sizes.row_width),
            finder.matrix(f"{prefix}value", config.width, heads * sizes.row_width),
        )
        self.tensors = [finder.one(f"{prefix}norm_{part}", self._channels) for part in ("key", "query", "conv")]
        self.tensors.append(finder.one(f"{prefix}conv1d", self._channels, sizes.taps))
        if f"{_TABLE}.scale" in finder.unused:
            self.tensors.append(finder.one(_TABLE, 1, suffix=".scale"))

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        reach = (self._sizes.taps - 1) * len(self._sizes.multipliers)
        return CacheSpec(states=[(ring_slots(reach), self._channels)])

    def load(self, context: int) -> None:
        norms, (taps, *scale) = self.tensors[:3], self.tensors[3:]
        self._norms = self.backend.load_floats(*norms).view(3, -1, self._config.width)
        self._taps = self.backend.load_floats(taps).T.contiguous()
        self._scale = self.backend.load_floats(*scale) if scale else None

    def forward(self, residual: HyperState, branch: torch.Tensor, batch: ForwardBatch, cache: Cache) -> None:
        """Add to the residual in place. The streams are read as they will be once `branch` is written into them."""
        phases.begin("n-grams")
        kernels, tensor = self.backend.kernels, self._tensor
        rows = kernels.expand(batch.inputs.rows[tensor], tensor.kind, tensor.columns).view(len(branch), -1)
        if self._scale is not None:
            rows *= self._scale
        x = self.input.forward(rows, batch.chunk)
        x = kernels.gate_ngrams(residual, branch, x, self._norms, self._config.epsilon, batch.chunk)
        residual.values.flatten(1).add_(batch.unpadded(self._convolve, self._channels)(x, batch, cache))

    def _convolve(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        convolution, outputs = Convolution(self._taps, cache[self].states[0], len(self._sizes.multipliers)), []
        for rows, sequences in batch.between_snapshots(x, cache[self]):
            outputs.append(self.backend.kernels.convolve(rows, convolution, sequences))
        return concatenated(outputs)
