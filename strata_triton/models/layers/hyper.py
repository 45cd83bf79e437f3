"""Hyper-connections: a residual of several streams, which each branch reads and writes by learned weights."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...device import phases
from ...kernels.hybrids import Connection, HyperState
from ..batch import ForwardBatch, State
from ..config import Config
from ..finder import TensorFinder
from .base import Layer, Scratch


class HyperSizes(NamedTuple):
    streams: int
    rank: int  # of the mixing weights' low-rank matrices


def hyper_state(streams: torch.Tensor) -> HyperState:
    """Start a residual from [tokens, streams, width]. The next branch is written whole into every stream."""
    return HyperState(streams, streams.new_zeros(len(streams), streams.shape[1]))


class HyperConnection(Layer):
    """Writes the last branch into the residual streams, and mixes the next branch's input from them."""

    def __init__(
        self, finder: TensorFinder, config: Config, sizes: HyperSizes, name: str, is_last: bool = False
    ) -> None:
        """The last connection feeds the output layer, so it has no weights for a further write."""
        columns = sizes.streams * config.width
        rows = {f"{name}_down": sizes.rank}
        if not is_last:
            rows[f"{name}_inject"] = sizes.streams
        self.tensors = [
            finder.one(f"{name}_norm", columns),
            *finder.stacked(f"{name}_down_inject", rows, columns),
            finder.one(f"{name}_up", columns, sizes.rank),
        ]
        if any(tensor.scale for tensor in self.tensors):
            raise finder.file.metadata.error(f"a scale beside {name}_down is not supported; use another quantization")
        self._config, self.scratch = config, Scratch(residual=4 * columns)

    def load(self, context: int) -> None:
        norm, *down, up = self.tensors
        weight = self.backend.load_floats(norm).view(-1, self._config.width)
        (up_matrix,) = self.backend.load_matrices(up)
        self._connection = Connection(weight, self._config.epsilon, self.backend.load_matrices(*down), up_matrix)

    def forward(self, state: State[HyperState], branch: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        phases.begin("hyper-connections")
        state.residual, x = self.backend.kernels.hyper_connection(
            state.residual, branch, self._connection, self.backend.exact, batch.chunk
        )
        return x
