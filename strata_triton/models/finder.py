"""Take tensors out of a model's file by name, in merged or separate form, and check each before any is loaded."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from ..kernels.formats.layouts import SUPPORTED
from ..kernels.matrices import Bytes
from ..kernels.quant_tensor import as_matrices
from ..modelfile import MappedTensor, ModelFile
from ..support.ggml_types import GgmlType


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor's bytes in the mapped file."""

    kind: GgmlType
    columns: int
    data: Bytes  # [matrices, rows, row bytes]
    mapped: MappedTensor  # the file's tensor, of which this may be some rows

    @functools.cached_property
    def offset(self) -> int | None:
        """Where the bytes start in the file. It is None if the rows have been padded in a copy."""
        within = self.data.ctypes.data - self.mapped.data.ctypes.data
        return self.mapped.offset + within if 0 <= within < self.mapped.data.size else None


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
            raise error(f"tensor {name!r} is missing; download or convert the model again")
        if tensor.kind.name not in SUPPORTED:
            kind = f"{tensor.kind.name} ({tensor.kind.number})"
            raise error(f"tensor {name!r} has the unsupported type {kind}; use another quantization")
        # Writers differ on whether leading dimensions of 1 are kept.
        if (1,) * (4 - len(tensor.shape)) + tensor.shape != (1,) * (4 - len(shape)) + shape:
            raise error(f"tensor {name!r} is {list(tensor.shape)}, but its keys imply {list(shape)}; convert it again")
        return FileTensor(tensor.kind, shape[-1], as_matrices(tensor.data, tensor.kind, shape), tensor)

    def stacked(self, merged: str, rows: dict[str, int], columns: int, *count: int) -> list[FileTensor]:
        """Take the tensors that `rows` names. A file may hold them apart, or as the rows of one `merged` tensor."""
        if not self.has(merged):
            return [self.one(stem, *count, height, columns) for stem, height in rows.items()]
        whole, parts, start = self.one(merged, *count, sum(rows.values()), columns), [], 0
        for height in rows.values():
            parts.append(replace(whole, data=whole.data[:, start : start + height]))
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
                raise self.file.metadata.error(f"tensor {name!r} belongs to a variant of {what} that is not supported")
