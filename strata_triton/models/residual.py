"""The two forms of the residual. A read takes in the last branch, and returns the next one's input."""

from __future__ import annotations

import torch

from ..device import phases
from ..kernels.hybrids import Connection, Convolution, HyperState
from .config import Config
from .layers import Linear, Target
from .memory import Memory, Sequencer, Span
from .tensors import NgramTensors, ReadTensors

Residual = torch.Tensor | HyperState


def empty_residual(config: Config, embedded: torch.Tensor) -> Residual:
    """The embedding is the first branch. Injections of 0 write it whole into every stream."""
    if config.streams is None:
        return torch.zeros_like(embedded)
    tokens, count = len(embedded), config.streams.count
    return HyperState(embedded.new_zeros(tokens, count, config.width), embedded.new_zeros(tokens, 1, count))


class AddNorm:
    def __init__(self, target: Target, config: Config, tensors: ReadTensors, scale: float) -> None:
        self._backend, self._weight = target.backend, target.floats(tensors.norm)[0]
        self._epsilon, self._scale = config.epsilon, scale

    def __call__(self, residual: Residual, branch: torch.Tensor) -> tuple[Residual, torch.Tensor]:
        assert isinstance(residual, torch.Tensor)
        return residual, self._backend.add_norm(residual, branch, self._scale, self._weight, self._epsilon)


class HyperConnection:
    def __init__(self, target: Target, config: Config, tensors: ReadTensors) -> None:
        assert tensors.up
        norm, (up,) = target.floats(tensors.norm).view(-1, config.width), target.matrices(tensors.up)
        self._target, self._connection = target, Connection(norm, config.epsilon, target.matrices(*tensors.down), up)

    def __call__(self, residual: Residual, branch: torch.Tensor) -> tuple[Residual, torch.Tensor]:
        assert isinstance(residual, HyperState)
        phases.begin("hyper-connections")
        return self._target.backend.hyper_connection(residual, branch, self._connection, self._target.exact)


def reader(target: Target, config: Config, tensors: ReadTensors, scale: float) -> AddNorm | HyperConnection:
    return HyperConnection(target, config, tensors) if config.streams else AddNorm(target, config, tensors, scale)


def carried_state(residual: Residual, read: torch.Tensor) -> torch.Tensor:
    """What a draft head takes from the last read: the streams before it, or else its result."""
    return residual.values.flatten(1) if isinstance(residual, HyperState) else read


class NgramEmbedding:
    """Adds the hashed n-grams' rows to the streams, as far as each stream asks for them."""

    def __init__(self, target: Target, config: Config, tensors: NgramTensors, memory: Memory) -> None:
        assert config.ngrams
        self._backend, self._epsilon, self._table = target.backend, config.epsilon, tensors.table
        self._project = Linear(target, *tensors.projections)
        self._norms = target.floats(*tensors.norms).view(3, -1, config.width)
        self._scale = target.floats(tensors.scale) if tensors.scale else None
        self._state = memory.take_state(memory.footprint.ngram_state())
        taps = target.floats(tensors.taps).T.contiguous()
        self._convolution = Convolution(taps, self._state.tensors[0], len(config.ngrams.multipliers))

    def _convolve(self, x: torch.Tensor, span: Span) -> torch.Tensor:
        return span.carry(self._state, lambda rows, start: self._backend.convolve(rows, self._convolution, start), x)

    def __call__(self, residual: Residual, branch: torch.Tensor, raw: torch.Tensor, sequencer: Sequencer) -> None:
        assert isinstance(residual, HyperState)
        phases.begin("n-grams")
        rows = self._backend.expand(raw, self._table.kind, self._table.columns).view(len(branch), -1)
        if self._scale is not None:
            rows *= self._scale
        normed = self._backend.gate_ngrams(residual, branch, self._project(rows), self._norms, self._epsilon)
        residual.values.flatten(1).add_(sequencer.apply(self._convolve, normed, normed.shape[1]))
