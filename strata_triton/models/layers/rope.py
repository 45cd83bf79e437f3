"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

from ...kernels.heads import RopeTable
from ..config import Config
from ..finder import FileTensor
from .base import Layer


class Rope(Layer):
    """The table of cosines and sines, which a model's attention layers share. Their kernels apply it."""

    def __init__(self, config: Config, interleaved: bool = False, divisors: FileTensor | None = None) -> None:
        """If `interleaved`, neighbouring dimensions are rotated together, and otherwise those half a head apart.

        The `divisors` are those of each pair's frequency.
        """
        self._config, self._interleaved, self.tensors = config, interleaved, [divisors] if divisors else []
        self.position_bytes = 4 * config.rope_dimensions

    def load(self, context: int) -> None:
        dimensions, base, scaling = self._config.rope_dimensions, self._config.rope_base, self._config.rope_scaling
        multipliers = scaling.multipliers(dimensions, base)
        if self.tensors:
            multipliers /= self.backend.load_floats(*self.tensors)[0].cpu()
        self.values = RopeTable.build(
            context, dimensions, base, self._interleaved, self.backend.device, multipliers, scaling.gain
        )
