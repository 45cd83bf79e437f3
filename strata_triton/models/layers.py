"""Where a model runs, and the layers that treat each token by itself."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from .. import device as devices
from ..device import phases
from ..kernels.backend import Kernels
from ..kernels.formats.layouts import STRIP
from ..kernels.matrices import Matrices
from .config import Config
from .finder import FileTensor
from .memory import Sequencer
from .tensors import LayerTensors

Later = Callable[[], torch.Tensor]  # a result that is asked for once the chunk's other pieces have had their turn
# Activations [tokens, width], expert ids and shares [tokens, k] -> the weighted sum of those experts' results.
RoutedExperts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Sequencer], torch.Tensor | Later]
_Result = TypeVar("_Result")


def in_turn(*passes: Generator[None, None, _Result]) -> list[_Result]:
    """Run each to its next `yield`, round and round. All must yield equally often."""
    results: list[_Result] = []
    while not results:
        for own in passes:
            try:
                next(own)
            except StopIteration as end:
                results.append(end.value)
    return results


@dataclass(frozen=True)
class Target:
    """Where and how precisely a model runs."""

    backend: Kernels
    device: torch.device
    exact: bool

    def matrices(self, *tensors: FileTensor) -> list[Matrices]:
        """The backend may join neighbours of one type."""
        runs = itertools.groupby(tensors, key=lambda tensor: (tensor.kind, tensor.columns))
        stored = [m for shared, run in runs for m in self.backend.store([t.data for t in run], *shared, self.device)]
        for tensor in tensors if self.device.type != "cpu" else ():
            tensor.mapped.release_pages()
        return stored

    def floats(self, *tensors: FileTensor) -> torch.Tensor:
        """The rows of small tensors, one after the other."""
        return torch.cat(
            [self.backend.expand(devices.upload(t.data, self.device)[0], t.kind, t.columns) for t in tensors]
        )


class Linear:
    def __init__(self, target: Target, *tensors: FileTensor) -> None:
        self._target, self._parts, self.columns = target, target.matrices(*tensors), tensors[0].columns

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._target.backend.linear(x, self._parts, self._target.exact)


class MixtureOfExperts:
    """A shared expert's first half is one product with the router."""

    def __init__(self, target: Target, config: Config, tensors: LayerTensors, experts: RoutedExperts) -> None:
        self._target, self._config, self._experts = target, config, experts
        shared, self._down = [], None
        if tensors.shared:
            gate, up, share, down = tensors.shared
            strip = np.pad(share.data, ((0, 0), (0, STRIP - 1), (0, 0)))  # keeps the router's columns aligned
            shared, (self._down,) = [gate, up, replace(share, data=strip)], target.matrices(down)
        self._project = Linear(target, *shared, tensors.router)

    def __call__(self, x: torch.Tensor, sequencer: Sequencer) -> torch.Tensor:
        return in_turn(self.steps(x, sequencer))[0]

    def steps(self, x: torch.Tensor, sequencer: Sequencer) -> Generator[None, None, torch.Tensor]:
        backend, projected = self._target.backend, self._project(x)
        logits = projected[:, -self._config.experts :] if self._down else projected
        ids, routing_weights = backend.choose_experts(logits, self._config.top_k)
        routed = self._experts(x, ids, routing_weights, sequencer)
        if callable(routed):
            yield
            routed = routed()
        if self._down is None:
            return routed
        phases.begin("shared expert")
        return backend.add_shared_expert(routed, projected, self._down, self._target.exact)
