"""Routed experts that are all where the kernels can read them: in VRAM, or for the CPU in the mapped file."""

from __future__ import annotations

import torch

from ..kernels.paths import PathRules
from ..models.layers import Target
from ..models.tensors import LayerTensors


class ResidentExperts:
    def __init__(self, target: Target, layer: LayerTensors, rules: PathRules) -> None:
        self._target, self._rules = target, rules
        (self._gate,), (self._up,), (self._down,) = map(target.matrices, layer.experts)

    def waits_for_host(self, tokens: int, used: int) -> bool:
        """If so, a chunk of this length cannot be a graph."""
        weights = self._gate, self._up, self._down
        return self._target.backend.experts_wait_for_host(*weights, tokens * used, self._target.exact, self._rules)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        backend, exact = self._target.backend, self._target.exact
        return backend.expert_ffn(x, self._gate, self._up, self._down, ids, shares, exact, self._rules)
