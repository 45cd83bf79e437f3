"""Dense matmuls and the token embedding."""

from __future__ import annotations

import torch

from ..batch import ForwardBatch
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Layer, Table


class Linear(Layer):
    """One or more matrices with the same input. Their outputs lie side by side."""

    def __init__(self, *tensors: FileTensor) -> None:
        self.tensors, self.in_features = tensors, tensors[0].columns
        self.out_features = sum(tensor.data.shape[1] for tensor in tensors)

    def load(self, context: int) -> None:
        self._matrices = self.backend.load_matrices(*self.tensors)

    def forward(self, x: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        """`chunk` is the batch's, so that a row's bits do not depend on how many others there are."""
        return self.backend.kernels.linear(x, self._matrices, self.backend.exact, chunk)


class Embedding(Layer):
    """The token embedding. Its table stays in the file."""

    def __init__(self, tensor: FileTensor) -> None:
        self.tensor, self.table = tensor, Table(tensor)

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        """Dequantize the rows that the host has looked up."""
        return self.backend.kernels.expand(batch.inputs.rows[self.tensor], self.tensor.kind, self.tensor.columns)


def find_embedding(finder: TensorFinder, config: Config) -> Embedding:
    return Embedding(finder.one("token_embd", config.vocabulary, config.width))


def find_output(finder: TensorFinder, config: Config, embedding: Embedding) -> Linear:
    """Find the output layer. In a file that has none, it is tied to the embedding."""
    return Linear(finder.one("output", config.vocabulary, config.width) if finder.has("output") else embedding.tensor)
