"""Take tensors out of a model's file by name, in merged or separate form, and check each before any is loaded."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..kernels.formats.layouts import SUPPORTED
from ..kernels.matrices import Bytes, padded_columns
from ..kernels.quant_tensor import as_matrices
from ..modelfile import MappedTensor, ModelFile
from ..modelfile.metadata import ANOTHER_CONVERSION
from ..support.ggml_types import GgmlType


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor's bytes in the mapped file."""

    kind: GgmlType
    columns: int
    data: Bytes  # [matrices, rows, row bytes]
    mapped: MappedTensor  # the file's tensor, of which this may be some rows
    scale: FileTensor | None = None  # a factor for each matrix's products
    bias: FileTensor | None = None  # a row for each matrix, which is added after the scale
    row_order: NDArray[np.intp] | None = None  # in which the rows are loaded, if not the file's

    def ordered_data(self) -> Bytes:
        return self.data if self.row_order is None else self.data.take(self.row_order, 1)

    @functools.cached_property
    def offset(self) -> int | None:
        """Where the bytes start in the file. It is None if the rows have been padded in a copy."""
        within = self.data.ctypes.data - self.mapped.data.ctypes.data
        return self.mapped.offset + within if 0 <= within < self.mapped.data.size else None


def _some_columns(floats: FileTensor, start: int, count: int) -> FileTensor:
    size = floats.kind.size_of([1])
    data = floats.data[:, :, start * size : (start + count) * size]
    padding = (padded_columns(count) - count) * size
    return replace(floats, columns=count, data=np.pad(data, ((0, 0), (0, 0), (0, padding))))


class TensorFinder:
    """Hands out each of a file's tensors once, so that those which no layer asked for can be refused."""

    def __init__(self, file: ModelFile) -> None:
        self.file, self.unused = file, dict(file.tensors)

    def has(self, stem: str) -> bool:
        return f"{stem}.weight" in self.unused

    def one(self, stem: str, *shape: int, suffix: str = ".weight") -> FileTensor:
        """Take a tensor that must have this shape, in torch's order."""
        name, error = stem + suffix, self.file.metadata.error
        if (tensor := self.unused.pop(name, None)) is None:
            raise error(f"tensor {name!r} is missing; {ANOTHER_CONVERSION}")
        if tensor.kind.name not in SUPPORTED:
            kind = f"{tensor.kind.name} ({tensor.kind.number})"
            raise error(f"tensor {name!r} has the unsupported type {kind}; use another quantization")
        # Writers differ on whether leading dimensions of 1 are kept.
        if (1,) * (4 - len(tensor.shape)) + tensor.shape != (1,) * (4 - len(shape)) + shape:
            shapes = f"is {list(tensor.shape)}, but its keys imply {list(shape)}"
            raise error(f"tensor {name!r} {shapes}; {ANOTHER_CONVERSION}")
        return FileTensor(tensor.kind, shape[-1], as_matrices(tensor.data, tensor.kind, shape), tensor)

    def optional(self, stem: str, *shape: int, suffix: str = ".weight") -> FileTensor | None:
        return self.one(stem, *shape, suffix=suffix) if stem + suffix in self.unused else None

    def matrix(self, stem: str, *shape: int, biased: bool = False) -> FileTensor:
        """Take a matrix, or one for each expert, with any scale. If `biased`, it may have a bias too.

        The caller must apply both.
        """
        tensor, count = self.one(stem, *shape), shape[:-2] or (1,)
        self.unused.pop(f"{stem}.input_scale", None)  # it is for engines that quantize the activations alike
        bias = self.optional(stem, *shape[:-1], suffix=".bias") if biased else None
        if bias and not bias.kind.is_float:
            raise self.file.metadata.error(f"tensor '{stem}.bias' is {bias.kind.name}; {ANOTHER_CONVERSION}")
        return replace(tensor, scale=self.optional(stem, *count, suffix=".scale"), bias=bias)

    def stacked(
        self, merged: str, rows: dict[str, int], columns: int, *count: int, biased: bool = False
    ) -> list[FileTensor]:
        """Take the matrices that `rows` names. A file may hold them apart, or as the rows of one `merged` tensor."""
        if not self.has(merged):
            return [self.matrix(stem, *count, height, columns, biased=biased) for stem, height in rows.items()]
        whole, parts, start = self.matrix(merged, *count, sum(rows.values()), columns, biased=biased), [], 0
        for height in rows.values():
            bias = _some_columns(whole.bias, start, height) if whole.bias else None
            parts.append(replace(whole, data=whole.data[:, start : start + height], bias=bias))
            start += height
        return parts

    def skip(self, *prefixes: str) -> list[str]:
        """Allow the tensors with these prefixes to stay unused, and return their names."""
        names = [name for name in self.unused if name.startswith(prefixes)]
        for name in names:
            del self.unused[name]
        return names

    def refuse_unused(self, what: str, *prefixes: str) -> None:
        """Raise if a tensor with one of these prefixes is left: an ignored bias would give wrong text silently."""
        for name in self.unused:
            if name.startswith(prefixes):
                cause = f"tensor {name!r} belongs to a variant of {what} that is not supported"
                raise self.file.metadata.error(f"{cause}; {ANOTHER_CONVERSION}")
