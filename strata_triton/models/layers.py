"""The layers that architectures share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..kernels.backend import Backend
from ..kernels.heads import HeadNorms, KeyValueCache, Rotation
from ..kernels.matrices import Matrices
from .config import Config
from .tensors import FileTensor, LayerTensors

# Activations [tokens, width], expert ids and shares [tokens, k] -> the weighted sum of those experts' results.
RoutedExperts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Target:
    """Where and how precisely a model runs."""

    backend: Backend
    device: torch.device
    exact: bool

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float32 if self.exact else torch.float16

    def bytes_for(self, tensor: FileTensor) -> int:
        count, rows, _ = tensor.data.shape
        return count * self.backend.stored_bytes(tensor.kind, rows, tensor.columns)

    def matrices(self, *tensors: FileTensor) -> list[Matrices]:
        """The backend may join neighbours of one type."""
        runs = itertools.groupby(tensors, key=lambda tensor: (tensor.kind, tensor.columns))
        return [m for shared, run in runs for m in self.backend.store([t.data for t in run], *shared, self.device)]

    def vector(self, tensor: FileTensor) -> torch.Tensor:
        first = torch.zeros(1, dtype=torch.int64, device=self.device)
        return self.backend.dequantize_rows(self.matrices(tensor)[0], first)[0]


class Linear:
    def __init__(self, target: Target, *tensors: FileTensor) -> None:
        self._target, self.parts = target, target.matrices(*tensors)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._target.backend.linear(x, self.parts, self._target.exact)


class AddNorm:
    """Adds the last branch to the residual in place, and returns the next branch's input."""

    def __init__(self, target: Target, config: Config, weight: FileTensor) -> None:
        self._backend, self._weight, self._epsilon = target.backend, target.vector(weight), config.epsilon

    def __call__(self, residual: torch.Tensor, branch: torch.Tensor, scale: float) -> torch.Tensor:
        return self._backend.add_norm(residual, branch, scale, self._weight, self._epsilon)


class Attention:
    def __init__(self, target: Target, config: Config, tensors: LayerTensors, rotation: Rotation) -> None:
        self._backend, self._rotation, self._scale = target.backend, rotation, config.attention_scale
        self._project, self._output = Linear(target, *tensors.projections), Linear(target, tensors.attention_output)
        norms = [target.vector(tensor) for tensor in tensors.head_norms]
        self._norms = HeadNorms(torch.stack(norms), config.epsilon) if norms else None
        shape = (config.kv_heads, len(rotation.turns), config.head_size)
        self._cache = KeyValueCache(*(torch.empty(shape, dtype=target.cache_dtype, device=target.device) for _ in "kv"))

    def __call__(self, x: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        queries = self._backend.rotate_and_cache(self._project(x), self._norms, self._rotation, self._cache, start)
        return self._output(self._backend.attend(queries, self._cache, start, self._scale))


class MixtureOfExperts:
    def __init__(self, target: Target, config: Config, router: FileTensor, experts: RoutedExperts) -> None:
        self._backend, self._used = target.backend, config.experts_used
        self._router, self._experts = Linear(target, router), experts

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._experts(x, *self._backend.choose_experts(self._router(x), self._used))
