"""A residual whose branches are normalised on both sides."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...kernels.sandwich import Sandwich
from ...kernels.scaled import Branch
from ..config import Config
from ..finder import FileTensor
from .base import Layer, Scratch


class SandwichNorm(Layer):
    """Adds a normalised branch to the residual in place, and returns the sum's norms for the next branches."""

    def __init__(
        self,
        config: Config,
        post_norms: Sequence[FileTensor],
        pre_norms: Sequence[tuple[FileTensor, float]],
        scale: FileTensor | None = None,
    ) -> None:
        """The tensors are `Sandwich`'s. Each of the `pre_norms` comes with a factor."""
        self._post_norms, self._pre_norms, self._scale, self._epsilon = post_norms, pre_norms, scale, config.epsilon
        self.tensors = [*post_norms, *(norm for norm, _ in pre_norms), *filter(None, [scale])]
        self.scratch = Scratch(residual=2 * 4 * config.width)  # a second branch waits beside it

    def load(self, context: int) -> None:
        floats = self.backend.load_floats
        pre_norms = torch.cat([floats(norm) * factor for norm, factor in self._pre_norms])
        scale = float(floats(self._scale)) if self._scale else 1.0
        self._norms = Sandwich(floats(*self._post_norms), scale, pre_norms, self._epsilon)

    def forward(self, residual: torch.Tensor, branch: Branch, beside: torch.Tensor | None = None) -> list[torch.Tensor]:
        return self.backend.kernels.sandwich_norm(residual, branch, beside, self._norms)
