"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

from ...kernels.heads import RopeTable
from ..config import Config
from .base import Layer


class Rope(Layer):
    """The table of cosines and sines, which all of a model's attention layers share. Their kernels apply it."""

    def __init__(self, config: Config, interleaved: bool = False) -> None:
        """If `interleaved`, neighbouring dimensions are rotated together, and otherwise those half a head apart."""
        self._config, self._interleaved = config, interleaved
        self.position_bytes = 4 * config.rope_dimensions

    def load(self, context: int) -> None:
        dimensions, base = self._config.rope_dimensions, self._config.rope_base
        self.values = RopeTable.build(context, dimensions, base, self._interleaved, self.backend.device)
