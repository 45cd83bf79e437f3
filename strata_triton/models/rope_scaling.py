"""Linear and YaRN scaling, which slow RoPE's rotations so that a model reads a longer context."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ..modelfile.metadata import Metadata


@dataclass(frozen=True)
class RopeScaling:
    """Linear scaling slows all pairs by the factor. YaRN spares those that turn often within the original context."""

    factor: float = 1.0
    original_context: int = 0  # only YaRN has one
    turns: tuple[float, float] = (32, 1)  # there: of the last pair that is spared, and of the first that is not at all
    truncates: bool = True  # those two pairs' numbers are rounded outwards
    gain: float = 1.0  # of the cosines and sines

    def multipliers(self, dimensions: int, base: float) -> torch.Tensor:
        """Return the float64 factor of each pair's frequency."""
        pairs = torch.arange(dimensions // 2, dtype=torch.float64)
        if not self.original_context or base == 1:
            return torch.full_like(pairs, 1 / self.factor)
        low, high = (
            dimensions * math.log(self.original_context / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in self.turns
        )
        if self.truncates:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dimensions - 1)
        ramp = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
        return 1 - ramp + ramp / self.factor


def read_rope_scaling(keys: Metadata) -> RopeScaling:
    """Read the keys as llama.cpp does: a factor without a type is linear, and a factor of 0 is none."""
    architecture = keys.text("general.architecture")
    prefix = f"{architecture}.rope.scaling."
    kind = keys.text(prefix + "type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.error(f"{prefix}type {kind!r} is not supported; use a build with 'yarn', 'linear' or no scaling")
    if keys.positive(prefix + "attn_factor", 1.0) != 1:
        raise keys.error(f"{prefix}attn_factor is not supported; use a build without it")
    factor = keys.non_negative(prefix + "factor") or keys.non_negative(f"{architecture}.rope.scale_linear")
    if kind == "none" or not factor:
        return RopeScaling()
    if kind == "linear":
        return RopeScaling(factor)
    return RopeScaling(
        factor,
        original_context=keys.integer(prefix + "original_context_length", 0, least=0)
        or keys.integer(f"{architecture}.context_length"),
        turns=(keys.positive(prefix + "yarn_beta_fast", 32.0), keys.positive(prefix + "yarn_beta_slow", 1.0)),
        truncates=keys.flag(prefix + "yarn_truncate", architecture != "gpt-oss"),  # its older files lack the key
        gain=keys.positive(prefix + "yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1))),
    )
