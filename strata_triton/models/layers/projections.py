"""Dense matmuls that have inputs of their own, but share their launches."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..finder import FileTensor
from .base import Layer
from .linear import ScaleAndBias


class Linears(Layer):
    """Each stack of matrices is what a `Linear` would have. Their inputs are equally wide."""

    def __init__(self, *stacks: Sequence[FileTensor]) -> None:
        self._stacks, self.tensors = stacks, [tensor for stack in stacks for tensor in stack]
        self.scales = [ScaleAndBias(stack, [tensor.data.shape[1] for tensor in stack]) for stack in stacks]
        self.out_features = sum(tensor.data.shape[1] for tensor in self.tensors)

    def load(self, context: int) -> None:
        self._matrices = [self.backend.load_matrices(*stack) for stack in self._stacks]

    def forward(self, inputs: Sequence[torch.Tensor], chunk: int = 0) -> list[torch.Tensor]:
        products = self.backend.kernels.linear_each(inputs, self._matrices, self.backend.exact, chunk)
        return [scale.forward(x) for scale, x in zip(self.scales, products, strict=True)]
