"""The base of all layers: what one declares before the load, so that the planner can sum it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import device as devices
from ...kernels.backend import Kernels
from ...kernels.matrices import Matrices
from ...kernels.paths import PathRules
from ..cache import CacheFormat, CacheSpec
from ..finder import FileTensor

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Backend:
    """The kernels that a model runs on, their device, their precision, and the user's choice of prompt path."""

    kernels: Kernels
    device: torch.device
    exact: bool
    rules: PathRules

    def load_matrices(self, *tensors: FileTensor) -> list[Matrices]:
        """Put quantized matrices on the device. Neighbours of one type may be joined into one."""
        loaded = []
        for (kind, columns), run in itertools.groupby(tensors, key=lambda tensor: (tensor.kind, tensor.columns)):
            loaded += self.kernels.store([tensor.ordered_data() for tensor in run], kind, columns, self.device)
        if self.device.type != "cpu":
            for tensor in tensors:
                tensor.mapped.release_pages()
        return loaded

    def load_floats(self, *tensors: FileTensor) -> torch.Tensor:
        """Put the rows of small tensors on the device as float32, one tensor after the other."""
        uploaded = [(devices.upload(tensor.data, self.device)[0], tensor.kind, tensor.columns) for tensor in tensors]
        return torch.cat([self.kernels.expand(*raw) for raw in uploaded])


class Scratch(NamedTuple):
    """Bytes of temporary buffers for each token of a prefill chunk. Layers run in turn, so the largest counts."""

    residual: int = 0  # of one that is wider than the model
    mixer: int = 0  # of the input projection of attention, or of what takes its place
    router: int = 0  # of the router's output, with whatever shares its matmul
    shared_expert: int = 0
    ffn: int = 0  # of a dense one's gate, up and activation
    scores: int = 0  # of a sparse attention's indexer, for each position of the context too

    @classmethod
    def largest(cls, scratches: Iterable[Scratch]) -> Scratch:
        return cls(*map(max, zip(cls(), *scratches, strict=True)))


class Table(NamedTuple):
    """An embedding table. It stays in the file, and the host looks up the rows of each batch."""

    tensor: FileTensor
    rows_per_token: int = 1
    hashed_rows: Callable[[Ids, int, int], NDArray[np.integer[Any]]] | None = None  # of ids[first:end], if not the ids


class Layer:
    """A part of a model, which holds weights but nothing of a sequence. Its attributes may be further layers."""

    tensors: Sequence[FileTensor] = ()  # the dense weights that its own `load` puts on the device
    table: Table | None = None
    scratch = Scratch()
    position_bytes = 0  # of constants that it holds for each position of the context
    derived_bytes = 0  # of weights that its `load` works out from the file's, beside its `tensors`
    backend: Backend  # from the load on

    def cache_spec(self, form: CacheFormat) -> CacheSpec | None:
        """Declare what this layer keeps of a sequence. Its `forward` finds those tensors at `cache[self]`."""
        return None

    def load(self, context: int) -> None:
        """Put this layer's own weights on the device. `load_all` calls it."""

    def load_all(self, backend: Backend, context: int) -> None:
        for layer in self.walk():
            layer.backend = backend
            layer.load(context)

    def walk(self) -> list[Layer]:
        """List this layer and all those inside it, each once."""
        found = {self: None}
        for value in vars(self).values():
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, Layer):
                    found |= dict.fromkeys(child.walk())
        return list(found)
