"""Dense matmuls and the token embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..batch import ForwardBatch
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Layer, Table


class ScaleAndBias(Layer):
    """Applies the scales and biases of some matrices to their products, and then any soft cap."""

    def __init__(self, matrices: Sequence[FileTensor], widths: Sequence[int], cap: float = 0.0) -> None:
        self._parts, self._cap = list(zip(matrices, widths, strict=True)), cap
        self.tensors = [tensor for matrix in matrices for tensor in (matrix.scale, matrix.bias) if tensor]

    def load(self, context: int) -> None:
        if not self.tensors:
            self._factors = None
            return
        parts = []
        for matrix, width in self._parts:
            part = torch.zeros(2, width, dtype=torch.float32, device=self.backend.device)
            part[0] = self.backend.load_floats(matrix.scale)[0] if matrix.scale else 1.0
            if matrix.bias:
                part[1] = self.backend.load_floats(matrix.bias)[0]
            parts.append(part)
        self._factors = torch.cat(parts, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Change `x` in place. Most matrices have none of the three, and launch nothing."""
        if self._factors is not None or self._cap:
            self.backend.kernels.scale_and_bias(x, self._factors, self._cap)
        return x


class Linear(Layer):
    """One or more matrices with the same input. Their outputs lie side by side."""

    def __init__(self, *tensors: FileTensor, cap: float = 0.0) -> None:
        """With a `cap`, an output y becomes cap * tanh(y / cap)."""
        self.tensors, self.in_features = tensors, tensors[0].columns
        widths = [tensor.data.shape[1] for tensor in tensors]
        self.out_features, self.scale_and_bias = sum(widths), ScaleAndBias(tensors, widths, cap)

    def load(self, context: int) -> None:
        self._matrices = self.backend.load_matrices(*self.tensors)

    def forward(self, x: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        """`chunk` is the batch's, so that a row's bits do not depend on how many others there are."""
        return self.scale_and_bias.forward(self.backend.kernels.linear(x, self._matrices, self.backend.exact, chunk))


class Embedding(Layer):
    """The token embedding. Its table stays in the file."""

    def __init__(self, tensor: FileTensor) -> None:
        self.tensor, self.table = tensor, Table(tensor)
        self.scale = ScaleAndBias([tensor], [tensor.columns])

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        """Dequantize the rows that the host has looked up."""
        rows = self.backend.kernels.expand(batch.inputs.rows[self.tensor], self.tensor.kind, self.tensor.columns)
        return self.scale.forward(rows)


def _find_vocabulary(finder: TensorFinder, config: Config, stem: str) -> FileTensor:
    """Take a matrix with a row for each token, and leave out the rows that only pad it."""
    padded = finder.matrix(stem, finder.file.tensors["token_embd.weight"].shape[0], config.width)
    return replace(padded, data=padded.data[:, : config.vocabulary])


def find_embedding(finder: TensorFinder, config: Config) -> Embedding:
    return Embedding(_find_vocabulary(finder, config, "token_embd"))


def find_output(finder: TensorFinder, config: Config, embedding: Embedding, cap: float = 0.0) -> Linear:
    """Find the output layer. In a file that has none, it is tied to the embedding."""
    return Linear(_find_vocabulary(finder, config, "output") if finder.has("output") else embedding.tensor, cap=cap)
