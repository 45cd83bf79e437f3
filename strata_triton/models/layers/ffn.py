"""The dense FFN, and the reading of the constants that it and the experts have beside their matrices."""

from __future__ import annotations

import numpy as np
import torch

from ...device import phases
from ...kernels.activation import SILU, Activation, Glu
from ...modelfile.metadata import ANOTHER_CONVERSION
from ..batch import ForwardBatch, Pending, Ready
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Layer, Scratch

_PLAIN_FLOATS = ("F32", "F16", "BF16")


def check_floats(finder: TensorFinder, *tensors: FileTensor | None) -> None:
    """Refuse scales or biases that `read_floats` cannot read."""
    for tensor in tensors:
        if tensor and tensor.kind.name not in _PLAIN_FLOATS:
            name = next(name for name, mapped in finder.file.tensors.items() if mapped is tensor.mapped)
            raise finder.file.metadata.error(f"tensor {name!r} is {tensor.kind.name}, not F32; {ANOTHER_CONVERSION}")


def read_floats(tensor: FileTensor, device: torch.device) -> torch.Tensor:
    """Copy scales or biases to a device, as float32 in the file's shape. It launches no kernel."""
    dtype = (torch.float32, torch.float16, torch.bfloat16)[_PLAIN_FLOATS.index(tensor.kind.name)]
    rows = torch.from_numpy(np.array(tensor.data[0])).view(dtype)[:, : tensor.columns]
    return rows.float().contiguous().to(device)


def scale_of(matrix: FileTensor) -> float:
    """Return the factor of a dense matrix's products."""
    return float(read_floats(matrix.scale, torch.device("cpu"))) if matrix.scale else 1.0


class DenseFfn(Layer):
    """Gate and up, the activation, and down."""

    def __init__(self, finder: TensorFinder, config: Config, layer: int, activation: Activation = SILU) -> None:
        block, width, inner = f"blk.{layer}.", config.width, config.dense_width
        if not inner:
            keys = finder.file.metadata
            key = f"{keys.text('general.architecture')}.feed_forward_length"
            raise keys.error(f"the key {key} is missing, but block {layer} has a dense FFN; {ANOTHER_CONVERSION}")
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        self.tensors = [finder.matrix(f"{block}ffn_{part}", *shape) for part, shape in shapes.items()]
        check_floats(finder, *(matrix.scale for matrix in self.tensors))
        self._activation, self.scratch = activation, Scratch(ffn=12 * inner)

    def load(self, context: int) -> None:
        gate, up, down = self.tensors
        self._gate_and_up, (self._down,) = self.backend.load_matrices(gate, up), self.backend.load_matrices(down)
        self._glu = Glu(self._activation, scale_of(gate), scale_of(up), scale_of(down))

    def forward(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        phases.begin("dense FFN")
        backend = self.backend
        return backend.kernels.dense_ffn(x, self._gate_and_up, self._down, self._glu, backend.exact, batch.chunk)

    def submit(self, x: torch.Tensor, batch: ForwardBatch) -> Pending:
        """Do as `forward`, for a block that may have experts in this layer's place."""
        return Ready(self.forward(x, batch))
