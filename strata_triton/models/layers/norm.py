"""The pre-norm residual."""

from __future__ import annotations

import torch

from ...kernels.scaled import Branch
from ..batch import ForwardBatch, Ready, State
from ..config import Config
from ..finder import TensorFinder
from .base import Layer


def start_residual(x: torch.Tensor) -> State[torch.Tensor]:
    """Make the first block's state: a residual of zeros, with `x` as its first branch."""
    return State(torch.zeros_like(x), Ready(x))


class AddNorm(Layer):
    """Adds a branch, times `scale`, to the residual in place, and returns the RMS norm of the sum."""

    def __init__(self, finder: TensorFinder, config: Config, name: str, scale: float = 1.0) -> None:
        self.tensors, self._epsilon, self._scale = [finder.one(name, config.width)], config.epsilon, scale

    def load(self, context: int) -> None:
        self._weight = self.backend.load_floats(*self.tensors)[0]

    def forward(self, state: State[torch.Tensor], branch: Branch, batch: ForwardBatch) -> torch.Tensor:
        return self.backend.kernels.add_norm(state.residual, branch, self._scale, self._weight, self._epsilon)
