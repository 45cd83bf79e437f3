"""The arguments of a residual whose branches are normalised before they are added, as Gemma's are."""

from __future__ import annotations

from dataclasses import dataclass

import torch

MOST_OUTPUTS = 3


@dataclass(frozen=True, eq=False)
class Sandwich:
    """The residual becomes (residual + norm(branch)) * scale. Two branches are each normalised, and summed, first."""

    post_norms: torch.Tensor  # float32 [1 or 3, width]: that norm's weight, and then those of two branches
    scale: float
    pre_norms: torch.Tensor  # float32 [outputs, width]: the weights of the new residual's norms, for the next branches
    epsilon: float
