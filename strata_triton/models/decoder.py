"""The pre-norm decoder: attention, then routed experts, in every layer."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .. import phases
from ..kernels.heads import Rotation
from .config import Config
from .layers import AddNorm, Attention, Linear, MixtureOfExperts, RoutedExperts, Target
from .tensors import ModelTensors


class Decoder:
    def __init__(
        self, target: Target, config: Config, tensors: ModelTensors, experts: Iterable[RoutedExperts], context: int
    ) -> None:
        self._backend, self._config = target.backend, config
        rotation = Rotation.build(
            context, config.rope_dimensions, config.rope_base, config.interleaved_rope, target.device
        )
        self._layers = [
            (
                AddNorm(target, config, layer.attention_norm),
                Attention(target, config, layer, rotation),
                AddNorm(target, config, layer.expert_norm),
                MixtureOfExperts(target, config, layer.router, routed),
            )
            for layer, routed in zip(tensors.layers, experts, strict=True)
        ]
        self._output_norm = AddNorm(target, config, tensors.output_norm)
        self._output = Linear(target, tensors.output or tensors.embedding)
        (self._embedding,) = target.matrices(tensors.embedding) if tensors.output else self._output.parts

    def hidden(self, ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """Read tokens into the cache from position `start`, an int32 on the device, and return their final states."""
        phases.begin("embedding")
        embedded = self._backend.dequantize_rows(self._embedding, ids)
        residual, branch, scale = torch.zeros_like(embedded), embedded, self._config.embedding_scale
        for attention_norm, attention, expert_norm, experts in self._layers:
            phases.begin("attention")
            branch = attention(attention_norm(residual, branch, scale), start)
            scale = self._config.residual_scale
            phases.begin("router")
            branch = experts(expert_norm(residual, branch, scale))
        return self._output_norm(residual, branch, scale)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._output(hidden)
        return logits if self._config.logit_divisor == 1 else logits.div_(self._config.logit_divisor)
