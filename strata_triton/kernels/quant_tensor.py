"""A tensor that stays in its ggml type."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from .. import device as devices
from ..support.errors import ArgumentError
from ..support.ggml_types import BY_NUMBER, GgmlType
from .backend import Kernels, kernels_for
from .formats.layouts import SUPPORTED
from .matrices import Bytes, Matrices, padded_columns


def supported_type(number: int) -> GgmlType:
    kind = BY_NUMBER.get(number) if isinstance(number, int | np.integer) else None
    if kind is None or kind.name not in SUPPORTED:
        name = f"{kind.name} ({number})" if kind else repr(number)
        raise ArgumentError(f"ggml type {name} has no kernel; use one of {', '.join(SUPPORTED)}")
    return kind


def as_matrices(raw: Bytes, kind: GgmlType, shape: Sequence[int]) -> Bytes:
    """View bytes as [matrices, rows, row bytes]. Only float rows that end inside a group are copied, to pad them."""
    columns = shape[-1]
    matrices = raw.reshape(math.prod(shape[:-2]), -1, kind.size_of([columns]))
    if missing := kind.size_of([padded_columns(columns) - columns]):
        return np.pad(matrices, ((0, 0), (0, 0), (0, missing)))
    return matrices


@dataclass(frozen=True, eq=False)
class QuantTensor:
    """Quantized weights on a device. Make one with `from_bytes`."""

    shape: tuple[int, ...]
    _matrices: Matrices = field(repr=False)
    _backend: Kernels = field(repr=False)

    @classmethod
    def from_bytes(
        cls, raw: Bytes, ggml_type: int, shape: Sequence[int], device: str | torch.device = "cpu"
    ) -> QuantTensor:
        """Take GGUF bytes, their ggml type number and their shape in torch order.

        A GPU gets a copy. The CPU reads `raw` in place, so a mapped file stays mapped.
        """
        kind = supported_type(ggml_type)
        if not isinstance(raw, np.ndarray) or raw.dtype != np.uint8:
            found = getattr(raw, "dtype", type(raw).__name__)
            raise ArgumentError(f"raw must be a numpy array of uint8, not {found}; try .view(numpy.uint8)")
        try:
            sizes = tuple(operator.index(size) for size in shape)
        except TypeError:
            sizes = ()
        if not sizes or min(sizes) < 1:
            raise ArgumentError(f"shape must be one or more positive integers, not {shape!r}")
        if sizes[-1] % kind.block_weights:
            raise ArgumentError(f"{kind.name} needs rows of a multiple of {kind.block_weights}, but shape is {sizes}")
        if raw.size != kind.size_of(sizes):
            raise ArgumentError(f"{kind.name} of shape {sizes} takes {kind.size_of(sizes)} bytes, not {raw.size}")
        target = devices.resolve(device)
        backend = kernels_for(target)
        with devices.using(target):
            (matrices,) = backend.store([as_matrices(np.ascontiguousarray(raw), kind, sizes)], kind, sizes[-1], target)
        return cls(sizes, matrices, backend)

    @property
    def ggml_type(self) -> int:
        return self._matrices.kind.number

    @property
    def device(self) -> torch.device:
        return self._matrices.table.device

    def dequantize(self) -> torch.Tensor:
        """All the weights as float32, on the same device."""
        size = 4 * math.prod(self.shape[:-1]) * padded_columns(self.shape[-1])
        devices.check_allocation(size, self.device, f"float32 of shape {self.shape}", "make a tensor of each part")
        with devices.using(self.device):
            rows = torch.arange(math.prod(self.shape[:-1]), device=self.device)
            return self._backend.dequantize_rows(self._matrices, rows).reshape(self.shape)
